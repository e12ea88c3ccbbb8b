"""Choose a tensor's step on the grid, by how much of each update asks for what it holds back."""

from __future__ import annotations

import math

from torch import Tensor

from fedahp_plugins import Aggregation, Run
from fedahp_plugins.codec.grid import round_to_grid
from fedahp_plugins.codec.layout import real
from fedahp_plugins.codec.lazy import peek
from fedahp_plugins.codec.tensors import Quantised, sample, typical_size
from fedahp_plugins.policies.precision.measure import Change
from fedahp_plugins.policies.precision.sparse import faint_size
from fedahp_plugins.values import State

#: The coarsest step, as a multiple of the RMS of all that the tensor has learned so far.
_COARSEST = 2.6
#: Below this size a tensor costs little and each entry counts, so it is finer.
_LARGE_TENSOR = 16_000
_SIZE_POWER = 0.3
#: The share of an update that may ask for what the grid holds back, and how hard the step reacts.
_BUDGET, _GAIN = 1.0, 0.25
#: A sparse tensor's step, as a multiple of the RMS of its faint lines.
_SPARSE = 2.0
#: The noise in the mean update, for each step that the grid is wider than that update.
_UPLOAD_NOISE, _MAX_UPLOAD_NOISE = 0.3, 8
_MEMORY = 0.6


def on_grid(
    run: Run, aggregation: Aggregation, change: Change, state: State, coarseness: float
) -> Quantised:
    name, model = change.slot.name, run.quantised
    old, new = peek(aggregation.previous, name), aggregation.weights[name]
    update = real(new - old).flatten()
    asked = float(update @ real(old - peek(model.weights, name)).flatten().to(update))
    state["repair"] = _MEMORY * state.get("repair", 0.0) + (1 - _MEMORY) * asked / change.energy
    update_size = _rms_where_moved(update, change.energy)
    del update
    factor: float = state.get("factor", 1.0)
    # A tensor that has needed a finer grid is a sensitive one, and is allowed less still.
    excess = min(max(state["repair"] / (_BUDGET * coarseness * math.sqrt(factor)), 0.5), 16)
    # Rounded, so that the last bits of a sum cannot set two hosts on different paths.
    factor = state["factor"] = float(f"{min(factor * excess**-_GAIN, 1):.2g}")
    learned = real(new - model.under_grid(name))
    if "sparse" in state:
        coarsest = _SPARSE * faint_size(learned, state["sparse"])
    else:
        small = min(learned.numel() / _LARGE_TENSOR, 1) ** _SIZE_POWER
        coarsest = _COARSEST * small * typical_size(learned)
    offset = round_to_grid(learned, model.grid.get(name), factor * coarseness * coarsest)
    # A grid adds error in proportion to its step over the update's size, and uploads add a part.
    state["noise"] = min(_UPLOAD_NOISE * offset.step / update_size, _MAX_UPLOAD_NOISE)
    return offset


def bits(coarseness: float) -> float:
    """About what an entry costs in an exchange."""
    return 0.25 / min(coarseness, 1) ** 1.25


def _rms_where_moved(update: Tensor, energy: float) -> float:
    some = sample(update)
    return math.sqrt(energy * len(some) / max(int(some.count_nonzero()), 1) / len(update))
