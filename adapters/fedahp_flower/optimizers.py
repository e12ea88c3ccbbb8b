"""Flower's server optimizers as a plugin, so that their moments follow prunes and checkpoints.

FedAvgM is from Hsu et al. (arXiv:1909.06335), and the others from Reddi et al. (arXiv:2003.00295).
The details, such as FedAdam's bias correction, are Flower's. They act on trained weights only: an
optimizer's step could make a BatchNorm variance negative.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fedahp_plugins as ahp

#: From the strategy, the round, the clients' mean update and the moments, which it replaces.
Rule = Callable[[Any, int, Tensor, dict[str, Tensor]], Tensor]
#: The default `compression` under an optimizer. Upload noise swells its second moment, and on a
#: coarse grid clients see a step late and ask for it again, which momentum amplifies.
COMPRESSION = 0.1


def momentum(strategy: Any, _: int, update: Tensor, moments: dict[str, Tensor]) -> Tensor:
    if strategy.server_momentum > 0:
        update = moments["momentum"] = (
            strategy.server_momentum * moments.get("momentum", 0) + update
        )
    step: Tensor = strategy.server_learning_rate * update
    return step


def adagrad(strategy: Any, _: int, update: Tensor, moments: dict[str, Tensor]) -> Tensor:
    moments["second"] = moments.get("second", 0) + update**2
    return _adaptive_step(strategy, update, moments)


def adam(strategy: Any, number: int, update: Tensor, moments: dict[str, Tensor]) -> Tensor:
    beta_1, beta_2 = strategy.beta_1, strategy.beta_2
    moments["second"] = beta_2 * moments.get("second", 0) + (1 - beta_2) * update**2
    correction: float = (1 - beta_2 ** (number + 1)) ** 0.5 / (1 - beta_1 ** (number + 1))
    return correction * _adaptive_step(strategy, update, moments)


def yogi(strategy: Any, _: int, update: Tensor, moments: dict[str, Tensor]) -> Tensor:
    old, square = moments.get("second", 0), update**2
    moments["second"] = old + (1 - strategy.beta_2) * square * torch.sign(square - old)
    return _adaptive_step(strategy, update, moments)


def _adaptive_step(strategy: Any, update: Tensor, moments: dict[str, Tensor]) -> Tensor:
    moments["first"] = strategy.beta_1 * moments.get("first", 0) + (1 - strategy.beta_1) * update
    step: Tensor = strategy.eta * moments["first"] / (moments["second"].sqrt() + strategy.tau)
    return step


class ServerOptimizer:
    """It reads the strategy's settings each round, so a schedule that changes them holds."""

    name = "flower-optimizer"

    def __init__(self, strategy: object, rule: Rule) -> None:
        self._strategy, self._rule = strategy, rule

    @ahp.hookimpl(trylast=True)
    def on_aggregate(self, run: ahp.Run, aggregation: ahp.Aggregation) -> None:
        prefix = f"{self.name}/"
        kinds = [key.removeprefix(prefix) for key in run.companions if key.startswith(prefix)]
        for slot in run.layout.with_role("trained"):
            previous = aggregation.previous[slot.name]
            moments = {kind: run.companions[prefix + kind][slot.name] for kind in kinds}
            update = aggregation.weights[slot.name] - previous
            step = self._rule(self._strategy, run.round, update, moments)
            aggregation.weights[slot.name] = previous + step
            for kind, moment in moments.items():
                run.companions.setdefault(prefix + kind, {})[slot.name] = moment
