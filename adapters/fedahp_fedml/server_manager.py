"""The cross-silo server: FedML's manager, with a download of its own for each process."""

from __future__ import annotations

import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fedml.core.distributed.communication.message import Message
from fedml.cross_silo.server.fedml_server_manager import FedMLServerManager
from fedml.cross_silo.server.message_define import MyMessage
from fedml.ml.aggregator.aggregator_creator import create_server_aggregator

import fedahp_plugins as ahp
from fedahp_fedml import envelopes, scores
from fedahp_fedml.coordinator import Coordinator
from fedahp_fedml.job import Job
from fedahp_fedml.refusals import refuse_state_that_cannot_move
from fedahp_fedml.transports import attach_inbox
from fedahp_fedml.weights import Weights


@dataclass(frozen=True)
class _Awaited:
    ticket: str
    since: float


class ServerManager(FedMLServerManager):  # type: ignore[misc]
    """A process has a rank for the whole job. The client that it serves can change each round."""

    def __init__(self, job: Job, aggregator: Any) -> None:
        args = job.args
        aggregator = aggregator or create_server_aggregator(job.model, args)
        wrapped = scores.with_test_data(job, aggregator)
        self.coordinator = Coordinator(
            job, [Weights(aggregator)], lambda: scores.aggregator_score(wrapped), [_Delivery(self)]
        )
        self._server = self.coordinator.server
        refuse_state_that_cannot_move(job, self._server)
        super().__init__(args, wrapped, args.comm, args.rank, args.worker_num, args.backend)
        self._inbox = attach_inbox(self)
        #: By rank: whose data the process trains on, and the id that our server knows it by.
        self._served: dict[int, int] = {}
        self._ids: dict[int, ahp.ClientId] = {}
        self._tokens: dict[int, str] = {}
        self._awaited: dict[int, _Awaited] = {}
        self._final: dict[int, bytes] = {}

    def run(self) -> None:
        try:
            super().run()
        except BaseException as error:
            for rank in self.client_real_ids:
                message = Message(MyMessage.MSG_TYPE_S2C_FINISH, self.rank, rank)
                message.add_params(envelopes.KEY, f"{type(error).__name__}: {error}")
                with suppress(Exception):  # it is gone, or never came
                    self.send_message(message)
            self.finish()
            raise

    def handle_message_connection_ready(self, message: Message) -> None:
        """Also after a broken connection to the broker, which may have cost us uploads."""
        super().handle_message_connection_ready(message)
        for rank in list(self._awaited):
            self._send_download(rank)

    def handle_message_client_status_update(self, message: Message) -> None:
        if message.get(MyMessage.MSG_ARG_KEY_CLIENT_STATUS) == envelopes.FAILED:
            raise ahp.FedAHPError(
                f"The client of rank {message.get_sender_id()} failed, and FedML needs every "
                f"process in every round. Mend it, and start again. {message.get(envelopes.KEY)}"
            )
        super().handle_message_client_status_update(message)

    def process_online_status(self, status: str, message: Message) -> None:
        rank, token = message.get_sender_id(), message.get(envelopes.KEY)
        if token is None:
            raise ahp.ConfigError(
                f"The client of rank {rank} runs without FedAHP, so it cannot read our downloads. "
                "Start it with FedAHPRunner, and the fedahp section in its YAML."
            )
        restarted = self._tokens.get(rank) != token  # one process says so more than once
        self._tokens[rank] = token
        if not self.is_initialized:
            super().process_online_status(status, message)
        elif restarted and rank in self._awaited:
            self._send_download(rank)

    def send_init_msg(self) -> None:
        self._go_on()

    def handle_message_receive_model_from_client(self, message: Message) -> None:
        rank = message.get_sender_id()
        if rank not in self._awaited or self._awaited[rank].ticket != message.get(envelopes.KEY):
            return  # it answers a download from before a restart, and the right answer will follow
        seconds = self._inbox.arrival - self._awaited.pop(rank).since
        reply = message.get(MyMessage.MSG_ARG_KEY_MODEL_PARAMS)
        self.coordinator.receive(self._ids[rank], reply, seconds)
        if not self._awaited:
            self.coordinator.end_round()
            self._go_on()

    def prepare_final_downloads(self) -> None:
        self._final = {r: self._server.send_evaluation(c) for r, c in self._ids.items()}

    def _go_on(self) -> None:
        index = self.coordinator.rounds_ended
        # FedML draws the next cohort before it counts the round, so its first two are the same.
        cohort = self.aggregator.data_silo_selection(
            max(index - 1, 0), self.args.client_num_in_total, len(self.client_real_ids)
        )
        self._served = dict(zip(self.client_real_ids, map(int, cohort), strict=True))
        ids: dict[int, ahp.ClientId] = dict(self._served)
        if self._server.config.stragglers and len(ids) < self.args.client_num_in_total:
            ids = {rank: f"rank-{rank}" for rank in ids}  # a speed stays with the process
        self._server.hand_over({old: ids[rank] for rank, old in self._ids.items()})
        self._ids = ids
        if index < self.round_num:
            self.coordinator.begin_round(list(ids.values()))
            for rank in ids:
                self._send_download(rank)
        else:
            self.coordinator.finish()
            for rank, download in self._final.items():
                self._post(rank, download, self.round_num, ticket="")

    def _send_download(self, rank: int) -> None:
        download = self._server.send(self._ids[rank])
        self._awaited[rank] = _Awaited(secrets.token_hex(4), time.monotonic())
        self._post(rank, download, self.args.round_idx, self._awaited[rank].ticket)

    def _post(self, rank: int, download: bytes, index: int, ticket: str) -> None:
        first, later = (
            MyMessage.MSG_TYPE_S2C_INIT_CONFIG,
            MyMessage.MSG_TYPE_S2C_SYNC_MODEL_TO_CLIENT,
        )
        message = Message(later if index else first, self.rank, rank)
        message.add_params(MyMessage.MSG_ARG_KEY_MODEL_PARAMS, download)
        message.add_params(MyMessage.MSG_ARG_KEY_CLIENT_INDEX, str(self._served[rank]))
        message.add_params(envelopes.KEY, (ticket, index, self.round_num))
        self.send_message(message)


class _Delivery:
    """FedML's clients end with the final model. Made in this hook, its bytes reach the run log."""

    name = "fedml-delivery"

    def __init__(self, manager: ServerManager) -> None:
        self._manager = manager

    @ahp.hookimpl
    def on_finish(self) -> None:
        self._manager.prepare_final_downloads()
