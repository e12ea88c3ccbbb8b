"""Choose a tensor's step on the grid, by how much of each update asks for what it holds back."""

from __future__ import annotations

import math

from torch import Tensor

from fedahp_plugins import Aggregation, Run
from fedahp_plugins.codec.factoring import can_factor, refit
from fedahp_plugins.codec.factors import Factors
from fedahp_plugins.codec.grid import round_to_grid
from fedahp_plugins.codec.layout import as_type, real
from fedahp_plugins.codec.lazy import peek
from fedahp_plugins.codec.tensors import Quantised, typical_size
from fedahp_plugins.policies.precision import pile
from fedahp_plugins.policies.precision.measure import Change, energy
from fedahp_plugins.policies.precision.sparse import faint_size
from fedahp_plugins.values import State

#: The coarsest step, as a multiple of the RMS of all that the tensor has learned so far.
_COARSEST = 2.2
#: Factors take what matters most, and at little cost. So they are finer, and the rest coarser.
_OF_FACTORS, _BESIDE_FACTORS = 0.5, 4
#: A newcomer pays for the factors whole, where others pay for their change.
_OF_FACTORS_FOR_NEWCOMERS = 1.5
#: Below this coarseness, or up to this round, a grid holds back little.
_FINE, _EARLY = 0.4, 5
#: Below this size a tensor costs little and each entry counts, so it is finer.
_LARGE_TENSOR = 16_000
_SIZE_POWER = 0.3
#: The share of an update that may ask for what the grid holds back, and how hard the step reacts.
_BUDGET, _GAIN = 0.4, 0.25
#: A long, steady descent may lag by up to this share of the way that it has come.
_OF_THE_WAY = 0.02
#: The noise in the mean update, for each step that the grid is wider than that update, and at most,
#: as a multiple of the budget. It hides the weaker directions from the factors.
_UPLOADS, _MOST_IN_UPLOADS = 0.15, 3
#: So much is harmless even in a tensor that starts at zero.
_ALWAYS_ROOM = 0.1
#: Measurements are averaged over so many rounds, or this part of the run so far.
_SPAN, _SPANS_IN_A_RUN = 3, 5


def on_grid(
    run: Run,
    aggregation: Aggregation,
    change: Change,
    state: State,
    coarseness: float,
    for_newcomers: bool,
) -> tuple[Quantised, Factors | None]:
    name, model = change.slot.name, run.quantised
    old = as_type(peek(aggregation.previous, name), change.slot.sum_dtype)
    new = as_type(aggregation.weights[name], change.slot.sum_dtype)
    update = real(new - old).numpy().ravel()
    asked = float(update.dot(real(old - model.weight(name)).numpy().ravel()))
    learned = real(new - model.under_grid(name)).contiguous()
    onward = float(update.dot(learned.numpy().ravel())) - float(update.dot(update))
    update_size = math.sqrt(change.energy / (change.moved or 1) / len(update))
    del update
    factor = _steer(state, run.round, asked / change.energy, onward / change.energy, coarseness)
    if "sparse" in state:
        coarsest = _COARSEST * faint_size(learned, state["sparse"])
    else:
        coarsest = _COARSEST * smallness(learned.numel()) * typical_size(learned)
    step = factor * coarseness * coarsest
    if step and "sparse" not in state and can_factor(change.slot):
        offset, factors = _with_factors(run, name, learned, step, factor * coarsest, for_newcomers)
    else:
        offset, factors = round_to_grid(learned, model.grid.get(name), step), None
    # A grid adds error in proportion to its step over the update's size, and uploads add a part.
    room = max(pile.room(run, change, state), _ALWAYS_ROOM)
    state["noise"] = min(_UPLOADS * offset.step / update_size, _MOST_IN_UPLOADS * coarseness, room)
    return offset, factors


def _steer(state: State, round_: int, asked: float, onward: float, coarseness: float) -> float:
    """The step's factor, from how far the update goes along what is held back, and is learned."""
    # Over a long run, lag comes and goes in long waves.
    span = max(_SPAN, round_ / _SPANS_IN_A_RUN)
    for key, value in ("lag", asked), ("onward", onward):
        state[key] = state.get(key, 0.0) + (value - state.get(key, 0.0)) / span
    repair, before = state["lag"], state.get("factor", 1.0)
    budget = coarseness * max(_BUDGET, _OF_THE_WAY * state["onward"])
    excess = min(max(repair / budget, 0.5), 16)
    # Rounded, so that the last bits of a sum cannot set two hosts on different paths.
    factor = float(f"{min(before * excess**-_GAIN, 1):.2g}")
    state.update(factor=factor, repair=repair, lag=repair * factor / before)
    return factor


def _with_factors(
    run: Run, name: str, learned: Tensor, step: float, coarsest: float, for_newcomers: bool
) -> tuple[Quantised, Factors | None]:
    """The grid passes its `coarsest` step only as far as the factors leave it less to hold."""
    held, old = run.quantised.grid.get(name), run.quantised.factors.get(name)
    if for_newcomers:  # they hold no grid, so what is in it may as well move to the factors
        held = None
    rest = held.values(learned.dtype).neg_().add_(learned) if held else learned.clone()
    finer = _OF_FACTORS_FOR_NEWCOMERS if for_newcomers else _OF_FACTORS
    factors = refit(rest, old, finer * step, run.round)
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
