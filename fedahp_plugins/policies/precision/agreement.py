"""How far clients differ, when no one update can be seen.

What they agree on shows again in the next round's mean, and the rest does not. Small tensors tell
which is which, since their updates come with little coding noise.
"""

from __future__ import annotations

import math
from statistics import fmean

from torch import Tensor

from fedahp_plugins.values import State

SMALL_TENSOR = 4096
#: Beyond this size, coding noise takes what more entries would tell.
_TELLING_SIZE = 256
_MEMORY = 0.8


def note(state: State, updates: dict[str, tuple[Tensor, float]]) -> None:
    """Take the small tensors' mean updates, each with its energy apart from any noise."""
    last = state.get("updates", {})
    cosines, weights = [], []
    for name, (update, energy) in updates.items():
        if name in last and last[name][0].shape == update.shape and update.any():
            product = float(update.flatten() @ last[name][0].flatten())
            cosines.append(min(max(product / math.sqrt(energy * last[name][1]), -2), 2))
            weights.append(min(update.numel(), _TELLING_SIZE))
    if cosines:
        now = fmean(cosines, weights)
        state["agreement"] = _MEMORY * state.get("agreement", now) + (1 - _MEMORY) * now
    state["updates"] = updates


def spread(state: State, cohort: int) -> float:
    """A client's energy as a multiple of the mean's. Until it is measured, half is agreed on."""
    agreed = min(abs(float(state.get("agreement", 0.5))), 1)
    return agreed + cohort * (1 - agreed)
