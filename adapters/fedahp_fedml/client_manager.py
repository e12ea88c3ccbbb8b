"""A cross-silo client: FedML's manager, with our payloads in the place of the weights."""

from __future__ import annotations

import base64
import secrets
from contextlib import suppress
from typing import Any

from fedml.core.distributed.communication.message import Message
from fedml.cross_silo.client.fedml_client_master_manager import ClientMasterManager
from fedml.cross_silo.client.message_define import MyMessage

import fedahp_plugins as ahp
from fedahp_fedml import envelopes
from fedahp_fedml.job import Job
from fedahp_fedml.training import Training
from fedahp_fedml.transports import attach_inbox


class ClientManager(ClientMasterManager):  # type: ignore[misc]
    def __init__(self, job: Job, trainer: Any) -> None:
        args, self._training = job.args, Training(job, trainer)
        super().__init__(args, self._training, args.comm, args.rank, args.worker_num, args.backend)
        attach_inbox(self)
        self._greeting = base64.b64encode(self._training.client.greeting()).decode()
        self._token = self._ticket = ""
        self._server_stopped = False

    def run(self) -> None:
        try:
            super().run()
        except BaseException as error:
            if not self._server_stopped:
                with suppress(Exception):  # the server may be gone, and ours is the error to see
                    self._tell(envelopes.FAILED, envelopes.reason_for(error))
            self.finish()
            raise
        self._training.export()

    def handle_message_connection_ready(self, message: Message) -> None:
        """Also after a broken connection to the broker, which may have cost us a download."""
        self._token = secrets.token_hex(4)
        self.send_client_status(0)

    def send_message(self, message: Message) -> None:
        status = message.get(MyMessage.MSG_ARG_KEY_CLIENT_STATUS)
        is_online = status == self.ONLINE_STATUS_FLAG
        message.add_params(envelopes.KEY, self._token if is_online else self._ticket)
        if is_online:
            message.add_params(envelopes.GREETING, self._greeting)
        super().send_message(message)

    def handle_message_init(self, message: Message) -> None:
        if self._take(message):
            self.is_inited = False  # a server that restarts in round 1 sends it again
            super().handle_message_init(message)

    def handle_message_receive_model_from_server(self, message: Message) -> None:
        if self._take(message):
            super().handle_message_receive_model_from_server(message)

    def handle_message_finish(self, message: Message) -> None:
        self._server_stopped = True
        raise ahp.FedAHPError(f"The server stopped the job. {message.get(envelopes.REASON)}")

    def _take(self, message: Message) -> bool:
        """Decode the download, in place. If that fails, ask for one that builds on nothing."""
        if message.get(envelopes.KEY) is None:
            raise ahp.ConfigError(
                "The server runs without FedAHP, so nothing would be compressed. Start it with "
                "FedAHPRunner and the fedahp section in its YAML, or set method: off here too."
            )
        # FedML's clients count the rounds themselves, which fails when a job resumes.
        self._ticket, self.round_idx, self.num_rounds = message.get(envelopes.KEY)
        download = message.get(MyMessage.MSG_ARG_KEY_MODEL_PARAMS)
        try:
            state = self._training.receive(download, self.round_idx)
        except ahp.MessageError as error:
            self._tell(envelopes.UNREADABLE, str(error))
            return False
        message.add_params(MyMessage.MSG_ARG_KEY_MODEL_PARAMS, state)
        return True

    def _tell(self, status: str, reason: str) -> None:
        message = Message(MyMessage.MSG_TYPE_C2S_CLIENT_STATUS, self.client_real_id, 0)
        message.add_params(MyMessage.MSG_ARG_KEY_CLIENT_STATUS, status)
        message.add_params(envelopes.REASON, reason)
        self.send_message(message)
