"""Choose a tensor's subspace, by how much of the noise so far training has undone.

Of that noise the server knows one part, its own rounding of the coordinates. It is white like the
rest, so it serves as a probe.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fedahp_plugins import Aggregation, Run
from fedahp_plugins.codec.layout import real
from fedahp_plugins.codec.lazy import peek
from fedahp_plugins.codec.subspace import Move, Subspace, fits, width_for
from fedahp_plugins.policies.precision import pile
from fedahp_plugins.policies.precision.measure import Change, energy
from fedahp_plugins.values import State

#: The share of a round's work that may go into undoing the noise.
_BUDGET = 1.1
#: The noise that uploads add to the mean coordinates, and the most that rounding those adds.
UPLOAD_NOISE, _ROUNDING_NOISE = 0.3, 0.9
#: Rounding takes at most this share of the noise: only sums of several entries round without bias.
_ROUNDING_SHARE = 0.1
#: In a smaller tensor, chance hides what training undoes. Of a larger one, a part shows it.
_MIN_SIZE, _PROBE_SIZE = 1 << 12, 1 << 20
#: Before anything is measured, training is taken to undo what chance could hide in a round.
_UNDONE_AT_FIRST = 2
_MAX_GROWTH = 4


class InSubspace:
    """One tensor's round. It is in a subspace from when that is cheaper until it no longer is."""

    def __init__(
        self, run: Run, change: Change, state: State, coarseness: float, missed: float, bits: float
    ) -> None:
        """A client has `missed` so many rounds, and an entry on the grid would take `bits`."""
        self._run, self._change, self._state = run, change, state
        self._coarseness, self._missed, self._bits = coarseness, missed, bits
        self._size = math.prod(change.slot.real_shape)

    def move(self, aggregation: Aggregation) -> Move | None:
        state, name = self._state, self._change.slot.name
        projection = aggregation.projections.get(name) or self._enter(aggregation)
        if projection is None:
            return None
        subspace, coordinates = projection
        walk = self._run.quantised.walk.get(name)
        move = Move.rounded(subspace, coordinates, _rounding(state.get("noise", 1)), walk)
        if not fits(walk, move):
            return None
        self._probe(move, coordinates)
        state["noise"] = self._noise()
        state["repair"] = state["noise"] * self._undone()
        state["width"] = self._width(state["noise"], UPLOAD_NOISE)
        return move

    def _enter(self, aggregation: Aggregation) -> tuple[Subspace, Tensor] | None:
        """These uploads were whole, and the server projects their mean."""
        run, slot = self._run, self._change.slot
        if self._size < _MIN_SIZE or "sparse" in self._state or slot.name in run.quantised.walk:
            return None
        noise = self._noise()
        if self._width(noise, UPLOAD_NOISE) is None:
            return None
        self._state["noise"] = noise
        update = real(aggregation.weights[slot.name] - peek(aggregation.previous, slot.name))
        upload_noise = max(energy(update) / self._change.energy - 1, 0)
        ratio = max((1 + noise) / (1 + upload_noise) / (1 + _rounding(noise)), 1)
        subspace = Subspace.of(slot, self._rounded_width(ratio), run.config.seed, run.round)
        return subspace, subspace.project(update)

    def _noise(self) -> float:
        """For one round, as a multiple of the update's energy."""
        room = pile.room(self._run, self._change, self._state)
        earlier: float = self._state.get("noise", math.inf)
        return min(self._coarseness * _BUDGET / self._undone(), room, _MAX_GROWTH * max(earlier, 1))

    def _undone(self) -> float:
        """The share of the noise that training undoes. What chance could hide counts too."""
        state = self._state
        if not state.get("variance"):
            return _UNDONE_AT_FIRST / math.sqrt(min(self._size, _PROBE_SIZE))
        return float((max(state["undone"], 0) + math.sqrt(state["variance"])) / state["probed"])

    def _width(self, noise: float, upload_noise: float) -> int | None:
        """The dimension at which a round adds this much noise; None if the grid is cheaper."""
        ratio = (1 + noise) / (1 + upload_noise) / (1 + _rounding(noise))
        cohort = self._change.cohort
        up = _bits(upload_noise * cohort.signal / cohort.leverage)
        cheaper = ratio > 1 and (_bits(_rounding(noise)) * self._missed + up) / ratio < self._bits
        return self._rounded_width(ratio) if cheaper else None

    def _rounded_width(self, ratio: float) -> int:
        """In quarter octaves, so that the last bits of a sum cannot set two hosts apart."""
        return min(width_for(self._size, 2 ** (round(4 * math.log2(ratio)) / 4)), self._size)

    def _probe(self, move: Move, coordinates: Tensor) -> None:
        state, own = self._state, self._change.energy
        part = Subspace(move.subspace.seed, min(self._size, _PROBE_SIZE), move.subspace.width)
        coordinates, rounded = coordinates.float(), move.coordinates()
        # What lies along the update would look like a repair of it in any steady descent.
        along = float(rounded @ coordinates) / energy(coordinates)
        error = along * coordinates - rounded
        if state.get("size") == self._size:
            probe = state["probe"].float()
        else:  # it is new, or was pruned
            probe = torch.zeros(part.size, dtype=torch.float32)
        # Each round counts relative to its update, or the large early ones would drown the rest.
        state["undone"] = state.get("undone", 0.0) + float(coordinates @ part.project(probe)) / own
        chance = part.energy(coordinates) / own * energy(probe) / own / len(probe)
        state["variance"] = state.get("variance", 0.0) + chance
        state["probed"] = state.get("probed", 0.0) + state.get("last", 0.0) / own
        probe = part.spread(error, onto=probe).bfloat16()
        state.update(probe=probe, last=part.energy(error), size=self._size)


def _bits(noise: float) -> float:
    """For an entry: a fifth above the rate-distortion bound."""
    return 0.6 * math.log2(1 + 1 / noise)


def _rounding(noise: float) -> float:
    return float(f"{min(_ROUNDING_SHARE * noise, _ROUNDING_NOISE):.1g}") or 1e-3
