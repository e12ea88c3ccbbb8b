"""Local training and evaluation. A trainer holds no data, so it is cheap to send to a worker."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate

from fedahp_plugins import ConfigError, budgeted
from fedahp_plugins.lab import models
from fedahp_plugins.lab.data import Images
from fedahp_plugins.lab.experiment import Experiment

_EVALUATION_BATCH = 250
_MIN_NORMED_BATCH = 16


@dataclass(frozen=True)
class Trainer:
    experiment: Experiment
    seed: int
    num_classes: int
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    device: str

    def make_model(self) -> nn.Module:
        """The same initial weights every time."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            model = models.build(
                self.experiment.model,
                num_classes=self.num_classes,
                in_channels=len(self.mean),
                image_size=self.image_size,
            )
        if not isinstance(model, nn.Module):
            raise ConfigError(
                f"{self.experiment.model} gave a {type(model).__name__}. Return a torch.nn.Module."
            )
        return model.to(self.device)

    def inputs(self, images: Images) -> Tensor:
        batch = torch.from_numpy(images.pixels).to(self.device).float()
        mean, std = (batch.new_tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        batch = batch.sub_(mean).div_(std)
        if batch.shape[-1] == self.image_size:
            return batch
        resized: Tensor = interpolate(batch, self.image_size, mode="bilinear", antialias=True)
        return resized

    def train(
        self, model: nn.Module, shard: Images, client: int, round_number: int
    ) -> dict[str, float]:
        """Train in place, and give the mean loss and accuracy over the batches."""
        experiment, rng = self.experiment, np.random.default_rng([self.seed, round_number, client])
        inputs, labels = self.inputs(shard), torch.from_numpy(shard.labels).to(self.device)
        optimizer = self._optimizer(model.train())
        torch.manual_seed(int(rng.integers(2**63)))
        losses, hits = [], []
        for _ in range(experiment.epochs):
            order = torch.from_numpy(rng.permutation(len(shard))).to(self.device)
            for batch in budgeted(order.split(self.batch_sizes(model, len(shard)))):
                optimizer.zero_grad()
                logits, targets = model(inputs[batch]), labels[batch]
                loss = cross_entropy(logits, targets)
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
                hits.append(logits.argmax(1) == targets)
        return {
            "loss": float(torch.stack(losses).mean()),
            "accuracy": float(torch.cat(hits).float().mean()),
        }

    def batch_sizes(self, model: nn.Module, count: int) -> list[int]:
        """A very short last batch joins the one before: under BatchNorm it can wreck a round."""
        size = self.experiment.batch_size
        normed = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in model.modules())
        whole, rest = divmod(count, size)
        if whole and rest < (_MIN_NORMED_BATCH if normed else 2):
            return [size] * (whole - 1) + [size + rest]
        return [size] * whole + [rest]

    @torch.no_grad()
    def evaluate(self, model: nn.Module, images: Images) -> dict[str, float]:
        model.eval()
        starts = range(0, len(images), _EVALUATION_BATCH)
        logits = torch.cat([model(self.inputs(images[i : i + _EVALUATION_BATCH])) for i in starts])
        labels = torch.from_numpy(images.labels).to(self.device)
        return {
            "accuracy": int((logits.argmax(1) == labels).sum()) / len(images),
            "loss": float(cross_entropy(logits, labels)),
        }

    def _optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        weights: Any = [p for p in model.parameters() if p.requires_grad]
        kind, lr = self.experiment.optimizer, self.experiment.lr
        if kind == "sgd":
            return torch.optim.SGD(weights, lr, self.experiment.momentum, fused=True)
        return (torch.optim.Adam if kind == "adam" else torch.optim.AdamW)(weights, lr, fused=True)
