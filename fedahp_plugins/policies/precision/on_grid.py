"""Choose a tensor's step on the grid, by how much of each update asks for what it holds back."""

from __future__ import annotations

import math

from torch import Tensor

from fedahp_plugins.codec.grid import round_to_grid
from fedahp_plugins.codec.tensors import Quantised, sample, typical_size
from fedahp_plugins.policies.precision.sparse import faint_size
from fedahp_plugins.values import State

#: The coarsest step, as a multiple of the RMS of all that the tensor has learned so far.
_COARSEST = 1.8
#: Below this size a tensor costs little and each entry counts, so it starts finer.
_LARGE_TENSOR = 16_000
_SIZE_POWER = 0.5
#: The share of an update that may ask for what the grid holds back, and how hard the step reacts.
_BUDGET, _GAIN = 1.0, 0.25
_FACTOR_POWER = 0.5
#: A sparse tensor's step, as a multiple of the RMS of its faint lines.
_SPARSE = 0.5
#: The noise in the mean update, for each step that the grid is wider than that update.
_UPLOAD_NOISE, _MAX_UPLOAD_NOISE = 0.25, 8
_MEMORY = 0.6


def on_grid(
    state: State, change: Tensor, old: Quantised | None, repair: float, coarseness: float
) -> Quantised:
    """`repair` is the update's component along what was held back, as a share of the update."""
    factor: float = state.get("factor", 1.0)
    state["repair"] = _MEMORY * state.get("repair", 0.0) + (1 - _MEMORY) * repair
    # A tensor that has needed a finer grid is a sensitive one, and is allowed less still.
    excess = state["repair"] / (_BUDGET * coarseness * factor**_FACTOR_POWER)
    # Rounded, so that the last bits of a sum cannot set two hosts on different paths.
    factor = state["factor"] = float(f"{min(factor * min(max(excess, 0.5), 16) ** -_GAIN, 1):.2g}")
    if "sparse" in state:
        coarsest = _SPARSE * faint_size(change, state["sparse"])
    else:
        small = min(change.numel() / _LARGE_TENSOR, 1) ** _SIZE_POWER
        coarsest = _COARSEST * small * typical_size(change)
    return round_to_grid(change, old, factor * coarseness * coarsest)


def upload_noise(step: float, update: Tensor, energy: float) -> float:
    """A grid adds error in proportion to its step over the update's RMS. Uploads add some too."""
    some = sample(update)
    moved = update.numel() * max(int(some.count_nonzero()), 1) / len(some)
    return min(_UPLOAD_NOISE * step / math.sqrt(energy / moved), _MAX_UPLOAD_NOISE)
