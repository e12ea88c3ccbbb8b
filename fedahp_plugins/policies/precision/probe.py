"""How much of a subspace's noise so far training has undone.

Of that noise the server knows one part, its own rounding of the coordinates. It is white like the
rest, so it serves as a probe.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fedahp_plugins.codec.subspace import Move, Subspace, width_for
from fedahp_plugins.policies.precision.measure import energy
from fedahp_plugins.values import State

#: The most noise that rounding adds to the mean coordinates.
_ROUNDING_NOISE = 0.9
#: Rounding takes at most this share of the noise: only sums of several entries round without bias.
_ROUNDING_SHARE = 0.1
#: Of a larger tensor, a part shows what training undoes.
_PROBE_SIZE = 1 << 20
#: Before anything is measured, training is taken to undo what chance could hide in a round.
_UNDONE_AT_FIRST = 2


def note(state: State, move: Move, coordinates: Tensor, own: float) -> None:
    """Take a round's coordinates, their rounding, and the energy of its update."""
    size = move.subspace.size
    part = Subspace(move.subspace.seed, min(size, _PROBE_SIZE), move.subspace.width)
    coordinates, rounded = coordinates.float(), move.coordinates()
    # What lies along the update would look like a repair of it in any steady descent.
    along = float(rounded @ coordinates) / energy(coordinates)
    error = along * coordinates - rounded
    if state.get("size") == size:
        probe = state["probe"].float()
    else:  # it is new, or was pruned
        probe = torch.zeros(part.size, dtype=torch.float32)
    # Each round counts relative to its update, or the large early ones would drown the rest.
    state["undone"] = state.get("undone", 0.0) + float(coordinates @ part.project(probe)) / own
    chance = part.energy(coordinates) / own * energy(probe) / own / len(probe)
    state["variance"] = state.get("variance", 0.0) + chance
    state["probed"] = state.get("probed", 0.0) + state.get("last", 0.0) / own
    probe = part.spread(error, onto=probe).bfloat16()
    state.update(probe=probe, last=part.energy(error), size=size)


def undone(state: State, size: int) -> float:
    """The share of the noise that training undoes. What chance could hide counts too."""
    if not (state.get("variance") and state["probed"]):
        return _UNDONE_AT_FIRST / math.sqrt(min(size, _PROBE_SIZE))
    return float((max(state["undone"], 0) + math.sqrt(state["variance"])) / state["probed"])


def rounding(noise: float) -> float:
    """What rounding may add to the coordinates, in a round that may have this much noise."""
    return float(f"{min(_ROUNDING_SHARE * noise, _ROUNDING_NOISE):.1g}") or 1e-3


def rounded_width(size: int, ratio: float) -> int:
    """In quarter octaves, so that the last bits of a sum cannot set two hosts apart."""
    return min(width_for(size, 2 ** (round(4 * math.log2(ratio)) / 4)), size)
