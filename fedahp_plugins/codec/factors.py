"""The low-rank part of a tensor's change: a sum of outer products of integer vectors.

A layer's change is a sum of outer products of its errors and its inputs, so a few of them often
hold most of it. One of those costs a row and a column, where the grid would pay for every entry.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedahp_plugins.codec.entropy import Reader, Writer, damaged
from fedahp_plugins.codec.layout import Layout, Slot
from fedahp_plugins.codec.numbers import Ints
from fedahp_plugins.codec.tensors import IN_CACHE, code_of_step, narrow, step_of_code

MAX_RANK = 64
#: A guess is a held vector times a whole number of these.
_RATIO_UNIT = 1 / 16


@dataclass(frozen=True, eq=False)
class Factors:
    """The sum of `scales[j] * outer(left[j], right[j])`. The scales come from `round_step`."""

    scales: list[float]
    #: Each of `left` runs along the tensor's first dimension, and each of `right` along the others.
    left: Tensor
    right: Tensor

    def __len__(self) -> int:
        return len(self.scales)

    @cached_property
    def is_exact(self) -> bool:
        """Whether float64 holds each partial sum, so that the order of adding cannot matter."""
        left, right = (side.flatten(1).abs().amax(1).double() for side in (self.left, self.right))
        largest = float((left * right) @ torch.tensor(self.scales, dtype=torch.float64))
        return largest < min(self.scales) * 2.0 ** (53 - 9)

    def add_to(self, tensor: Tensor, sign: int = 1) -> Tensor:
        """In place, and alike on any processor."""
        matrix, right = tensor.view(len(tensor), -1), self.right.flatten(1).double()
        left = self.left.T * torch.tensor(self.scales, dtype=torch.float64) * sign
        at_once = max(IN_CACHE // matrix.shape[1], MAX_RANK)
        for rows, weights in zip(matrix.split(at_once), left.split(at_once), strict=True):
            rows += (weights @ right).to(rows.dtype)
        return tensor

    def dump(self) -> list[Any]:
        return [self.scales, self.left, self.right]

    def move(self, source: Slot, target: Slot) -> Factors:
        def along(slot: Slot, first: bool) -> Slot:
            return replace(slot, kept={d: k for d, k in slot.kept.items() if (d == 0) == first})

        left = along(source, True).move(self.left.T, along(target, True)).T.contiguous()
        right = along(source, False).move(self.right, along(target, False))
        return Factors(self.scales, left, right)


def moved(factors: Mapping[str, Factors], source: Layout, target: Layout) -> dict[str, Factors]:
    return {name: own.move(source[name], target[name]) for name, own in factors.items()}


def pack_factors(
    layout: Layout, factors: Mapping[str, Factors], held: Mapping[str, Factors]
) -> bytes | None:
    if not factors:
        return None
    writer = Writer()
    names = writer.among(layout, factors)
    known = set(writer.among(names, held))
    for name in names:
        write_factors(writer, factors[name], held[name] if name in known else None)
    return writer.finish()


def unpack_factors(
    data: bytes | None, layout: Layout, held: Mapping[str, Factors]
) -> dict[str, Factors]:
    if data is None:
        return {}
    reader = Reader(data)
    names = reader.among(layout)
    known = {name: held[name] for name in reader.among(names)}
    return {name: read_factors(reader, layout[name].shape, known.get(name)) for name in names}


def write_factors(writer: Writer, factors: Factors, held: Factors | None) -> None:
    """Each vector travels as its difference from a multiple of the one that the reader holds."""
    writer.number(len(factors))
    codes = np.array([code_of_step(scale) for scale in factors.scales])
    writer.integers(codes - _held_codes(held, len(factors)))
    sides = [side.flatten(1).numpy().astype(np.int64) for side in (factors.left, factors.right)]
    for new, old in zip(sides, _held_sides(held, [side.shape for side in sides]), strict=True):
        ratios = _ratios(new, old)
        writer.integers(ratios - _unchanged(old))
        guess = _guess(old, ratios)
        changes = new - guess
        _, classes = np.frexp(np.sqrt(np.square(changes).mean(1) * 16))
        writer.integers(classes := np.maximum(classes, 0) // 2)
        for rows in _alike(classes):
            writer.integers(_in_order(changes[rows]), _in_order(guess[rows]))


def read_factors(reader: Reader, shape: tuple[int, ...], held: Factors | None) -> Factors:
    if not 0 < (rank := reader.number()) <= MAX_RANK or len(shape) < 2:
        raise damaged("a tensor has more factors than it can hold")
    codes = reader.integers(rank) + _held_codes(held, rank)
    sides = []
    for old in _held_sides(held, [(rank, shape[0]), (rank, math.prod(shape[1:]))]):
        side = _guess(old, reader.integers(rank) + _unchanged(old))
        for rows in _alike(reader.integers(rank)):
            guess = _in_order(side[rows])
            side[rows] += reader.integers(len(guess), guess).reshape(-1, len(rows)).T
        sides.append(narrow(torch.from_numpy(side)))
    scales = [step_of_code(code) for code in codes.tolist()]
    factors = Factors(scales, sides[0], sides[1].view(rank, *shape[1:]))
    if not factors.is_exact:
        raise damaged("a tensor's factors are out of range")
    return factors


def _held_codes(held: Factors | None, rank: int) -> Ints:
    codes = [code_of_step(scale) for scale in held.scales] if held else [0]
    return np.array((codes + codes[-1:] * rank)[:rank])


def _held_sides(held: Factors | None, shapes: list[tuple[int, ...]]) -> Iterator[Ints]:
    """With zeros for the vectors that it lacks."""
    for index, shape in enumerate(shapes):
        old = np.zeros(shape, np.int64)
        if held:
            old[: len(held)] = (held.left, held.right)[index].flatten(1)[: len(old)].numpy()
        yield old


def _unchanged(old: Ints) -> Ints:
    """The ratios that leave each held vector as it is."""
    return np.where(old.any(1), round(1 / _RATIO_UNIT), 0)


def _ratios(new: Ints, old: Ints) -> Ints:
    """A guess is of use only if it is close. Mostly, the best is the held vector as it is."""
    overlaps, energies = (new * old).sum(1), np.square(old).sum(1)
    fitted = np.rint(overlaps / np.maximum(energies, 1) / _RATIO_UNIT).astype(np.int64)
    options = np.stack([_unchanged(old), fitted, 0 * fitted])
    errors = [np.abs(new - _guess(old, ratios)).sum(1) for ratios in options]
    best: Ints = options[np.argmin(errors, 0), np.arange(len(new))]
    return best


def _guess(old: Ints, ratios: Ints) -> Ints:
    guess: Ints = np.rint(old * (ratios * _RATIO_UNIT)[:, None]).astype(np.int64)
    return guess


def _alike(classes: Ints) -> Iterator[NDArray[np.intp]]:
    """Vectors whose changes are about as large share a code."""
    return (np.flatnonzero(classes == each) for each in np.unique(classes))


def _in_order(vectors: Ints) -> Ints:
    """Place by place, since one that never moves is zero in all of them."""
    return vectors.T.ravel()
