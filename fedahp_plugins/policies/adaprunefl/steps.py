"""Make up for the steps that clients leave out.

Each client scales its update to a share of the steps that is common to the cohort, as in FedNova
(Wang et al., 2020), so a rule sees updates of one scale with their usual weights. Scaling on to the
full steps would overshoot, so the server takes the rest of the way over the next rounds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fedahp_plugins import Aggregation, Run, Update
from fedahp_plugins.codec.arrays import is_positive
from fedahp_plugins.codec.layout import Tensors
from fedahp_plugins.codec.lazy import Lazy, peek

_MOMENTUM = "stragglers/momentum"


def common_share(shares: Sequence[float], weights: Sequence[float]) -> float:
    """The weighted harmonic mean. The factors then average one, so the mean never overshoots."""
    common = sum(weights) / sum(w / s for s, w in zip(shares, weights, strict=True))
    return float(f"{common:.3g}")


def plausible(taken: float, allowed: float) -> float:
    """Whole batches round a share, but never to less than half."""
    return min(max(taken, allowed / 2), 1.0)


def read_note(note: Any, allowed: float) -> tuple[float, float]:
    """A client's word on the share that it took, and on the least that it could take."""
    if type(note) is list and len(note) == 2 and all(type(x) is float and 0 < x <= 1 for x in note):
        return plausible(note[0], allowed), note[1]
    return 1.0, 1.0


def rescale(update: Update, received: Tensors, factor: float, unlabelled: bool) -> None:
    deltas = update.deltas

    def scaled(name: str) -> Tensor:
        delta = peek(deltas, name)
        # Among plain arrays, that may be a variance, which a longer step could take below zero.
        if unlabelled and is_positive(peek(received, name) + delta.cpu()):
            return delta
        return factor * delta

    update.deltas = Lazy(deltas, scaled)


def carry_on(run: Run, aggregation: Aggregation, common: float) -> None:
    """Momentum of 1 - `common`, under which each mean update moves the model by a full one's way.

    The step is halfway between heavy ball's, which rings with each cohort's noise, and Nesterov's.
    That is as far as it can look ahead and be stable at every curvature where FedAvg is.
    A rule of the user's own sets the step itself.
    """
    earlier = run.companions.pop(_MOMENTUM, {})
    rules = run.plugins_with("on_aggregate")
    if common == 1 or any(getattr(rule, "needs", None) != "nothing" for rule in rules):
        return
    velocities = run.companions[_MOMENTUM] = {}
    for slot in run.layout.with_role("trained"):
        old, mean = peek(aggregation.previous, slot.name), aggregation.weights[slot.name]
        if run.unlabelled and is_positive(mean):
            continue
        update, before = mean - old, earlier.pop(slot.name, None)
        velocity = update if before is None else update.add(before, alpha=1 - common)
        velocities[slot.name] = velocity
        aggregation.weights[slot.name] = old.add(update, alpha=0.5).add_(
            velocity, alpha=1 - common / 2
        )
