"""The cross-silo server: FedML's manager, with a download of its own for each process."""

from __future__ import annotations

import base64
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedml.core.distributed.communication.message import Message
from fedml.cross_silo.server.fedml_server_manager import FedMLServerManager
from fedml.cross_silo.server.message_define import MyMessage
from fedml.ml.aggregator.aggregator_creator import create_server_aggregator
from torch import nn

import fedahp_plugins as ahp
from fedahp_fedml import envelopes, scores
from fedahp_fedml.coordinator import Coordinator
from fedahp_fedml.job import Job
from fedahp_fedml.refusals import refuse_state_that_cannot_move
from fedahp_fedml.rule import rules_of
from fedahp_fedml.transports import attach_inbox
from fedahp_fedml.weights import Weights
from fedahp_plugins.hosting.replies import deliver
from fedahp_plugins.hosting.turn import Reply
from fedahp_plugins.structure.untrained import untrained_keys


@dataclass(frozen=True)
class _Awaited:
    ticket: str
    since: float
    is_second_try: bool


class ServerManager(FedMLServerManager):  # type: ignore[misc]
    """A process has a rank for the whole job. The client that it serves can change each round."""

    def __init__(self, job: Job, aggregator: Any) -> None:
        args = job.args
        aggregator = aggregator or create_server_aggregator(job.model, args)
        wrapped = scores.with_test_data(job, aggregator)
        plugins = [*rules_of(job, aggregator), _Delivery(self)]
        self.coordinator = Coordinator(
            job, [Weights(aggregator)], partial(scores.aggregator_score, wrapped), plugins
        )
        self._server = self.coordinator.server
        refuse_state_that_cannot_move(job, self._server)
        _hold_pruning_if_blind(self._server)
        super().__init__(args, wrapped, args.comm, args.rank, args.worker_num, args.backend)
        self._inbox = attach_inbox(self)
        #: By rank: whose data the process trains on, and the id that our server knows it by.
        self._served: dict[int, int] = {}
        self._ids: dict[int, ahp.ClientId] = {}
        self._tokens: dict[int, str] = {}
        self._greetings: dict[int, bytes] = {}
        self._to_greet: set[int] = set()
        self._awaited: dict[int, _Awaited] = {}
        self._final: dict[int, bytes] = {}
        #: FedML's number for the round in progress; after the last, the number of rounds.
        self._index = 0

    def run(self) -> None:
        try:
            super().run()
        except BaseException as error:
            for rank in self.client_real_ids:
                message = Message(MyMessage.MSG_TYPE_S2C_FINISH, self.rank, rank)
                message.add_params(envelopes.REASON, envelopes.reason_for(error))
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
        rank, status = message.get_sender_id(), message.get(MyMessage.MSG_ARG_KEY_CLIENT_STATUS)
        if status == envelopes.FAILED:
            raise ahp.FedAHPError(
                f"The client of rank {rank} failed, and FedML needs every process in every round. "
                f"Mend it, and start again. {message.get(envelopes.REASON)}"
            )
        if status == envelopes.UNREADABLE and self._answers(message):
            self._send_again(rank, message.get(envelopes.REASON))
        elif status == self.RUN_FINISHED_STATUS_FLAG:
            self._awaited.pop(rank, None)
        super().handle_message_client_status_update(message)

    def process_online_status(self, status: str, message: Message) -> None:
        rank, token = message.get_sender_id(), message.get(envelopes.KEY)
        if token is None:
            raise ahp.ConfigError(
                f"The client of rank {rank} runs without FedAHP, so it cannot read our downloads. "
                "Start it with FedAHPRunner, and the fedahp section in its YAML."
            )
        restarted = self._tokens.get(rank) != token  # one process says so more than once
        if restarted:
            self._tokens[rank] = token
            self._greetings[rank] = base64.b64decode(message.get(envelopes.GREETING))
            self._to_greet.add(rank)
        if not self.is_initialized:
            super().process_online_status(status, message)
        elif restarted:
            self._server.forget(self._ids[rank])
            if rank in self._awaited:
                self._send_download(rank)

    def send_init_msg(self) -> None:
        self._go_on()

    def handle_message_receive_model_from_client(self, message: Message) -> None:
        if self._answers(message):
            self._take(message.get_sender_id(), message.get(MyMessage.MSG_ARG_KEY_MODEL_PARAMS))

    def prepare_final_downloads(self) -> None:
        self._final = {rank: self._download(rank) for rank in self._ids}

    def _answers(self, message: Message) -> bool:
        """False for the answer to a download that has been sent again since."""
        awaited = self._awaited.get(message.get_sender_id())
        return awaited is not None and awaited.ticket == message.get(envelopes.KEY)

    def _take(self, rank: int, reply: Reply) -> None:
        seconds = self._inbox.arrival - self._awaited.pop(rank).since
        if not deliver(self._server, self._ids[rank], reply, seconds):
            self._to_greet.add(rank)  # the server doubts a start that brings no answer
        if not self._awaited:
            self.coordinator.end_round()
            self._go_on()

    def _send_again(self, rank: int, reason: str) -> None:
        if not self._awaited[rank].is_second_try:
            self._server.forget(self._ids[rank])
            self._send_download(rank, is_second_try=True)
        elif self._index < self.round_num:
            self._take(rank, reason)
        else:
            raise ahp.FedAHPError(f"The client of rank {rank} lacks the final model. {reason}")

    def _go_on(self) -> None:
        index = self._index = self.coordinator.rounds_ended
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
        else:
            self.coordinator.finish()
            self.coordinator.export()
        for rank in ids:
            self._send_download(rank)

    def _download(self, rank: int) -> bytes:
        if rank in self._to_greet:
            self._to_greet.remove(rank)
            self._server.greet(self._ids[rank], self._greetings[rank])
        send = self._server.send if self._index < self.round_num else self._server.send_evaluation
        return send(self._ids[rank])

    def _send_download(self, rank: int, is_second_try: bool = False) -> None:
        download = self._final.pop(rank, None) or self._download(rank)
        awaited = _Awaited(secrets.token_hex(4), time.monotonic(), is_second_try)
        self._awaited[rank] = awaited
        first, later = (
            MyMessage.MSG_TYPE_S2C_INIT_CONFIG,
            MyMessage.MSG_TYPE_S2C_SYNC_MODEL_TO_CLIENT,
        )
        message = Message(later if self._index else first, self.rank, rank)
        message.add_params(MyMessage.MSG_ARG_KEY_MODEL_PARAMS, download)
        message.add_params(MyMessage.MSG_ARG_KEY_CLIENT_INDEX, str(self._served[rank]))
        message.add_params(envelopes.KEY, (awaited.ticket, self._index, self.round_num))
        self.send_message(message)


def _hold_pruning_if_blind(server: ahp.Server) -> None:
    """To a model with untrained layers, any prune can look harmless."""
    if isinstance(server.model, nn.Module) and untrained_keys(server.model):
        server.run.progress.hold_pruning = "local layers"
        message = "the score prunes nothing, as the server lacks the clients' local layers"
        server.run.say("no-score", message, once=True)


class _Delivery:
    """FedML's clients end with the final model. Made in this hook, its bytes reach the run log."""

    name = "fedml-delivery"

    def __init__(self, manager: ServerManager) -> None:
        self._manager = manager

    @ahp.hookimpl
    def on_finish(self) -> None:
        self._manager.prepare_final_downloads()
