"""Training hardly undoes noise in the directions that its data leaves alone, so it piles up there.

No update shows that, but unseen inputs do. So the pile is kept in proportion to the weights.
"""

from __future__ import annotations

from collections.abc import Sequence

from fedahp_plugins import Run
from fedahp_plugins.codec.layout import Slot
from fedahp_plugins.codec.lazy import peek
from fedahp_plugins.codec.start import recipe_for
from fedahp_plugins.policies.precision.measure import Change, energy
from fedahp_plugins.policies.precision.tolerance import compression
from fedahp_plugins.values import State

#: As shares of the start's energy, and of what has been learned since.
_OF_RANDOM, _OF_TRAINED, _OF_LEARNED = 1.0, 0.01, 0.05
#: Under batch normalisation, larger weights learn more slowly.
_WHEN_NORMALISED = 0.15
_SHORTEST_RUN = 20


def room(run: Run, change: Change, state: State) -> float:
    """The noise that this round may add, as a multiple of its update's energy."""
    return energy_allowed(run, change.slot, state, _learned(run, change)) / change.energy


def energy_allowed(run: Run, slot: Slot, state: State, learned: float = 0.0) -> float:
    """The energy of the noise that this round may add, given that of all `learned` so far."""
    if "pile" not in state:
        share = _OF_RANDOM if recipe_for(run.quantised.base[slot.name]) else _OF_TRAINED
        most = _WHEN_NORMALISED if run.layout.with_role("buffer") else 1
        state["pile"] = min(share, most) * _start(run, slot)
    pile: float = compression(run) * (state["pile"] + _OF_LEARNED * learned)
    return pile / max(run.round, _SHORTEST_RUN)


def is_wandering(run: Run, changes: Sequence[Change], state: State) -> bool:
    """Whether training piles up noise of its own, as DP-SGD does, and leaves no room for ours.

    The energies of random steps add up to that of the whole way; steps that learn go much further.
    """
    size = sum(change.slot.size for change in changes)  # means, which a prune leaves alone
    state["steps"] = state.get("steps", 0.0) + sum(change.energy for change in changes) / size
    if "start" not in state:
        state["start"] = sum(_start(run, change.slot) for change in changes) / size
    twice: float = 2 * state["steps"]
    return twice > state["start"] and twice > sum(_learned(run, c) for c in changes) / size


def _start(run: Run, slot: Slot) -> float:
    return energy(run.quantised.base[slot.name].to(slot.sum_dtype))


def _learned(run: Run, change: Change) -> float:
    name = change.slot.name
    return energy(peek(run.weights, name) - run.quantised.base[name]) + change.energy
