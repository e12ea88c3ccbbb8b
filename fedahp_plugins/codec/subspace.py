"""A random subspace that a whole cohort shares: give the entries random signs, and fold them.

Entry i goes to coordinate i mod width. Spreading the coordinates back with the same signs gives
the vector plus white noise of (size / width - 1) times its energy. The mean of the clients'
coordinates is that of the mean update, so the same few numbers serve both directions.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedahp_plugins.codec.entropy import Reader, Writer, damaged
from fedahp_plugins.codec.layout import Layout, Slot, as_type
from fedahp_plugins.codec.rotated import step_for
from fedahp_plugins.codec.tensors import (
    IN_CACHE,
    Quantised,
    coprime_from,
    narrow,
    reach,
    read_step,
    write_step,
)

#: float32 holds every integer below this with a bit to spare.
_MAX_INTEGER = 1 << 23
#: A move's scale is a whole number of units, and at least this many: it is then right to 6%.
_MIN_MULTIPLE = 8
#: There, each call costs more than the cache saves.
_ON_A_GPU = 1 << 22


@dataclass(frozen=True)
class Subspace:
    seed: int
    size: int
    width: int

    @classmethod
    def of(cls, slot: Slot, width: int, run_seed: int, round_number: int) -> Subspace:
        seed = zlib.crc32(f"{run_seed}/{round_number}/{slot.name}".encode())
        return cls(seed, math.prod(slot.real_shape), width)

    def project(self, tensor: Tensor) -> Tensor:
        sums = tensor.new_zeros(self._at_once(tensor), self.width)
        for part, signs in self._rows(tensor.reshape(-1)):
            same = part.shape == sums.shape
            (sums if same else sums[: len(part), : part.shape[1]]).addcmul_(part, signs)
        return sums.sum(0) if len(sums) > 1 else sums[0]

    def spread(self, coordinates: Tensor, onto: Tensor | None = None) -> Tensor:
        """The flat vector that has these coordinates, added to `onto` in place if given."""
        vector = coordinates.new_zeros(self.size) if onto is None else onto.view(-1)
        coordinates = as_type(coordinates, vector.dtype)
        for part, signs in self._rows(vector):
            part.addcmul_(signs, coordinates[: part.shape[1]])
        return vector

    def energy(self, coordinates: Tensor) -> float:
        """The squared norm of what `spread` would give."""
        count, rest = divmod(self.size, self.width)
        return float(count * (coordinates @ coordinates) + coordinates[:rest] @ coordinates[:rest])

    def _at_once(self, like: Tensor) -> int:
        entries = IN_CACHE if like.is_cpu else _ON_A_GPU
        return max(min(entries, self.size) // self.width, 1)

    def _rows(self, vector: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The vector in rows of `width`. Each row's signs are the last one's, shifted by one."""
        count, rest = divmod(self.size, self.width)
        words = np.random.PCG64(self.seed).random_raw((count + self.width) // 64 + 1)
        bits = np.unpackbits(words.astype("<u8").view(np.uint8)).view(np.int8)
        signs = torch.from_numpy(1 - bits - bits).to(vector.device, vector.dtype)
        at_once = self._at_once(vector)
        for row in range(0, count, at_once):
            shape = min(at_once, count - row), self.width
            part = vector[row * self.width : (row + shape[0]) * self.width].view(shape)
            yield part, signs.as_strided(shape, (1, 1), row)
        if rest:
            yield vector[None, -rest:], signs[None, count : count + rest]


def width_for(size: int, ratio: float) -> int:
    return coprime_from(math.ceil(size / ratio), size)


@dataclass(frozen=True, eq=False)
class Move:
    """A round's change to one tensor: `unit * multiple * integers` are its coordinates."""

    subspace: Subspace
    #: A power of two that never grows, so that all moves add up exactly.
    unit: float
    multiple: int
    integers: Tensor

    @classmethod
    def rounded(
        cls, subspace: Subspace, coordinates: Tensor, noise: float, walk: Quantised | None
    ) -> Move:
        """With about `noise` times their energy added, and rescaled so that no bias is left."""
        coordinates = coordinates.double()
        energy, peak = float(coordinates @ coordinates), reach(coordinates)
        step = min(step_for(noise) * math.sqrt(energy / len(coordinates)), peak / 0.51) or 1
        integers = (coordinates / step).round_()
        value = energy / (float(integers @ coordinates) or 1)
        unit = 2.0 ** math.floor(math.log2(max(value / _MIN_MULTIPLE, 1e-37)))
        unit = min(unit, walk.step) if walk else unit
        return cls(subspace, unit, max(round(value / unit), 1), narrow(integers))

    def coordinates(self) -> Tensor:
        return self.integers.float() * (self.unit * self.multiple)


def fits(walk: Quantised | None, move: Move) -> bool:
    return _extent(walk, [move]) < _MAX_INTEGER


def advance(walk: Quantised | None, moves: Sequence[tuple[Slot, Move]], slot: Slot) -> Quantised:
    """`walk`, laid out as `slot`, after moves that were each made in their own layout."""
    unit, extent = moves[-1][1].unit, _extent(walk, [move for _, move in moves])
    if not extent < 1 << 31:
        raise damaged("its steps add up to more than a tensor can hold")
    dtype = torch.int16 if extent < 1 << 15 else torch.int32
    total, most = torch.empty(slot.real_shape, dtype=dtype), max(int(extent), 1)
    total.copy_(walk.integers) if walk else total.zero_()
    if walk and walk.step != unit:
        total *= min(round(walk.step / unit), most)
    for source, move in moves:
        units = move.integers.to(dtype) * min(round(move.multiple * move.unit / unit), most)
        if source.covers(slot) and slot.covers(source):
            move.subspace.spread(units, onto=total)
        else:
            total += source.move(move.subspace.spread(units).view(source.real_shape), slot)
    return Quantised(unit, narrow(total))


def _extent(walk: Quantised | None, moves: Sequence[Move]) -> float:
    """A bound on the integers after these moves, in the last one's unit."""
    total = sum(move.unit * move.multiple * reach(move.integers) for move in moves)
    return (total + (walk.step * walk.reach if walk else 0)) / moves[-1].unit


def write_moves(layout: Layout, moves: dict[str, Move]) -> bytes:
    writer = Writer()
    for move in (moves[name] for name in writer.among(layout, moves)):
        writer.number(move.subspace.width)
        write_step(writer, move.unit)
        writer.number(move.multiple)
        writer.integers(move.integers.numpy())
    return writer.finish()


def read_moves(data: bytes, layout: Layout, run_seed: int, round_number: int) -> dict[str, Move]:
    reader, moves = Reader(data), {}
    for name in reader.among(layout):
        subspace = read_subspace(reader, layout[name], run_seed, round_number)
        unit, multiple = read_step(reader), reader.number()
        integers = torch.from_numpy(reader.integers(subspace.width))
        moves[name] = Move(subspace, unit, multiple, integers)
    return moves


def read_subspace(reader: Reader, slot: Slot, run_seed: int, round_number: int) -> Subspace:
    subspace = Subspace.of(slot, reader.number(), run_seed, round_number)
    if not 0 < subspace.width <= subspace.size:
        raise damaged("a subspace is wider than its tensor")
    return subspace
