"""The wrapper for a strategy of Flower's Message API."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.app.message.message import make_message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result

import fedahp_plugins as ahp
from fedahp_flower import envelope, interpose, support
from fedahp_flower.envelope import OURS, REFUSAL
from fedahp_flower.passthrough import MessagePassthrough
from fedahp_flower.session import Job, Session

Aggregate = tuple[ArrayRecord | None, MetricRecord | None]


class MessageWrapper(MessagePassthrough):
    def __init__(self, job: Job) -> None:
        support.check(job.strategy, "aggregate_train")
        super().__init__(job.strategy, job.model)
        self._job = job

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        **others: Any,
    ) -> Result:
        """Run the strategy's own `start`, which a subclass may have replaced, on our steps."""

        def evaluate(server_round: int, arrays: ArrayRecord) -> tuple[Any, Any]:
            metrics = evaluate_fn(server_round, arrays) if evaluate_fn else None
            return metrics, metrics

        session = self._session = Session(self._job, initial_arrays, num_rounds, evaluate)
        steps = _Steps(self.strategy, session, min(timeout, self._job.settings.greeting_timeout))
        with interpose.before(
            self.strategy,
            configure_train=steps.configure_train,
            aggregate_train=steps.aggregate_train,
            configure_evaluate=steps.configure_evaluate,
            aggregate_evaluate=steps.aggregate_evaluate,
        ):
            result: Result = self.strategy.start(
                grid=session.timed(grid),
                initial_arrays=initial_arrays,
                num_rounds=num_rounds,
                timeout=timeout,
                train_config=train_config,
                evaluate_config=evaluate_config,
                evaluate_fn=session.evaluation if evaluate_fn else None,
                **others,
            )
        if result.arrays:
            session.require_unchanged(result.arrays)
        session.finish()
        result.arrays = session.arrays()
        return result

    def configure_train(self, *args: Any, **kwargs: Any) -> Any:
        raise ahp.ConfigError(
            f"A wrapper or loop around FedAHPStrategy, such as differential privacy, {REFUSAL}: "
            "it would take our compressed messages for weights. Call FedAHPStrategy.start itself, "
            'or set fedahp-method = "off".'
        )

    aggregate_train = configure_evaluate = aggregate_evaluate = configure_train


class _Steps:
    """Each of the strategy's four steps, with our translation around it."""

    def __init__(self, strategy: FedAvg, session: Session, greeting_timeout: float) -> None:
        self._strategy, self._session, self._timeout = strategy, session, greeting_timeout
        self._own = type(strategy)
        self._weights: dict[int, list[Any]] = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return self._configure(True, server_round, arrays, config, grid)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return self._configure(False, server_round, arrays, config, grid)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        if self._session.is_past(server_round):
            return None, None
        replies = list(replies)
        self._weights = {
            r.metadata.src_node_id: self._weight(r) for r in replies if r.has_content()
        }
        with interpose.beneath(self._strategy, "aggregate_train", self._average):
            arrays, metrics = type(self._strategy).aggregate_train(
                self._strategy, server_round, replies
            )
        self._session.note_outcome(arrays)
        return arrays, MetricRecord({**(metrics or {}), **self._session.end_round()})

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if self._session.is_past(server_round):
            return None
        opened = [self._open(reply, train=False) for reply in replies]
        return self._own.aggregate_evaluate(self._strategy, server_round, opened)

    def _configure(
        self, train: bool, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        session, strategy, key = self._session, self._strategy, self._strategy.arrayrecord_key
        if session.is_past(server_round):
            return []
        session.require_unchanged(arrays)
        configure = self._own.configure_train if train else self._own.configure_evaluate
        messages = list(configure(strategy, server_round, session.arrays(), config, grid))
        for message in messages:
            session.require_global(message.content.get(key))
        downloads = session.downloads(
            messages, train, strategy.weighted_by_key, grid, self._timeout
        )
        messages = [m for m in messages if m.metadata.dst_node_id in downloads]
        for message in messages:  # they share one RecordDict, so each needs a new one
            record = envelope.as_record(downloads[message.metadata.dst_node_id])
            message.content = RecordDict({**message.content, key: record})
        return messages

    def _average(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        """In the place of Flower's own averaging, which is left with the metrics."""
        replies = list(replies)
        for reply in replies:
            if reply.has_content():
                self._session.require_weight(
                    self._weight(reply), self._weights.get(reply.metadata.src_node_id)
                )
        self._session.note_times({r.metadata.src_node_id: _upload(r) for r in replies})
        opened = [self._open(reply, train=True) for reply in replies]
        accepted, metrics = FedAvg.aggregate_train(self._strategy, server_round, opened)
        self._session.end_round()
        return None if accepted is None else self._session.arrays(), metrics

    def _open(self, reply: Message, train: bool) -> Message:
        """Give our part of a reply to the server, and return the rest, or an error."""
        if reply.has_error():
            return reply
        records = dict(reply.content)
        data = _upload(reply) if train else records.pop(OURS, ConfigRecord()).get(OURS)
        for key in reply.content.array_records if train else ():
            records[key] = ArrayRecord()
        if error := self._session.receive(reply.metadata.src_node_id, data, train):
            return make_message(reply.metadata, error=Error(ErrorCode.UNKNOWN, str(error)))
        return make_message(reply.metadata, RecordDict(records))

    def _weight(self, reply: Message) -> list[Any]:
        key = self._strategy.weighted_by_key
        return [record.get(key) for record in reply.content.metric_records.values()]


def _upload(reply: Message) -> bytes | None:
    records = reply.content.array_records.values() if reply.has_content() else ()
    return next(map(envelope.from_record, records), None)
