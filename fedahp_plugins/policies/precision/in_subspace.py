"""Choose a tensor's subspace, by how much of the noise so far training has undone."""

from __future__ import annotations

import math

from torch import Tensor

from fedahp_plugins import Aggregation, Run
from fedahp_plugins.codec.layout import real
from fedahp_plugins.codec.lazy import peek
from fedahp_plugins.codec.subspace import Move, Subspace, fits
from fedahp_plugins.policies.precision import on_grid, pile, probe
from fedahp_plugins.policies.precision.measure import Change, energy
from fedahp_plugins.values import State

#: The share of a round's work that may go into undoing the noise.
_BUDGET = 1.1
#: The noise that uploads add to the mean coordinates.
UPLOAD_NOISE = 0.3
#: In a smaller tensor, chance hides what training undoes.
MIN_SIZE = 1 << 12
#: A subspace's noise stays for good, so it must beat the grid so many times over, or else
#: beat even the coarsest grid.
_TO_ENTER = 5
_COARSEST_GRID_BITS = on_grid.bits(1, math.inf)


class InSubspace:
    """One tensor's round. It is in a subspace from when that is far cheaper until it is dearer."""

    def __init__(
        self, run: Run, change: Change, state: State, coarseness: float, missed: float, bits: float
    ) -> None:
        """A client has `missed` so many rounds, and an entry on the grid would take `bits`."""
        self._run, self._change, self._state = run, change, state
        self._coarseness, self._missed, self._bits = coarseness, missed, bits
        self._size = math.prod(change.slot.real_shape)
        # Entries that never move cost nothing on the grid, and as much as any in a subspace.
        self._moved = state["moved"] = change.moved or state.get("moved", 1.0)

    def move(self, aggregation: Aggregation) -> Move | None:
        state, name = self._state, self._change.slot.name
        projection = aggregation.projections.get(name) or self._enter(aggregation)
        if projection is None:
            return None
        subspace, coordinates = projection
        walk = self._run.quantised.walk.get(name)
        move = Move.rounded(subspace, coordinates, probe.rounding(state.get("noise", 1)), walk)
        if not fits(walk, move):
            return None
        probe.note(state, move, coordinates, self._change.energy)
        state["noise"] = self._noise()
        state["repair"] = state["noise"] * probe.undone(self._state, self._size)
        state["width"] = self._width(state["noise"], self._bits * self._moved)
        return move

    def _enter(self, aggregation: Aggregation) -> tuple[Subspace, Tensor] | None:
        """These uploads were whole, and the server projects their mean."""
        run, slot = self._run, self._change.slot
        if self._size < MIN_SIZE or "sparse" in self._state or slot.name in run.quantised.walk:
            return None
        noise = self._noise()
        most_bits = max(self._bits / _TO_ENTER, _COARSEST_GRID_BITS) * self._moved
        if self._width(noise, most_bits) is None:
            return None
        self._state["noise"] = noise
        update = real(aggregation.weights[slot.name] - peek(aggregation.previous, slot.name))
        upload_noise = max(energy(update) / self._change.energy - 1, 0)
        ratio = max((1 + noise) / (1 + upload_noise) / (1 + probe.rounding(noise)), 1)
        subspace = Subspace.of(
            slot, probe.rounded_width(self._size, ratio), run.config.seed, run.round
        )
        return subspace, subspace.project(update)

    def _noise(self) -> float:
        """For one round, as a multiple of the update's energy."""
        room = pile.room(self._run, self._change, self._state)
        return min(noise_for(self._coarseness, self._state, self._size), room)

    def _width(self, noise: float, most_bits: float) -> int | None:
        """The dimension at which a round adds this much noise; None if an entry takes more bits."""
        ratio = (1 + noise) / (1 + UPLOAD_NOISE) / (1 + probe.rounding(noise))
        cohort = self._change.cohort
        up = _bits(UPLOAD_NOISE * cohort.signal / cohort.leverage)
        cheaper = (
            ratio > 1 and (_bits(probe.rounding(noise)) * self._missed + up) / ratio < most_bits
        )
        return probe.rounded_width(self._size, ratio) if cheaper else None


def noise_for(coarseness: float, state: State, size: int) -> float:
    """What would use up the budget for repairs."""
    return coarseness * _BUDGET / probe.undone(state, size)


def _bits(noise: float) -> float:
    """For an entry: a fifth above the rate-distortion bound."""
    return 0.6 * math.log2(1 + 1 / noise)
