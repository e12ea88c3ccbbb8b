"""The wrapper for a strategy of Flower's Message API."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy

import fedahp_plugins as ahp
from fedahp_flower.arrays import same_arrays
from fedahp_flower.evaluation import Evaluation
from fedahp_flower.reporting import figures_of
from fedahp_flower.rule import nested, shadowed
from fedahp_flower.wrapper import Wrapper

OwnStep = Callable[..., Any]


class MessageWrapper(Wrapper, Strategy):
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
        strategy, own_fn = self.strategy, evaluate_fn or (lambda *_: None)
        evaluation = Evaluation(own_fn, lambda metrics: metrics)
        keys = (getattr(inner, "weighted_by_key", None) for inner in nested(strategy))
        weight_key = next(filter(None, keys), "num-examples")
        self._begin(initial_arrays, num_rounds, evaluation, weight_key, timeout)
        self._metrics = MetricRecord()

        def evaluate(server_round: int, arrays: ArrayRecord) -> Any:
            return (self._session.evaluate if self._session else own_fn)(server_round, arrays)

        with shadowed(
            strategy,
            configure_train=partial(self._configure, strategy.configure_train, True),
            aggregate_train=partial(self._aggregate_train, strategy.aggregate_train),
            configure_evaluate=partial(self._configure, strategy.configure_evaluate, False),
            aggregate_evaluate=partial(self._aggregate_evaluate, strategy.aggregate_evaluate),
        ):
            result: Result = strategy.start(
                grid=self._session.exchange.timed(grid) if self._session else grid,
                initial_arrays=initial_arrays,
                num_rounds=num_rounds,
                timeout=timeout,
                train_config=train_config,
                evaluate_config=evaluate_config,
                evaluate_fn=evaluate if evaluate_fn else None,
                **others,
            )
        self._arrays, session = result.arrays, self._session
        self._end_round()
        self._finish()
        # A `start` of the app's own may have chosen another model, such as the best.
        if session and (not result.arrays or same_arrays(result.arrays, session.handed)):
            result.arrays = session.arrays()
            for number in filter(evaluation.has_scored, result.evaluate_metrics_serverapp):
                result.evaluate_metrics_serverapp[number] = evaluation.result
        return result

    def configure_train(self, *args: Any, **kwargs: Any) -> Any:
        return self._bare().configure_train(*args, **kwargs)

    def aggregate_train(self, *args: Any, **kwargs: Any) -> Any:
        return self._bare().aggregate_train(*args, **kwargs)

    def configure_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return self._bare().configure_evaluate(*args, **kwargs)

    def aggregate_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return self._bare().aggregate_evaluate(*args, **kwargs)

    def summary(self) -> None:
        self.strategy.summary()

    def _bare(self) -> Any:
        if self._job:
            raise ahp.ConfigError(
                "A wrapper or loop around FedAHPStrategy, such as differential privacy, cannot "
                "work with FedAHP: it would take our messages for weights. Wrap it in "
                'FedAHPStrategy and call start, or set fedahp-method = "off".'
            )
        return self.strategy

    def _configure(
        self,
        own: OwnStep,
        train: bool,
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        grid: Grid,
    ) -> Any:
        if not self._session:
            return own(server_round, arrays, config, grid)
        if train:
            self._end_round()
        return self._session.configure(
            lambda model: own(server_round, model, config, grid),
            train,
            server_round,
            arrays,
            lambda: grid,
        )

    def _aggregate_train(self, own: OwnStep, server_round: int, replies: Iterable[Message]) -> Any:
        if not (session := self._session):
            return own(server_round, replies)
        fedavg = partial(FedAvg.aggregate_train, self.strategy, server_round)
        arrays, metrics = session.aggregate_train(
            partial(own, server_round), fedavg, server_round, replies
        )
        if not session.is_open:
            return arrays, metrics
        self._metrics = MetricRecord({**(metrics or {}), **figures_of(session.server.run.report())})
        return arrays, self._metrics

    def _aggregate_evaluate(
        self, own: OwnStep, server_round: int, replies: Iterable[Message]
    ) -> Any:
        if not self._session:
            return own(server_round, replies)
        return self._session.aggregate_evaluate(partial(own, server_round), server_round, replies)

    def _end_round(self) -> None:
        """Flower's result holds the round's metrics, so its evaluation and prune can be added."""
        if self._session and (report := self._session.end_round()):
            self._metrics.update(figures_of(report))
