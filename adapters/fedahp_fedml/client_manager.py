"""A cross-silo client: FedML's manager, with our payloads in the place of the weights."""

from __future__ import annotations

import secrets
from contextlib import suppress
from typing import Any

from fedml.core.distributed.communication.message import Message
from fedml.cross_silo.client.fedml_client_master_manager import ClientMasterManager
from fedml.cross_silo.client.fedml_trainer_dist_adapter import TrainerDistAdapter
from fedml.cross_silo.client.message_define import MyMessage

import fedahp_plugins as ahp
from fedahp_fedml import envelopes, silo
from fedahp_fedml.job import Job
from fedahp_fedml.transports import attach_inbox
from fedahp_fedml.weights import Weights


class ClientManager(ClientMasterManager):  # type: ignore[misc]
    def __init__(self, job: Job, trainer: Any) -> None:
        args = job.args
        super().__init__(
            args, _Training(job, trainer), args.comm, args.rank, args.worker_num, args.backend
        )
        attach_inbox(self)
        self._token = self._ticket = ""
        self._server_stopped = False

    def run(self) -> None:
        try:
            super().run()
        except BaseException as error:
            if not self._server_stopped:
                message = Message(MyMessage.MSG_TYPE_C2S_CLIENT_STATUS, self.client_real_id, 0)
                message.add_params(MyMessage.MSG_ARG_KEY_CLIENT_STATUS, envelopes.FAILED)
                # Only its kind: an exception's text can quote this client's data.
                message.add_params(envelopes.KEY, f"See the {type(error).__name__} in its log.")
                with suppress(Exception):  # the server may be gone, and ours is the error to see
                    super().send_message(message)
            self.finish()
            raise

    def handle_message_connection_ready(self, message: Message) -> None:
        """Also after a broken connection to the broker, which may have cost us a download."""
        self._token = secrets.token_hex(4)
        self.send_client_status(0)

    def send_message(self, message: Message) -> None:
        is_upload = message.get_type() == MyMessage.MSG_TYPE_C2S_SEND_MODEL_TO_SERVER
        message.add_params(envelopes.KEY, self._ticket if is_upload else self._token)
        super().send_message(message)

    def handle_message_init(self, message: Message) -> None:
        self._follow_server(message)
        self.is_inited = False  # a server that restarts in round 1 sends it again
        super().handle_message_init(message)

    def handle_message_receive_model_from_server(self, message: Message) -> None:
        self._follow_server(message)
        super().handle_message_receive_model_from_server(message)

    def handle_message_finish(self, message: Message) -> None:
        self._server_stopped = True
        raise ahp.FedAHPError(f"The server stopped the job. {message.get(envelopes.KEY)}")

    def _follow_server(self, message: Message) -> None:
        """FedML's clients count the rounds themselves, which fails when a job resumes."""
        if message.get(envelopes.KEY) is None:
            raise ahp.ConfigError(
                "The server runs without FedAHP, so nothing would be compressed. Start it with "
                "FedAHPRunner and the fedahp section in its YAML, or set method: off here too."
            )
        self._ticket, self.round_idx, self.num_rounds = message.get(envelopes.KEY)


class _Training(TrainerDistAdapter):  # type: ignore[misc]
    def __init__(self, job: Job, trainer: Any) -> None:
        args, data = job.args, job.data
        super().__init__(
            args,
            job.device,
            args.rank,
            job.model,
            data.train_size,
            data.sizes,
            data.local_train,
            data.local_test,
            trainer,
        )
        self._job, self._weights = job, Weights(self.trainer.trainer)
        # One for the process, whichever client it serves: it holds the last model. Each
        # download says under which id it answers.
        self._client = ahp.Client(None, job.client_plugins)
        self._problem: str | None = None

    def update_dataset(self, client_index: int) -> None:
        self.trainer.update_dataset(client_index)  # FedML's takes client 0 for "none given"

    def update_model(self, download: bytes) -> None:
        try:
            state, self._problem = self._client.receive(download), None
        except ahp.MessageError as error:
            self._problem = str(error)
        else:
            self._weights.load(state)

    def train(self, round_idx: int) -> tuple[bytes | str, int]:
        self.args.round_idx = round_idx
        data, size = self.trainer.train_local, self.trainer.local_sample_number
        reply = self._problem or silo.train(
            self._job, self._weights.owner, self._client, data, size
        )
        return reply, size
