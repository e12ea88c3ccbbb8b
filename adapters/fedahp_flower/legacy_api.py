"""The wrapper for a strategy of Flower's older API, whose clients are `NumPyClient`s."""

from __future__ import annotations

import inspect
import traceback
from dataclasses import replace
from logging import WARNING
from typing import Any

from flwr.app import ArrayRecord, Message, MessageType, RecordDict
from flwr.common import EvaluateRes, FitRes, Parameters, Scalar, log
from flwr.compat.common.recorddict_compat import (
    arrayrecord_to_parameters,
    parameters_to_arrayrecord,
)
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FaultTolerantFedAvg, FedAvg

import fedahp_plugins as ahp
from fedahp_flower import envelope, interpose, support
from fedahp_flower.envelope import OURS, REFUSAL
from fedahp_flower.passthrough import LegacyPassthrough
from fedahp_flower.session import Job, Session

Aggregate = tuple[Parameters | None, dict[str, Scalar]]


class LegacyWrapper(LegacyPassthrough):
    def __init__(self, job: Job, num_rounds: int | None) -> None:
        support.check(job.strategy, "aggregate_fit")
        super().__init__(job.strategy, job.model)
        self._job, self._num_rounds = job, num_rounds
        self._absent: list[BaseException] = []
        self._weights: dict[int, int] = {}
        if num_rounds is None:
            log(
                WARNING,
                "FedAHP: Flower does not tell this kind of strategy how many rounds there are, so "
                "a prune may come too late to recover, and no final model is exported. Set "
                "num-server-rounds or fedahp-num-rounds in the run config.",
            )

    def evaluate(self, server_round: int, parameters: Parameters) -> Any:
        arrays = _record(parameters)
        if server_round == 0:  # the first that we see of parameters that a client supplied
            self._session = Session(self._job, arrays, self._num_rounds, self._evaluate)
        return self._started().evaluation(server_round, arrays)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[Any]:
        self._refuse_callers()
        return self._configure(True, server_round, parameters, client_manager)

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: list[Any]
    ) -> Aggregate:
        self._weights = {proxy.node_id: result.num_examples for proxy, result in results}
        with interpose.beneath(self.strategy, "aggregate_fit", self._average):
            parameters, metrics = self.strategy.aggregate_fit(
                server_round, results, [*failures, *self._absent]
            )
        self._started().note_outcome(parameters and _record(parameters))
        return parameters, {**metrics, **self._started().end_round()}

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[Any]:
        instructions = self._configure(False, server_round, parameters, client_manager)
        if not instructions:
            self._after(server_round)
        return instructions

    def aggregate_evaluate(
        self, server_round: int, results: list[tuple[ClientProxy, EvaluateRes]], failures: list[Any]
    ) -> Any:
        opened, failures = [], [*failures, *self._absent]
        for proxy, result in results:
            score = result.metrics.pop(OURS, None)
            if error := self._started().receive(proxy.node_id, score, train=False):
                failures.append(error)
            else:
                opened.append((proxy, result))
        outcome = self.strategy.aggregate_evaluate(server_round, opened, failures)
        self._after(server_round)
        return outcome

    def _configure(
        self, train: bool, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[Any]:
        session = self._started()
        if session.is_past(server_round):
            return []
        session.require_unchanged(_record(parameters))
        configure = self.strategy.configure_fit if train else self.strategy.configure_evaluate
        pairs = configure(server_round, _parameters(session.arrays()), client_manager)
        for proxy, instruction in pairs:
            session.require_global(_record(instruction.parameters))
            if not isinstance(proxy, GridClientProxy):
                raise ahp.UsageError(
                    "This server was not started as a ServerApp, and its clients can have no "
                    "mods. Run the app with `flwr run` in place of start_server."
                )
            proxy.grid = session.timed(proxy.grid)
        kind = MessageType.TRAIN if train else MessageType.EVALUATE
        downloads = session.downloads(
            [Message(RecordDict(), proxy.node_id, kind) for proxy, _ in pairs],
            train,
            "num_examples",
            pairs[0][0].grid if pairs else None,
            self._job.settings.greeting_timeout,
        )
        absent = len(pairs) - len(downloads)
        self._absent = [ahp.MessageError("A node did not answer our greeting.")] * absent
        return [
            (proxy, replace(instruction, parameters=Parameters([downloads[proxy.node_id]], OURS)))
            for proxy, instruction in pairs
            if proxy.node_id in downloads
        ]

    def _average(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: list[Any]
    ) -> Aggregate:
        """In the place of Flower's own averaging, which is left with the metrics and failures."""
        session, opened, failures = self._started(), [], list(failures)
        uploads = {p.node_id: envelope.from_record(_record(r.parameters)) for p, r in results}
        session.note_times(uploads)
        for proxy, result in results:
            session.require_weight(result.num_examples, self._weights.get(proxy.node_id))
            if error := session.receive(proxy.node_id, uploads[proxy.node_id], train=True):
                failures.append(error)
            else:
                opened.append((proxy, replace(result, parameters=Parameters([], ""))))
        tolerant = isinstance(self.strategy, FaultTolerantFedAvg)
        base = FaultTolerantFedAvg if tolerant else FedAvg
        accepted, metrics = base.aggregate_fit(self.strategy, server_round, opened, failures)
        if accepted is None and opened:  # more failures than the strategy allows
            session.abandon_round()
        session.end_round()
        return None if accepted is None else _parameters(session.arrays()), metrics

    def _evaluate(self, server_round: int, arrays: ArrayRecord) -> tuple[Any, Any]:
        result = self.strategy.evaluate(server_round, _parameters(arrays))
        return result, result and {"loss": result[0], **result[1]}

    def _after(self, server_round: int) -> None:
        if server_round == self._num_rounds:
            self._started().finish()

    def _started(self) -> Session:
        if self._session is None:
            raise ahp.UsageError(
                "The run has not started: Flower's loop evaluates round 0 first, which gives us "
                "the initial parameters. Call evaluate(0, parameters) before the first round."
            )
        return self._session

    def _refuse_callers(self) -> None:
        """Flower's privacy wrappers and workflows go around a strategy, unseen but for this."""
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            module = frame.f_globals.get("__name__", "")
            if module.startswith(("flwr.server.strategy.dp", "flwr.server.workflow.secure_agg")):
                raise ahp.ConfigError(
                    f"{type(frame.f_locals['self']).__name__} {REFUSAL}: differential privacy and "
                    "secure aggregation need each client's plain weights, and would get our "
                    'compressed messages. Remove it, or set fedahp-method = "off".'
                )


def _record(parameters: Parameters) -> ArrayRecord:
    return parameters_to_arrayrecord(parameters, keep_input=True)


def _parameters(arrays: ArrayRecord) -> Parameters:
    return arrayrecord_to_parameters(arrays, keep_input=True)
