"""The single-process simulator. Unlike FedML's, it uses the user's trainer and aggregator."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from typing import Any

import wandb
from fedml.core import ClientTrainer
from fedml.simulation.sp.fedavg import FedAvgAPI
from torch import Tensor, nn

import fedahp_plugins as ahp
from fedahp_fedml import scores, silo
from fedahp_fedml.coordinator import Coordinator
from fedahp_fedml.job import Job
from fedahp_fedml.weights import Weights

_WANDB_NAMES = {"accuracy": "Acc", "loss": "Loss", "precision": "Pre", "recall": "Rec"}
#: Clients stay in memory as they are while they hold no more weights than this between them.
_MAX_LIVE_WEIGHTS = 1 << 28


class Simulator(FedAvgAPI):  # type: ignore[misc]
    def __init__(self, job: Job, trainer: Any, aggregator: Any) -> None:
        super().__init__(job.args, job.device, job.data, job.model)
        self._job = job
        has_test = trainer is not None and type(trainer).test is not ClientTrainer.test
        #: What tests on each client's data: the user's trainer, or FedML's if nothing else would.
        self._tester: Any = trainer if has_test else None if aggregator else self.model_trainer
        self._trainer = trainer or self.model_trainer
        self._trainer.model = job.model
        self._weights = Weights(self._trainer)
        self._aggregator = scores.with_test_data(job, aggregator) if aggregator else None
        users = [Weights(aggregator), self._weights] if aggregator else [self._weights]
        self.coordinator = Coordinator(job, users, self._test)
        # The rest are compressed, which takes time, but a simulation can have thousands.
        weights = sum(tensor.numel() for tensor in job.model.state_dict().values())
        self._max_live = _MAX_LIVE_WEIGHTS // weights
        self._live: dict[int, ahp.Client] = {}
        self._stored: dict[int, bytes] = {}
        self._initial_local = self._local_tensors()
        self._local: dict[int, dict[str, Tensor]] = {}

    def run(self) -> None:
        coordinator, args = self.coordinator, self.args
        for index in range(coordinator.rounds_ended, args.comm_round):
            sampled = self._client_sampling(
                index, args.client_num_in_total, args.client_num_per_round
            )
            cohort = [int(client_id) for client_id in sampled]
            coordinator.begin_round(cohort)
            for client_id in cohort:
                self._exchange(client_id, coordinator.server.send(client_id))
            coordinator.end_round()
        coordinator.finish()

    def _exchange(self, client_id: int, download: bytes) -> None:
        job, data = self._job, self._job.data
        client, start = self._client(client_id), time.perf_counter()
        self._become(client_id)
        self._weights.load(client.receive(download))
        size = data.sizes[client_id]
        reply = silo.train(job, self._trainer, client, data.local_train[client_id], size)
        self.coordinator.receive(client_id, reply, time.perf_counter() - start)
        self._local[client_id] = self._local_tensors()
        if client_id not in self._live:
            self._stored[client_id] = client.to_bytes()

    def _client(self, client_id: int) -> ahp.Client:
        plugins = self._job.client_plugins
        if client_id in self._stored:
            return ahp.Client.from_bytes(self._stored[client_id], plugins)
        client = self._live.get(client_id) or ahp.Client(client_id, plugins)
        if len(self._live) < self._max_live:
            self._live[client_id] = client
        return client

    def _become(self, client_id: int) -> None:
        """One trainer and one model stand for every client in turn."""
        data = self._job.data
        self._trainer.set_id(client_id)
        self._trainer.update_dataset(
            data.local_train[client_id], data.local_test[client_id], data.sizes[client_id]
        )
        self._load_local(self._local.get(client_id, self._initial_local))

    def _load_local(self, tensors: Mapping[str, Tensor]) -> None:
        self._job.model.load_state_dict(tensors, strict=False)

    def _local_tensors(self) -> dict[str, Tensor]:
        """What a client keeps to itself, and can change."""
        layout = self.coordinator.server.run.layout
        shared = {name for slot in layout.values() for name in (slot.name, *slot.aliases)}
        return {
            name: tensor.detach().to("cpu", copy=True)
            for name, tensor in self._job.model.state_dict(keep_vars=True).items()
            if name not in shared and (tensor.requires_grad or not isinstance(tensor, nn.Parameter))
        }

    def _test(self) -> Any:
        on_clients = self._test_on_clients() if self._tester else None
        self._load_local(self._initial_local)
        on_server = scores.aggregator_score(self._aggregator) if self._aggregator else None
        return on_clients if on_server is None else on_server

    def _test_on_clients(self) -> dict[str, float]:
        """FedML's own version of this gives no result, and tests every client as client 0."""
        args, data, trainer = self.args, self._job.data, self._tester
        if args.dataset.startswith("stackoverflow") and args.round_idx < args.comm_round - 1:
            if self.val_global is None:
                self._generate_validation_set()  # it has too many clients to test each round
            return self._logged("Test", [trainer.test(self.val_global, self.device, args)])
        on_train, on_test = [], []
        for client_id in range(args.client_num_in_total):
            if data.local_test[client_id] is not None:
                self._become(client_id)
                on_train.append(trainer.test(data.local_train[client_id], self.device, args))
                on_test.append(trainer.test(data.local_test[client_id], self.device, args))
        self._logged("Train", on_train)
        return self._logged("Test", on_test)

    def _logged(self, split: str, results: list[Any]) -> dict[str, float]:
        metrics = scores.from_counts(results)
        if named := {f"{split}/{_WANDB_NAMES[name]}": value for name, value in metrics.items()}:
            logging.info(named)
            if getattr(self.args, "enable_wandb", False):
                wandb.log({**named, "round": self.args.round_idx})
        return metrics
