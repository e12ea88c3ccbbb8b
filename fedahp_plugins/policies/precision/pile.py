"""Training hardly undoes noise in the directions that its data leaves alone, so it piles up there.

No update shows that, but unseen inputs do. So the pile is kept in proportion to the weights.
"""

from __future__ import annotations

from fedahp_plugins import Run
from fedahp_plugins.codec.start import recipe_for
from fedahp_plugins.policies.precision.measure import Change, energy
from fedahp_plugins.policies.precision.tolerance import compression
from fedahp_plugins.values import State

#: As shares of the start's energy. Under batch normalisation, larger weights learn more slowly.
_OF_RANDOM, _OF_NORMALISED, _OF_TRAINED = 1.0, 0.15, 0.01
_OF_LEARNED = 0.25
_SHORTEST_RUN = 20


def room(run: Run, change: Change, state: State, learned: float = 0) -> float:
    """The noise that this round may add, as a multiple of its update's energy."""
    if "pile" not in state:
        start = run.quantised.base[change.slot.name]
        random = _OF_NORMALISED if run.layout.with_role("buffer") else _OF_RANDOM
        share = random if recipe_for(start) else _OF_TRAINED
        state["pile"] = share * energy(start.to(change.slot.sum_dtype))
    pile: float = compression(run) * (state["pile"] + _OF_LEARNED * learned)
    return pile / max(run.round, _SHORTEST_RUN) / change.energy
