"""The wrapper for a strategy of Flower's older API: it translates to messages and back."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from flwr.app import Array, ArrayRecord, Message, MessageType
from flwr.common import Code, Parameters
from flwr.compat.common import recorddict_compat as compat
from flwr.server import ClientManager
from flwr.server.strategy import FedAvg, Strategy
from torch import nn

import fedahp_plugins as ahp
from fedahp_flower import envelope, privacy
from fedahp_flower.arrays import same_arrays
from fedahp_flower.evaluation import Evaluation
from fedahp_flower.exchange import node_of
from fedahp_flower.reporting import Ledger
from fedahp_flower.session import Job, Outcome
from fedahp_flower.summed import SummedSession
from fedahp_flower.wrapper import Wrapper

#: Proxies of nodes, each with its instruction or its result.
Pairs = list[tuple[Any, Any]]


class LegacyWrapper(Wrapper, Strategy):
    def __init__(self, strategy: Any, model: nn.Module | None, job: Job | None) -> None:
        super().__init__(strategy, model, job)
        self._num_rounds = job.settings.config.num_rounds if job else None
        self._ledger = Ledger()
        self._has_begun = self._awaits_uploads = False
        #: The exchange in progress, by node.
        self._proxies: dict[int, Any] = {}
        self._sent: dict[int, Message] = {}

    def initialize_parameters(self, client_manager: ClientManager) -> Any:
        if self._job:
            privacy.refuse_a_wrapper_around_us()
        return self.strategy.initialize_parameters(client_manager)

    def evaluate(self, server_round: int, parameters: Parameters) -> Any:
        self._arrays = _record(parameters)
        if server_round == 0:  # the first that we see of parameters that a client supplied
            self._begin_run()
        elif self._awaits_uploads:
            self._end_without_uploads()
        if self._session:
            return self._session.evaluate(server_round, self._arrays)
        return self.strategy.evaluate(server_round, parameters)

    def configure_fit(self, server_round: int, parameters: Parameters, client_manager: Any) -> Any:
        session = self._session
        if session and not session.privacy.secure and privacy.in_secure_workflow():
            # The app calls it from a function of its own, so round 0 gave no sign of it.
            if session.server.run.round or session.server.config.checkpoint:
                privacy.refuse_unannounced("Secure aggregation that begins this late")
            self._begin_run()
        pairs = self._configure(True, server_round, parameters, client_manager)
        self._awaits_uploads = bool(self._session and pairs)
        if self._session and self._session.is_open and not pairs:  # Flower skips aggregate_fit
            self._session.server.aggregate()
        return pairs

    def aggregate_fit(self, server_round: int, results: Pairs, failures: list[Any]) -> Any:
        session, self._awaits_uploads = self._session, False
        if not session:
            return self.strategy.aggregate_fit(server_round, results, failures)

        def call(method: Callable[..., Any], replies: list[Message]) -> Outcome:
            parameters, metrics = method(server_round, *self._results(True, replies, failures))
            return parameters and _record(parameters), metrics

        arrays, metrics = session.aggregate_train(
            partial(call, self.strategy.aggregate_fit),
            partial(call, partial(FedAvg.aggregate_fit, self.strategy)),
            server_round,
            self._replies(compat.fitres_to_recorddict, results, keep_input=True),
            [*map(_reason, failures)],
        )
        if arrays is not None and self._session:
            metrics = {**metrics, **self._ledger.figures(session.server.run.report())}
        return None if arrays is None else _parameters(arrays), metrics

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: Any
    ) -> Any:
        pairs = self._configure(False, server_round, parameters, client_manager)
        if not pairs:
            self._end_round(server_round)
        return pairs

    def aggregate_evaluate(self, server_round: int, results: Pairs, failures: list[Any]) -> Any:
        own = partial(self.strategy.aggregate_evaluate, server_round)
        if self._session:
            outcome = self._session.aggregate_evaluate(
                lambda replies: own(*self._results(False, replies, failures)),
                server_round,
                self._replies(compat.evaluateres_to_recorddict, results),
                [*map(_reason, failures)],
            )
        else:
            outcome = own(results, failures)
        self._end_round(server_round)
        return outcome

    def _begin_run(self) -> None:
        evaluation = Evaluation(
            lambda number, arrays: self.strategy.evaluate(number, _parameters(arrays)),
            lambda result: {"loss": result[0], **result[1]},
        )
        self._begin(self._arrays, self._num_rounds, evaluation, "num_examples")
        self._has_begun = True

    def _end_without_uploads(self) -> None:
        session, self._awaits_uploads = self._session, False
        if not (isinstance(session, SummedSession) and session.privacy.secure):
            # Our mod turned down its first stage, which carries no model.
            privacy.refuse_unannounced("A workflow that keeps replies")
        session.halt()

    def _configure(
        self, train: bool, server_round: int, parameters: Parameters, client_manager: Any
    ) -> Any:
        own = self.strategy.configure_fit if train else self.strategy.configure_evaluate
        if self._job and not self._has_begun:
            raise ahp.UsageError(
                "The run has not started: Flower's loop evaluates round 0 first, which gives us "
                "the initial parameters. Call evaluate(0, parameters) before the first round."
            )
        if not (session := self._session):
            return own(server_round, parameters, client_manager)
        if not same_arrays(_record(parameters), session.handed):
            reason = "it may be differential privacy, and our server has the result without noise"
            privacy.refuse(
                "A wrapper that changes FedAHPStrategy's result", reason, "Put it inside"
            )

        def messages(model: ArrayRecord) -> Iterable[Message]:
            kind = MessageType.TRAIN if train else MessageType.EVALUATE
            pack: Any = compat.fitins_to_recorddict if train else compat.evaluateins_to_recorddict
            for proxy, instruction in own(server_round, _parameters(model), client_manager):
                if not hasattr(proxy, "grid"):
                    raise ahp.UsageError(
                        "This server was not started as a ServerApp, and its clients can have no "
                        "mods. Run the app with `flwr run` in place of start_server."
                    )
                proxy.grid, self._proxies[proxy.node_id] = session.exchange.timed(proxy.grid), proxy
                yield Message(pack(instruction, True), proxy.node_id, kind)

        def grid() -> Any:
            return next(iter(self._proxies.values())).grid

        self._proxies = {}
        sent = session.configure(messages, train, server_round, session.handed, grid)
        self._sent = {message.metadata.dst_node_id: message for message in sent}
        unpack = compat.recorddict_to_fitins if train else compat.recorddict_to_evaluateins
        return [(self._proxies[m.metadata.dst_node_id], unpack(m.content, True)) for m in sent]

    def _replies(self, pack: Callable[..., Any], results: Pairs, **how: Any) -> list[Message]:
        return [Message(pack(r, **how), reply_to=self._sent[p.node_id]) for p, r in results]

    def _results(
        self, train: bool, replies: list[Message], failures: list[Any]
    ) -> tuple[Pairs, list[Any]]:
        """Replies as the strategy's results and failures. A second try replaces the first."""
        retried = [envelope.UNREADABLE.format(node_of(reply)) for reply in replies]
        failures = [f for f in failures if not any(text in _reason(f) for text in retried)]
        absent = len(self._proxies) - len(self._sent)
        failures += [ahp.MessageError("A node did not answer our greeting.")] * absent
        results: Pairs = []
        for reply in replies:
            if reply.has_error():
                failures.append(ahp.MessageError(reply.error.reason))
                continue
            fit = partial(compat.recorddict_to_fitres, keep_input=True)
            result = (fit if train else compat.recorddict_to_evaluateres)(reply.content)
            pair = self._proxies[node_of(reply)], result
            (results if result.status.code == Code.OK else failures).append(pair)
        return results, failures

    def _end_round(self, server_round: int) -> None:
        if self._session and (report := self._session.end_round()):
            self._ledger.close(report)
        if server_round == self._num_rounds:
            self._finish()


def _reason(failure: Any) -> str:
    return str(failure[1].status.message if isinstance(failure, tuple) else failure)


def _record(parameters: Parameters) -> ArrayRecord:
    arrays = (Array("", (), parameters.tensor_type, data) for data in parameters.tensors)
    return ArrayRecord({str(index): array for index, array in enumerate(arrays)})


def _parameters(arrays: ArrayRecord) -> Parameters:
    return compat.arrayrecord_to_parameters(arrays, keep_input=True)
