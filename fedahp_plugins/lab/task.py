"""An experiment made real for one seed. Every method and host that runs it sees the same."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fedahp_plugins import ConfigError
from fedahp_plugins.lab import data
from fedahp_plugins.lab.experiment import Experiment
from fedahp_plugins.lab.fleet import Fleet
from fedahp_plugins.lab.partition import Indices, partition, partition_by_speed
from fedahp_plugins.lab.trainer import Trainer


class Task:
    def __init__(self, experiment: Experiment, seed: int, device: str | None = None) -> None:
        self.experiment, self.seed = experiment, seed
        train, test = data.load(experiment.data, experiment.data_dir, experiment.image_size)
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(train))
        held_out = max(min(experiment.validation_size, len(train) // 5), 1)
        self.validation = train[order[:held_out]]
        self._train = train[order[held_out:][: experiment.train_size]]
        self.test = test[np.random.default_rng(0).permutation(len(test))[: experiment.test_size]]
        self.fleet = Fleet(experiment.fleet, experiment.clients, seed) if experiment.fleet else None
        self._shards = self._deal(rng)
        sample = self._train.pixels[:2000]
        self.trainer = Trainer(
            experiment,
            seed,
            num_classes=int(max(train.labels.max(), test.labels.max())) + 1,
            image_size=experiment.image_size or train.pixels.shape[-1],
            mean=tuple(sample.mean((0, 2, 3)).tolist()),
            std=tuple(np.maximum(sample.std((0, 2, 3)), 1).tolist()),
            device=device or ("cuda" if torch.cuda.is_available() else "cpu"),
        )

    def _deal(self, rng: np.random.Generator) -> list[Indices]:
        experiment, labels = self.experiment, self._train.labels
        kind, concentration = experiment.partition, experiment.concentration
        deal = partial(partition, kind=kind, concentration=concentration, rng=rng)
        if not (self.fleet and experiment.slow_classes):
            return deal(labels, experiment.clients)
        slowdowns = [self.fleet.slowdown(client) for client in range(experiment.clients)]
        return partition_by_speed(labels, slowdowns, experiment.slow_classes, deal)

    @property
    def example_inputs(self) -> tuple[Tensor]:
        return (self.trainer.inputs(self._train[:2]),)

    def make_model(self) -> nn.Module:
        """The initial model, once it is sure that it fits the data."""
        model, (images,) = self.trainer.make_model(), self.example_inputs
        wanted = f"images of shape {tuple(images.shape[1:])} to {self.trainer.num_classes} logits"
        try:
            with torch.no_grad():
                fits = model.eval()(images).shape[1] >= self.trainer.num_classes
        except Exception as error:  # the user's forward can raise anything
            raise ConfigError(f"The model must map {wanted}, but fails: {error}") from error
        if not fits:
            raise ConfigError(f"The model has too few outputs. It must map {wanted}.")
        return model.train()

    def shard(self, client: int) -> data.Images:
        return self._train[self._shards[client]]

    def cohort(self, round_number: int) -> list[int]:
        rng = np.random.default_rng([self.seed, round_number])
        return sorted(rng.permutation(self.experiment.clients)[: self.experiment.cohort].tolist())

    def evaluate(self, model: nn.Module, round_number: int, last: bool = False) -> dict[str, float]:
        """Validation metrics, which steer pruning; at times `test_accuracy`, which never does."""
        metrics = self.trainer.evaluate(model, self.validation)
        is_due = round_number % self.experiment.test_every == 0
        if is_due or last or round_number in last_tenth(self.experiment.rounds):
            metrics["test_accuracy"] = self.trainer.evaluate(model, self.test)["accuracy"]
        return metrics


def last_tenth(rounds: int) -> range:
    return range(rounds - math.ceil(rounds / 10) + 1, rounds + 1)
