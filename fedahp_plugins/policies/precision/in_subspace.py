"""Choose a tensor's subspace, by how much of the noise so far training has undone.

Of that noise the server knows one part, its own rounding of the coordinates. It is white like the
rest, so it serves as a probe.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fedahp_plugins.codec.subspace import Move, Subspace, width_for
from fedahp_plugins.codec.tensors import Quantised
from fedahp_plugins.values import State

#: The share of a round's work that may go into undoing the noise.
_BUDGET = 1.0
#: The noise that uploads add to the mean coordinates, and the step that those are then rounded to.
UPLOAD_NOISE, _STEP = 0.3, 1.5
_ROUNDING_NOISE = _STEP**2 / 12
#: Bits for a coordinate: in a download, and at most in an upload. And for an entry on the grid.
_BITS_DOWN, _BITS_UP, _BITS_ON_GRID = 1.6, 1.0, 0.25
#: Training hardly undoes noise in the directions that its data leaves alone, so it piles up there.
#: In all, it may reach this share of the energy of random weights, or of ones that may be trained.
_PILE_RANDOM, _PILE_TRAINED = 1.0, 0.01
_SHORTEST_RUN = 20
#: In a smaller tensor, chance hides what training undoes. Of a larger one, a part shows it.
_MIN_SIZE, _PROBE_SIZE = 1 << 15, 1 << 20


def noise_borne(state: State, size: int, coarseness: float) -> float:
    """As a multiple of the update's energy. What chance could hide is taken to be there."""
    if state.get("variance"):
        undone: float = (max(state["undone"], 0) + math.sqrt(state["variance"])) / state["probed"]
    else:
        undone = 1 / math.sqrt(_ROUNDING_NOISE / 2 * min(size, _PROBE_SIZE))
    state["undone_share"] = undone
    return _BUDGET * coarseness / undone


def room_for_noise(weights: Tensor, energy: float, round_number: int, random: bool) -> float:
    pile = (_PILE_RANDOM if random else _PILE_TRAINED) * float(
        torch.linalg.vector_norm(weights)
    ) ** 2
    return pile / max(round_number, _SHORTEST_RUN) / energy


def width(size: int, noise: float, rounds_missed: float, upload_noise: float) -> int | None:
    """The dimension at which a round adds this much noise; None if the grid takes fewer bits."""
    ratio = (1 + noise) / (1 + upload_noise) / (1 + _ROUNDING_NOISE)
    if size < _MIN_SIZE or (_BITS_DOWN * rounds_missed + _BITS_UP) / ratio > _BITS_ON_GRID:
        return None
    # In quarter octaves, so that the last bits of a sum cannot set two hosts on different paths.
    return width_for(size, 2 ** (round(4 * math.log2(ratio)) / 4))


def in_subspace(
    state: State, subspace: Subspace, coordinates: Tensor, walk: Quantised | None, energy: float
) -> Move:
    size = float(torch.linalg.vector_norm(coordinates)) / math.sqrt(len(coordinates))
    move = Move.rounded(subspace, coordinates, _STEP * size, walk)
    part = Subspace(subspace.seed, min(subspace.size, _PROBE_SIZE), subspace.width)
    update, error = (
        part.spread(c.float()) for c in (coordinates, coordinates - move.coordinates())
    )
    probe = (
        state["probe"].float() if state.get("size") == subspace.size else torch.zeros_like(error)
    )
    # Each round counts relative to its own update, or the large early ones would drown the rest.
    state["undone"] = state.get("undone", 0.0) + float(update @ probe) / energy
    chance = float(update @ update) / energy * float(probe @ probe) / energy / len(probe)
    state["variance"] = state.get("variance", 0.0) + chance
    state["probed"] = state.get("probed", 0.0) + state.get("last", 0.0) / energy
    state.update(probe=(probe + error).bfloat16(), last=float(error @ error), size=subspace.size)
    return move
