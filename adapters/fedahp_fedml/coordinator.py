"""The server's side of FedML's rounds, the same in the simulator and across silos."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

import fedahp_plugins as ahp
from fedahp_fedml.inputs import example_inputs
from fedahp_fedml.job import Job
from fedahp_fedml.privacy import CentralServer, with_privacy
from fedahp_fedml.weights import Weights
from fedahp_plugins.server.checkpoint import Attachment
from fedahp_plugins.structure.export import export_or_warn
from fedahp_plugins.structure.local import Received

logger = logging.getLogger("fedahp")


class Coordinator:
    """Starts from the first of `users`. Each new model goes to them all, and `test` scores it.

    The argument of `test` is False for a model that pruning only tries out, and nobody should log.
    """

    def __init__(
        self,
        job: Job,
        users: Sequence[Weights],
        test: Callable[[bool], Any],
        plugins: Iterable[object] = (),
        attachment: Attachment | None = None,
    ) -> None:
        self._args, self._users, self._test = job.args, users, test
        first, config = users[0], with_privacy(job.config, job.args)
        if withheld := [pattern for user in users for pattern in user.withheld]:
            config = config.replace(local_keys=(*config.local_keys, *dict.fromkeys(withheld)))
        self.inputs = example_inputs(job, first.model)
        kind = CentralServer if config.privacy == "central" else ahp.Server
        self.server: ahp.Server = kind(
            first.model if first.of_model else first.state(),
            self.inputs if first.of_model else None,
            config,
            [*job.plugins, *plugins],
            attachment=attachment,
        )
        self.reports: list[ahp.RoundReport] = []
        self._export = job.export
        #: Whether the next model to score is a result, and whether the last was tested as one.
        self._is_result = self._tested = False

    @property
    def rounds_ended(self) -> int:
        """Between rounds, this is also FedML's index of the next. A checkpoint sets it."""
        return self.server.run.round

    def begin_round(self, cohort: Sequence[ahp.ClientId]) -> None:
        self._args.round_idx = self.rounds_ended
        self.server.begin_round(cohort)

    def end_round(self) -> None:
        self._is_result = True
        self.reports.append(self.server.end_round(self._evaluate))
        logger.info("%s", self.reports[-1])

    def finish(self) -> None:
        """Leave the final model with the user. A late prune or its undoing needs another test."""
        self._args.round_idx = self._args.comm_round - 1
        model = self.server.finish(self._evaluate)
        held = self._users[0].state()
        if not self._tested or not all(
            torch.equal(tensor.to(held[name]), held[name])
            for name, tensor in self._shared(model).items()
        ):
            self._is_result = True
            self._evaluate(model)

    def export(self) -> None:
        """The server's model knows its untrained local layers. Other tensors need the user's."""
        if self._export:
            model = self.server.model if self._users[0].of_model else self._users[0].model
            export_or_warn(model, self.inputs, self._export)

    def _evaluate(self, model: Any) -> Any:
        for user in self._users:
            user.load_shared(self._shared(model), self.server.run.layout)
        index, args = self._args.round_idx, self._args
        is_due = not index % args.frequency_of_the_test or index == args.comm_round - 1
        self._tested, self._is_result = is_due and self._is_result, False
        score = self._test(self._tested) if is_due else None
        # A simulator tests on clients' data, and local privacy puts no noise on a score.
        is_local = self.server.config.privacy == "local"
        return None if is_local and args.training_type == "simulation" else score

    def _shared(self, model: Any) -> Received:
        state = model.state_dict() if isinstance(model, nn.Module) else model
        run = self.server.run
        return Received(run.layout.state_dict(state), run.channels.local(run.kept))
