"""The server's side of FedML's rounds, the same in the simulator and over gRPC."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn

import fedahp_plugins as ahp
from fedahp_fedml.inputs import example_inputs
from fedahp_fedml.job import Job
from fedahp_fedml.weights import Weights

logger = logging.getLogger("fedahp")


class Coordinator:
    """Starts from the first of `users`. Each new model goes to them all, and `test` scores it."""

    def __init__(
        self,
        job: Job,
        users: Sequence[Weights],
        test: Callable[[], Any],
        plugins: Iterable[object] = (),
    ) -> None:
        self._args, self._users, self._test = job.args, users, test
        model, config, inputs = users[0].model, job.config, job.example_inputs
        if withheld := [pattern for user in users for pattern in user.withheld]:
            config = config.replace(local_keys=(*config.local_keys, *dict.fromkeys(withheld)))
        if inputs is None:
            inputs = example_inputs(job.data, model)
        self.server = ahp.Server(model, inputs, config, [*job.plugins, *plugins])
        self._inputs, self._export = inputs, job.export
        self.reports: list[ahp.RoundReport] = []
        self._tested_version: int | None = None

    @property
    def rounds_ended(self) -> int:
        """Between rounds, this is also FedML's index of the next. A checkpoint sets it."""
        return self.server.run.round

    def begin_round(self, cohort: Sequence[ahp.ClientId]) -> None:
        self._args.round_idx = self.rounds_ended
        self.server.begin_round(cohort)

    def receive(self, client_id: ahp.ClientId, reply: bytes | str, seconds: float) -> None:
        """Take an upload, or a client's reason for having none."""
        if isinstance(reply, bytes):
            try:
                self.server.receive(client_id, reply, seconds)
                return
            except ahp.FedAHPError as error:
                reply = str(error)
        message = f"client {client_id} is left out of this round: {reply}"
        self.server.run.say("left-out", message, client=client_id)
        logger.warning(message)

    def end_round(self) -> None:
        self.reports.append(self.server.end_round(self._evaluate))
        logger.info("%s", self.reports[-1])

    def finish(self) -> None:
        """Leave the final model with the user. A late prune or its undoing needs another test."""
        model = self.server.finish()
        if self.server.run.version != self._tested_version:
            self._args.round_idx = self._args.comm_round - 1
            self._evaluate(model)
        if self._export:
            try:
                ahp.export_model(model, self._inputs, self._export)
            except ahp.ModelError as error:  # the weights are saved, and clients await the model
                logger.warning("%s", error)

    def _evaluate(self, model: nn.Module) -> Any:
        layout = self.server.run.layout
        for user in self._users:
            user.load(layout.state_dict(model.state_dict()))
        index, args = self._args.round_idx, self._args
        if index % args.frequency_of_the_test and index != args.comm_round - 1:
            return None
        self._tested_version = self.server.run.version
        return self._test()
