"""What a cross-silo client's process trains with, and what it keeps between rounds."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedml.cross_silo.client.fedml_trainer_dist_adapter import TrainerDistAdapter

import fedahp_plugins as ahp
from fedahp_fedml import silo
from fedahp_fedml.inputs import example_inputs
from fedahp_fedml.job import Job
from fedahp_fedml.weights import Weights
from fedahp_plugins.files import replacing
from fedahp_plugins.hosting.local import LocalEntries
from fedahp_plugins.hosting.turn import Reply, Turn, revive
from fedahp_plugins.protocol.frame import Kind, seal, unseal

logger = logging.getLogger("fedahp")
_SELF = "self"


class Training(TrainerDistAdapter):  # type: ignore[misc]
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
        start = self._weights.snapshot()
        self._local = LocalEntries(start)
        self._start = {name: start[name] for name in self._weights.names}
        limit = job.max_parameters
        if isinstance(limit, Mapping):
            limit = {str(rank): own for rank, own in limit.items()}.get(str(args.rank))
        #: One for the process, whichever client it serves: it holds the last model. Each
        #: download says under which id it answers.
        self.client = ahp.Client(None, job.client_plugins, self._start, limit)
        self._turn: Turn | None = None
        checkpoint = job.config.checkpoint
        self._checkpoint = Path(f"{checkpoint}.rank-{args.rank}") if checkpoint else None

    def receive(self, download: bytes, round_index: int) -> Any:
        if self._turn is None and self._checkpoint:
            if round_index == 0:
                self._checkpoint.unlink(missing_ok=True)  # it is an earlier job's
            elif self._checkpoint.exists():
                self._restore(self._checkpoint)
        self._turn = Turn(self.client)
        return self.client.receive(download)

    def update_dataset(self, client_index: int) -> None:
        self.trainer.update_dataset(client_index)  # FedML's takes client 0 for "none given"

    def update_model(self, state: Any) -> None:
        self._weights.load_shared(state, self.client.layout)

    def train(self, round_idx: int) -> tuple[Reply, int]:
        assert self._turn
        self.args.round_idx = round_idx
        data, size = self.trainer.train_local, self.trainer.local_sample_number
        # FedML would send no loss, so it leaves the silo only for a method that steers by it.
        steers = self.client.wants_grad_norm or self.client.has_state
        reply = silo.train(self._job, self._weights, self._turn, data, size, tell_loss=steers)
        if isinstance(reply, bytes):
            self._local.keep(_SELF, self._weights.read_local(self.client.layout))
            self._save()
        else:  # local layers that diverged would spoil every later round
            self._weights.write_local(self._local.of(_SELF, self.client.layout))
        return reply, size

    def export(self) -> None:
        """With local layers, only a site has a model worth saving."""
        if self._job.export and self._local.any_trained:
            inputs = example_inputs(self._job, self._weights.model)
            silo.export(self._job.export, self._weights.model, inputs, self.trainer.client_index)

    def _save(self) -> None:
        """What no download could bring back."""
        client = self.client.to_bytes() if self._checkpoint and self.client.has_state else None
        if self._checkpoint and (client or self._local.changed[_SELF]):
            contents = {"client": client, "local": self._local.dump(_SELF)}
            try:
                with replacing(self._checkpoint) as partial:
                    partial.write_bytes(seal(Kind.CHECKPOINT, contents))
            except (OSError, ahp.FedAHPError) as error:
                logger.warning("this client's checkpoint is out of date: %s", error)

    def _restore(self, path: Path) -> None:
        try:
            contents = unseal(path.read_bytes(), Kind.CHECKPOINT, stored=True)[1]
        except ahp.MessageError as error:
            raise ahp.UsageError(
                f"{path} cannot be restored. Delete it to go on without what this client had "
                f"learned for itself. {error}"
            ) from error
        limit = self.client.max_parameters  # today's setting, and not the checkpoint's
        self.client = revive(contents["client"], None, self._job.client_plugins, start=self._start)
        self.client.max_parameters = limit
        self._local.changed[_SELF] = self._local.parse(contents["local"])
        self._weights.write_local(self._local.changed[_SELF])
