"""The single-process simulator. Unlike FedML's, it uses the user's trainer and aggregator."""

from __future__ import annotations

import logging
from typing import Any

import wandb
from fedml.core import ClientTrainer
from fedml.ml.aggregator.aggregator_creator import create_server_aggregator
from fedml.simulation.sp.fedavg import FedAvgAPI
from torch import nn

import fedahp_plugins as ahp
from fedahp_fedml import scores, silo
from fedahp_fedml.coordinator import Coordinator
from fedahp_fedml.job import Job
from fedahp_fedml.rule import rules_of, switches_on_a_rule
from fedahp_fedml.weights import Weights
from fedahp_plugins.hosting.clients import Clients

_WANDB_NAMES = {"accuracy": "Acc", "loss": "Loss", "precision": "Pre", "recall": "Rec"}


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
        if aggregator is None and switches_on_a_rule(job.args):
            aggregator = create_server_aggregator(job.model, job.args)
        rules = rules_of(job, aggregator) if aggregator else []
        self._clients = Clients(self._weights.snapshot(), job.client_plugins, job.max_parameters)
        self.coordinator = Coordinator(job, users, self._test, rules, self._clients)
        self._server = self.coordinator.server

    def run(self) -> None:
        coordinator, args = self.coordinator, self.args
        for index in range(coordinator.rounds_ended, args.comm_round):
            sampled = self._client_sampling(
                index, args.client_num_in_total, args.client_num_per_round
            )
            cohort = [int(client_id) for client_id in sampled]
            coordinator.begin_round(cohort)
            for client_id in cohort:
                self._exchange(client_id)
            coordinator.end_round()
        coordinator.finish()
        if self._job.export and self._clients.local.any_trained:
            for key in self._clients.local.changed:
                silo.export(self._job.export, self.site_model(key), coordinator.inputs, key)
        else:
            coordinator.export()

    def site_model(self, client_id: ahp.ClientId) -> nn.Module:
        self._clients.local.require_known(client_id)
        self._load_local(client_id)
        model = ahp.copy_model(self._weights.model)
        self._load_local(None)
        return model

    def _exchange(self, client_id: int) -> None:
        job, data = self._job, self._job.data
        turn, shared = self._clients.begin_turn(self._server, client_id)
        self._become(client_id)
        self._weights.load_shared(shared, turn.client.layout)
        batches, size = data.local_train[client_id], data.sizes[client_id]
        reply = silo.train(job, self._weights, turn, batches, size, tell_loss=True)
        seconds, local = turn.elapsed, self._weights.read_local(turn.client.layout)
        self._clients.end_turn(self._server, client_id, reply, local, seconds)

    def _become(self, client_id: int) -> None:
        """One trainer and one model stand for every client in turn."""
        data = self._job.data
        self._trainer.set_id(client_id)
        self._trainer.update_dataset(
            data.local_train[client_id], data.local_test[client_id], data.sizes[client_id]
        )
        self._load_local(client_id)

    def _load_local(self, client_id: ahp.ClientId | None) -> None:
        self._weights.write_local(self._clients.local.of(client_id, self._server.run.layout))

    def _test(self, is_result: bool) -> Any:
        data, on_clients, on_server = self._job.data, {}, None
        if self._tester:
            if is_result and not self._has_too_many_clients:
                self._log("Train", self._test_on_clients(data.local_train))
            on_clients = self._test_on_clients(data.local_test)
            if is_result:
                self._log("Test", on_clients)
        if self._aggregator:
            run = self._server.run
            self._weights.write_local(self._clients.local.mean(run.cohort, run.layout))
            on_server = scores.aggregator_score(self._aggregator, is_result)
        self._load_local(None)
        # With local layers, only the clients' scores are of models that somebody uses.
        prefer_clients = on_server is None or (on_clients and self._clients.local.any_trained)
        return on_clients if prefer_clients else on_server

    @property
    def _has_too_many_clients(self) -> bool:
        """FedML then tests on a sample, until the last round."""
        args = self.args
        return bool(
            args.dataset.startswith("stackoverflow") and args.round_idx < args.comm_round - 1
        )

    def _test_on_clients(self, batches: Any) -> dict[str, float]:
        """FedML's own version of this gives no result, and tests every client as client 0."""
        if self._has_too_many_clients:
            if self.val_global is None:
                self._generate_validation_set()
            return scores.from_counts([self._tester.test(self.val_global, self.device, self.args)])
        results = []
        for client_id in range(self.args.client_num_in_total):
            if self._job.data.local_test[client_id] is not None:
                self._become(client_id)
                results.append(self._tester.test(batches[client_id], self.device, self.args))
        return scores.from_counts(results)

    def _log(self, split: str, metrics: dict[str, float]) -> None:
        if named := {f"{split}/{_WANDB_NAMES[name]}": value for name, value in metrics.items()}:
            logging.info(named)
            if getattr(self.args, "enable_wandb", False):
                wandb.log({**named, "round": self.args.round_idx})
