"""Choose a tensor's step on the grid, by how much of each update asks for what it holds back."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedahp_plugins import Aggregation, Run
from fedahp_plugins.codec.factoring import can_factor, refit
from fedahp_plugins.codec.factors import Factors
from fedahp_plugins.codec.grid import round_to_grid
from fedahp_plugins.codec.layout import as_type, real
from fedahp_plugins.codec.lazy import peek
from fedahp_plugins.codec.tensors import Quantised, sample_stride, typical_size
from fedahp_plugins.policies.precision import pile
from fedahp_plugins.policies.precision.measure import Change, energy
from fedahp_plugins.policies.precision.sparse import faint_size
from fedahp_plugins.policies.precision.tolerance import compression
from fedahp_plugins.values import State

#: The coarsest step, as a multiple of the RMS of all that the tensor has learned so far.
_COARSEST = 2.2
#: Factors take what matters most, and at little cost. So they are finer, and the rest coarser.
_OF_FACTORS, _BESIDE_FACTORS = 0.5, 4
#: Below this coarseness, or up to this round, a grid holds back little.
_FINE, _EARLY = 0.4, 5
#: Below this size a tensor costs little and each entry counts, so it is finer.
_LARGE_TENSOR = 16_000
_SIZE_POWER = 0.3
#: The share of an update that may ask for what the grid holds back, and how hard the step reacts.
_BUDGET, _GAIN = 0.4, 0.25
#: A sparse tensor's step, as a multiple of the RMS of its faint lines.
_SPARSE = 2.5
#: The noise in the mean update, for each step that the grid is wider than that update, and at most.
#: It hides the weaker directions from the factors.
_UPLOADS, _UPLOADS_WITH_FACTORS = (0.3, 8), (0.15, 2.5)
#: So much is harmless even in a tensor that starts at zero.
_ALWAYS_ROOM = 0.1
#: Measurements are averaged over so many rounds, or this part of the run so far.
_SPAN, _SPANS_IN_A_RUN = 3, 5
#: How many standard errors make sure of a measurement.
_SURE = 3.5


def on_grid(
    run: Run, aggregation: Aggregation, change: Change, state: State, coarseness: float
) -> tuple[Quantised, Factors | None]:
    name, model = change.slot.name, run.quantised
    old = as_type(peek(aggregation.previous, name), change.slot.sum_dtype)
    new = as_type(aggregation.weights[name], change.slot.sum_dtype)
    update = real(new - old).numpy().ravel()
    held_back = real(old - model.weight(name)).numpy().ravel()
    # Over a long run, lag comes and goes in long waves.
    span = max(_SPAN, run.round / _SPANS_IN_A_RUN)
    lag = _smoothed(state, "lag", _dot(update, held_back) / change.energy, span)
    undone = max(_undone(state, update, held_back), 0) * _dot(held_back, held_back) / change.energy
    repair = max(lag, _smoothed(state, "swing", undone, _SPAN))
    update_size = math.sqrt(change.energy / (change.moved or 1) / len(update))
    del update, held_back
    before: float = state.get("factor", 1.0)
    excess = min(max(repair / (_BUDGET * coarseness), 0.5), 16)
    # Rounded, so that the last bits of a sum cannot set two hosts on different paths.
    factor = float(f"{min(before * excess**-_GAIN, 1):.2g}")
    state.update(factor=factor, repair=repair)
    for key in "lag", "swing":  # as they would have been on the new step
        state[key] *= factor / before
    learned = real(new - model.under_grid(name)).contiguous()
    if "sparse" in state:
        coarsest = _SPARSE * faint_size(learned, state["sparse"])
    else:
        coarsest = _COARSEST * smallness(learned.numel()) * typical_size(learned)
    step = factor * coarseness * coarsest
    if step and "sparse" not in state and can_factor(change.slot):
        offset, factors = _with_factors(run, name, learned, step, factor * coarsest)
    else:
        offset, factors = round_to_grid(learned, model.grid.get(name), step), None
    # A grid adds error in proportion to its step over the update's size, and uploads add a part.
    room = max(pile.room(run, change, state), _ALWAYS_ROOM)
    share, most = _UPLOADS_WITH_FACTORS if factors else _UPLOADS
    state["noise"] = min(share * offset.step / update_size, most * compression(run), room)
    return offset, factors


def _with_factors(
    run: Run, name: str, learned: Tensor, step: float, coarsest: float
) -> tuple[Quantised, Factors | None]:
    """The grid passes its `coarsest` step only as far as the factors leave it less to hold."""
    held, old = run.quantised.grid.get(name), run.quantised.factors.get(name)
    rest = held.values(learned.dtype).neg_().add_(learned) if held else learned.clone()
    factors = refit(rest, old, _OF_FACTORS * step, run.round)
    del rest
    if factors:
        whole = energy(learned)
        left = energy(factors.add_to(learned, -1)) or whole
        step = min(_BESIDE_FACTORS * step, max(coarsest * whole / left, step))
    return round_to_grid(learned, held, step), factors


def may_leave(run: Run, name: str, coarseness: float) -> bool:
    """A tensor that leaves the grid loses what that holds back, so it must be next to nothing."""
    if name in run.quantised.factors:
        return coarseness * _BESIDE_FACTORS < _FINE
    return coarseness < _FINE or run.round <= _EARLY


def smallness(size: int) -> float:
    factor: float = min(size / _LARGE_TENSOR, 1) ** _SIZE_POWER
    return factor


def bits(coarseness: float, missed: float) -> float:
    """About what an entry costs in an exchange, for a client that `missed` so many rounds."""
    return 0.2 * min(missed, 2) / coarseness


def _smoothed(state: State, key: str, value: float, span: float) -> float:
    mean: float = state.get(key, 0.0)
    state[key] = mean = mean + (value - mean) / span
    return mean


def _undone(state: State, update: NDArray[Any], held_back: NDArray[Any]) -> float:
    """The share of the last round's fresh error that this update undoes, beyond all chance.

    Near an optimum, weights swing between two steps, and ask for nothing on balance.
    """
    stride = sample_stride(len(update))
    now, before = held_back[::stride].copy(), state.get("held_back")
    state["held_back"] = torch.from_numpy(now)
    if before is None or before.shape != now.shape or not (fresh := now - before.numpy()).any():
        return 0.0
    terms = update[::stride] * fresh.astype(np.float64)
    return (float(terms.sum()) - _SURE * math.sqrt(_dot(terms, terms))) / (_dot(fresh, fresh) or 1)


def _dot(first: NDArray[Any], second: NDArray[Any]) -> float:
    return float(first.dot(second))
