"""One run on the server, in terms that both of Flower's APIs share."""

from __future__ import annotations

import glob
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from logging import INFO, WARNING
from typing import Any

from flwr.app import ArrayRecord, Message
from flwr.common import log
from torch import nn

import fedahp_plugins as ahp
from fedahp_flower import envelope, initial, reporting, support
from fedahp_flower.arrays import same_arrays
from fedahp_flower.optimizers import COMPRESSION, ServerOptimizer
from fedahp_flower.roster import Roster
from fedahp_flower.settings import Settings
from fedahp_flower.stopwatch import Stopwatch

#: The app's own evaluation of a round's arrays: what it returned, and that as metrics.
Evaluate = Callable[[int, ArrayRecord], tuple[Any, Mapping[str, Any] | None]]


@dataclass(frozen=True)
class Job:
    """What the app gave to `FedAHPStrategy`."""

    strategy: Any
    model: nn.Module
    example_inputs: Any
    settings: Settings
    plugins: Sequence[object]


class Session:
    def __init__(
        self, job: Job, arrays: ArrayRecord, num_rounds: int | None, evaluate: Evaluate
    ) -> None:
        self._job, self._evaluate = job, evaluate
        config = job.settings.config
        self._naming = initial.naming_of(arrays, job.model, config.local_keys)
        unshared = map(glob.escape, initial.unshared(job.model, self._naming))
        config = config.replace(
            num_rounds=num_rounds or config.num_rounds, local_keys=(*config.local_keys, *unshared)
        )
        rule = support.RULES[support.stock_class(job.strategy).__name__]
        optimizer = [ServerOptimizer(job.strategy, rule)] if rule else []
        if rule and "compression" not in config.model_fields_set:
            config = config.replace(compression=COMPRESSION)
        self.server = ahp.Server(
            initial.loaded(job.model, arrays, self._naming),
            job.example_inputs,
            config,
            [*job.plugins, *optimizer, reporting.FinalReport()],
            paddable=True,
        )
        self._roster = Roster(self.server.forget)
        self._stopwatch = Stopwatch()
        self._seconds: dict[int, float] = {}
        self._resumed_after = self.server.run.round
        if self._resumed_after:
            log(INFO, "FedAHP: the checkpoint holds round %d, so we skip to its end", self.round)
        self._published: tuple[int, ArrayRecord] | None = None
        #: What Flower's loop holds as the global model.
        self._handed = ArrayRecord(dict(arrays))
        self._open = self._moved = False
        self._evaluation: tuple[int, Any] | None = None
        self._metrics: dict[str, int | float] = {}

    @property
    def round(self) -> int:
        return self.server.run.round

    def is_past(self, server_round: int) -> bool:
        """Flower counts from 1 in every run, so a resumed one passes idly over its old rounds."""
        return self._resumed_after > 0 and server_round <= self._resumed_after

    def arrays(self) -> ArrayRecord:
        """The current model, in the app's own shapes."""
        version = self.server.run.version
        if self._published is None or self._published[0] != version:
            state = self.server.model.state_dict() | self.server.padded_state_dict()
            self._published = version, self._naming.record(state)
        return ArrayRecord(dict(self._published[1]))

    def note_outcome(self, aggregate: ArrayRecord | None) -> None:
        """Check what the strategy's aggregation returned, which Flower's loop will now hold."""
        if aggregate is not None:
            self._handed = self.arrays()
            self.require_unchanged(aggregate)
        elif self._moved:
            support.refuse(self._job.strategy, "it drops an average that our server has taken")

    def require_weight(self, weight: object, as_sent: object) -> None:
        if weight != as_sent:
            support.refuse(self._job.strategy, "it changes how much each update counts")

    def require_unchanged(self, held: ArrayRecord) -> None:
        if not same_arrays(held, self._handed):
            support.refuse(self._job.strategy, support.CHANGES_WEIGHTS)

    def require_global(self, outgoing: object) -> None:
        if not isinstance(outgoing, ArrayRecord) or not same_arrays(outgoing, self.arrays()):
            support.refuse(self._job.strategy, "it sends nodes other arrays than the global model")

    def downloads(
        self, messages: Sequence[Message], train: bool, weight_key: str, grid: Any, timeout: float
    ) -> dict[int, bytes]:
        """By node, for those that can take part. For training, this opens the round."""
        nodes = [m.metadata.dst_node_id for m in self._roster.admit(messages, grid, timeout)]
        ids = [self._roster.ids[node] for node in nodes]
        if train:
            self.server.begin_round(ids)
            self._open, self._moved, self._metrics = True, False, {}
        send = self.server.send if train else self.server.send_evaluation
        notes = {"train": train, "weight": weight_key, **self._naming_notes()}
        return {n: envelope.seal(send(i), **notes) for n, i in zip(nodes, ids, strict=True)}

    def timed(self, grid: Any) -> Any:
        """The grid to send through. Only sub-models need a change to Flower's way of waiting."""
        return self._stopwatch.watching(grid) if self.server.config.stragglers else grid

    def note_times(self, uploads: Mapping[int, object]) -> None:
        """Before `receive`, since one node's time is judged beside the others'."""
        notes = {}
        for node, data in uploads.items():
            with suppress(ahp.MessageError):  # `receive` reports it
                notes[node] = envelope.unseal(data)[1]
        self._seconds = self._stopwatch.seconds(notes)

    def receive(self, node: int, data: object, train: bool) -> ahp.FedAHPError | None:
        """Take a node's reply, or log and return why it cannot be used."""
        if train and not self._open:
            support.refuse(self._job.strategy, "it aggregates more than once in a round")
        try:
            payload, notes = envelope.unseal(data)
            client_id = self._roster.ids.get(node, f"node-{node}")
            if train:
                self.server.receive(client_id, payload, self._seconds.get(node))
                reporting.say_loader(self.server.run, bool(notes.get("compact")))
            else:
                self.server.receive_score(client_id, payload)
        except ahp.FedAHPError as error:
            log(WARNING, "FedAHP: node %d is left out of this round. %s", node, error)
            return error
        return None

    def end_round(self) -> dict[str, int | float]:
        """End the round if it is open, and give its figures as metrics."""
        if self._open:
            report = self.server.end_round(self._score)
            self._open, self._moved = False, report.uploads > 0
            self._metrics = reporting.as_metrics(report)
            reporting.log_report(report)
        return self._metrics

    def abandon_round(self) -> None:
        self.server.abandon_round()
        self._open = False

    def evaluation(self, server_round: int, arrays: ArrayRecord) -> Any:
        """The app's evaluation runs once a round, and `end_round` has needed it already."""
        if self.is_past(server_round):
            return None
        self.end_round()
        if self._evaluation and self._evaluation[0] == server_round:
            return self._evaluation[1]
        return self._evaluate(server_round, self.arrays() if server_round else arrays)[0]

    def finish(self) -> nn.Module:
        model = self.server.finish()
        if self._job.settings.export:
            try:
                ahp.export_model(model, self._job.example_inputs, self._job.settings.export)
            except ahp.ModelError as error:  # the weights are saved, and the Result is still due
                log(WARNING, "FedAHP: %s", error)
        return model

    def _score(self, _: nn.Module) -> Mapping[str, Any] | None:
        result, metrics = self._evaluate(self.round, self.arrays())
        self._evaluation = self.round, result
        return metrics

    def _naming_notes(self) -> dict[str, Any]:
        """How a node gets from the state dict that it decodes to the app's arrays."""
        slots = self.server.run.layout.values()
        decoded = [name for slot in slots for name in (slot.name, *slot.aliases)]
        index = {name: position for position, name in enumerate(decoded)}
        order = [index[name] for name in self._naming.names if name in index]
        usual = order == list(range(len(decoded)))
        return {"list": self._naming.by_position} | ({} if usual else {"order": order})
