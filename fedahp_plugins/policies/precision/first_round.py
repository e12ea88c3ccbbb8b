"""Before anything is measured, only a client knows how small its update is beside the weights.

So in the first round it may raise its own noise, and says by how much.
"""

from __future__ import annotations

import math

from torch import Tensor

from fedahp_plugins import Run
from fedahp_plugins.policies.precision import in_subspace, pile, tolerance
from fedahp_plugins.policies.precision.measure import energy
from fedahp_plugins.policies.precision.uploads import as_level, of_level
from fedahp_plugins.values import State

#: For each tensor that may be coarser: its place, the energy of the noise that may pile up, and the
#: most noise as a multiple of the update's energy. Both are levels.
Offers = list[list[int]]


def offers(run: Run, tensors: State) -> Offers:
    coarseness = tolerance.unmeasured(len(run.cohort)) * tolerance.compression(run)
    return [
        [
            index,
            as_level(pile.energy_allowed(run, slot, tensors.setdefault(slot.name, {}))),
            as_level(in_subspace.noise_for(coarseness, {}, slot.size)),
        ]
        for index, slot in enumerate(run.layout.values())
        if slot.role == "trained" and slot.size >= in_subspace.MIN_SIZE
    ]


def own_level(delta: Tensor, offer: list[int], cohort: int) -> int:
    """The download's noise multiplies the uploads', so they take about the root of the whole."""
    room, most = map(of_level, offer)
    whole = min(room / (energy(delta) or math.inf), most)
    return as_level(min(math.sqrt(whole) / 2, whole) * math.sqrt(cohort))
