"""One run on the server, on Flower's messages: each of the strategy's steps, with ours around it.

A round ends only after the app's evaluations, so that they and its score are of one model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from logging import INFO, WARNING
from typing import Any

from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.common import log
from torch import Tensor, nn

import fedahp_plugins as ahp
from fedahp_flower import memory, reporting, shared
from fedahp_flower.arrays import all_names, fitted, same_arrays
from fedahp_flower.evaluation import Evaluation
from fedahp_flower.exchange import Exchange, node_of, plain_bytes, upload_of, with_arrays
from fedahp_flower.privacy import Arrangement, refuse_unseen_clipping
from fedahp_flower.roster import Roster
from fedahp_flower.rule import Rule, nested, shadowed
from fedahp_plugins.hosting.settings import Settings
from fedahp_plugins.structure.export import export_or_warn

Outcome = tuple[ArrayRecord | None, Any]
#: An aggregation of the strategy's, on these replies.
Aggregate = Callable[[list[Message]], Outcome]


@dataclass(frozen=True)
class Job:
    """What the app gave to `FedAHPStrategy`."""

    strategy: Any
    model: nn.Module | None
    example_inputs: Any
    settings: Settings
    plugins: Sequence[object]


class _NotTaken(Exception):
    """The strategy gave no aggregate, or one that is not our model."""


class Session:
    def __init__(
        self,
        job: Job,
        privacy: Arrangement,
        arrays: ArrayRecord,
        num_rounds: int | None,
        evaluation: Evaluation,
        weight_key: str,
        timeout: float | None = None,
    ) -> None:
        self._job, self._evaluation, self._weight_key = job, evaluation, weight_key
        self.privacy, config = privacy, privacy.applied_to(job.settings.config)
        share = shared.share(arrays, job.model, config.local_keys)
        self._naming, self.has_model = share.naming, isinstance(share.start, nn.Module)
        self._inputs = job.example_inputs if self.has_model else None
        rule = job.strategy.strategy if privacy.takes_vectors else job.strategy
        self._rule = Rule(rule, self.has_model, lambda: self._is_noised)
        self.server = ahp.Server(
            share.start,
            self._inputs,
            config.replace(num_rounds=num_rounds or config.num_rounds, local_keys=share.local_keys),
            [*job.plugins, self._rule, reporting.FinalEvents()],
            paddable=True,
        )
        self._run, greeting = self.server.run, job.settings.own["greeting-timeout"]
        listed = self._naming.names if self._naming.by_position and config.start == "held" else ()
        roster = Roster(self.server, min(timeout or greeting, greeting), listed, privacy.secure)
        self.exchange = Exchange(self.server, roster, timeout)
        travelling = {*all_names(self._run.layout)}
        self._local = {n: t for n, t in self._naming.state(arrays).items() if n not in travelling}
        #: What Flower's loop holds as the global model.
        self.handed = arrays.copy()
        #: False once the app has turned out not to train one shared model.
        self.is_on = True
        self._shown: tuple[int, ArrayRecord] | None = None
        self.is_open = False
        self._round = self._resumed_after = self._run.round
        if self._resumed_after:
            log(INFO, "FedAHP: the checkpoint holds round %d, so we skip to its end", self._round)

    def arrays(self) -> ArrayRecord:
        """The current model as nodes get it, in the app's own shapes."""
        if self._shown is None or self._shown[0] != self._run.version:
            self._shown = self._run.version, self._record(self.server.padded_state_dict())
        return self._shown[1].copy()

    def configure(
        self,
        own: Callable[[ArrayRecord], Iterable[Message]],
        train: bool,
        server_round: int,
        held: ArrayRecord,
        grid: Callable[[], Any],
    ) -> list[Message]:
        if self._is_past(server_round):
            return []
        if not same_arrays(held, self.handed):
            self._step_aside("the app's loop changes the weights between the strategy's steps")
            return list(own(held))
        model = self._base() if train and self._rule.kind != "mean" else self.arrays()
        messages = list(own(model.copy()))
        key = next((k for m in messages for k in m.content if _carries(m, k, model)), "")
        ours = [message for message in messages if _carries(message, key, model)]
        others = [message for message in messages if not _carries(message, key, model)]
        if train and len({message.metadata.dst_node_id for message in ours}) < len(messages):
            self._step_aside("the strategy sends nodes other arrays than the global model")
            return messages
        if train and messages:
            self.exchange.roster.note_training(messages[0])
        if train and not self.privacy.central:
            refuse_unseen_clipping(messages, self._job.settings.config)
        self.server.count_bytes(down=sum(map(plain_bytes, others)))
        notes = self._notes(train) | {"key": key}
        coded = self.exchange.send(ours, notes, grid() if messages else None)
        if train:
            self._round, self.is_open = server_round, True
        return others + coded

    def aggregate_train(
        self,
        own: Aggregate,
        fedavg: Aggregate,
        server_round: int,
        replies: Iterable[Message],
        failures: Sequence[str] = (),
    ) -> Outcome:
        """`fedavg` is the aggregation of the strategy's base class."""
        if self._is_past(server_round):
            return None, None
        replies = self.exchange.gather(replies, failures)
        all_plain = any(map(Message.has_content, replies)) and not any(map(upload_of, replies))
        if all_plain and (self._rule.kind == "other" or not self.server.totals.uploads):
            self._step_aside("the nodes reply with other arrays than the trained model")
            return own(replies)
        return self._aggregate(own, fedavg, self.exchange.take_uploads(replies))

    def _aggregate(self, own: Aggregate, fedavg: Aggregate, replies: list[Message]) -> Outcome:
        outcomes = []

        def apply(aggregation: ahp.Aggregation) -> dict[str, Tensor]:
            with memory.moments(nested(self._job.strategy), self._run, self._naming):
                outcomes.append(self._ask(own, fedavg, replies, aggregation))
                result = outcomes[0][0]
                state = fitted(result, self._naming, self._run.layout) if result else {}
                if result is None or state is None:
                    raise _NotTaken
            return state

        if not any(map(upload_of, replies)):
            self.server.aggregate()
            return None, own(replies)[1]
        try:
            self._rule.aggregate(self.server, apply)
        except _NotTaken:
            self.server.abandon_round()
            self.is_open = False
            if outcomes[0][0] is not None:
                self._step_aside("the strategy's aggregate has other keys or shapes than the model")
            return outcomes[0]
        self.handed = self.arrays()
        return self.arrays(), outcomes[0][1]

    def aggregate_evaluate(
        self,
        own: Callable[[list[Message]], Any],
        server_round: int,
        replies: Iterable[Message],
        failures: Sequence[str] = (),
    ) -> Any:
        if self._is_past(server_round):
            return None
        replies = self.exchange.gather(replies, failures)
        self.exchange.take_scores(replies)
        return own(replies)

    def evaluate(self, server_round: int, held: ArrayRecord) -> Any:
        """The app's central evaluation."""
        if self._is_past(server_round):
            return None
        is_ours = server_round > 0 and same_arrays(held, self.handed)
        self._evaluation.of(server_round, self.arrays() if is_ours else held)
        return self._evaluation.result

    def end_round(self) -> ahp.RoundReport | None:
        """Score, prune and save, if a round is open."""
        if not self.is_open:
            return None
        arrays, scored = self.arrays(), self._evaluation.has_scored(self._round)
        report = self.server.end_round(self._score if scored else None)
        self.is_open = False
        if scored:  # an app that saves each round's model must not be left with a rejected one
            self._evaluation.of(self._round, arrays)
        log(INFO, "FedAHP: %s", report)
        reporting.log_events(report)
        return report

    def finish(self) -> None:
        final = self.server.finish()
        if self._evaluation.round == self._round:
            self._evaluation.of(self._round, self.arrays())
        log(INFO, "FedAHP: %s", self.server.totals)
        if self._job.settings.export:
            export_or_warn(final, self._inputs, self._job.settings.export)

    @property
    def _is_noised(self) -> bool:
        """Whether nodes add privacy noise of their own."""
        return self._job.settings.config.privacy == "local" or self.exchange.roster.any_noised

    def _notes(self, train: bool) -> dict[str, Any]:
        """What a node needs to know of the app."""
        return self._naming.to_notes(self._run.layout) | {
            "train": train,
            "noised": self._is_noised,
            "unscored": self.privacy.central and not train,
            "weight": self._weight_key,
            "each": self._rule.kind == "other",
            "local": self._job.settings.config.local_keys,
        }

    def _is_past(self, server_round: int) -> bool:
        """Flower counts from 1 in every run, so a resumed one passes idly over its old rounds."""
        return self._resumed_after > 0 and server_round <= self._resumed_after

    def _base(self) -> ArrayRecord:
        """The weights that updates apply to, before any rounding: a rule measures from those."""
        base, is_first = self._padded(self._run.weights), self._round == self._resumed_after
        for strategy in nested(self._job.strategy):
            memory.align(strategy, base, self.handed if is_first else None)
        return base

    def _ask(
        self,
        own: Aggregate,
        fedavg: Aggregate,
        replies: list[Message],
        aggregation: ahp.Aggregation,
    ) -> Outcome:
        """Let the strategy aggregate, on no more arrays than its rule needs."""
        decoded = aggregation.models() if self._rule.kind == "other" else ()
        models = {str(receipt.client_id): self._padded(state) for receipt, state in decoded}
        opened = [
            with_arrays(
                reply, models.get(self.exchange.roster.id_of(node_of(reply)), ArrayRecord())
            )
            if upload_of(reply)
            else reply
            for reply in replies
        ]
        if self._rule.kind != "optimizer":
            return own(opened)
        accepted, metrics = fedavg(opened)
        if accepted is None:
            return None, metrics
        single = with_arrays(next(filter(upload_of, replies)), self._padded(aggregation.weights))
        for key, record in list(single.content.metric_records.items()):
            single.content[key] = MetricRecord({**record, self._weight_key: 1})
        quiet = dict.fromkeys(("train_metrics_aggr_fn", "fit_metrics_aggregation_fn"), _no_metrics)
        with shadowed(self._job.strategy, **quiet):
            return own([single])[0], metrics

    def _score(self, model: Any) -> Mapping[str, Any] | None:
        """Of the round's model, or of one that pruning has put in its place for the moment."""
        state = model.state_dict() if self.has_model else model
        return self._evaluation.of(self._round, self._padded(state))

    def _padded(self, weights: Mapping[str, Tensor]) -> ArrayRecord:
        return self._record(self._run.layout.pad(self._run.layout.state_dict(weights)))

    def _record(self, state: Mapping[str, Tensor]) -> ArrayRecord:
        return self._naming.record({**self._local, **state})

    def _step_aside(self, reason: str) -> None:
        step_aside(self._job, reason)
        self.is_on = False


def step_aside(job: Job, reason: str) -> None:
    """An app that does not train one shared model goes on as it would without us."""
    if job.settings.config.local_keys:
        raise ahp.ConfigError(
            f"This app cannot work with FedAHP: {reason}. Without us it would send what "
            'fedahp-local-keys keeps local. Set fedahp-method = "off" to allow that.'
        )
    rest = "From here on the app runs without us: nothing is compressed, pruned or checkpointed."
    log(WARNING, "FedAHP serves one shared model, but %s. %s", reason, rest)


def _carries(message: Message, key: str, model: ArrayRecord) -> bool:
    record = message.content.get(key)
    return isinstance(record, ArrayRecord) and [*record] == [*model] and same_arrays(record, model)


def _no_metrics(*_: object) -> dict[str, float]:
    return {}
