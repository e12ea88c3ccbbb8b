"""Lossless coding of integer arrays, mostly zeros, in one stream.

Only the non-zeros are coded: the gap before each, its size and its sign. Long lists of gaps, dense
arrays and raw tensors go to zstd instead, which is far faster for each symbol.
"""

from __future__ import annotations

from collections.abc import Collection, Container
from dataclasses import dataclass
from itertools import compress

import numpy as np

from fedahp_plugins.codec.bits import BitReader, BitWriter, Flags, Ints, damaged, inflate
from fedahp_plugins.codec.numbers import (
    gaps_before,
    read_gaps,
    read_numbers,
    write_gaps,
    write_numbers,
)

__all__ = ["Reader", "Sparse", "Writer", "damaged", "inflate", "read_varint", "varint"]

_DENSE_FROM_SIZE = 1 << 15
#: This many gaps repay zstd's tables. Each is then a byte, after any that stand for `_SKIP` zeros.
_BULK_FROM, _SKIP = 1 << 13, 255
#: Gaps this short have too little entropy for a Huffman code each, and go as a bit for each place.
_BITMAP_FROM_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Sparse:
    """The non-zeros of a flat integer array, by ascending position."""

    size: int
    positions: Ints
    values: Ints

    @classmethod
    def of(cls, array: Ints) -> Sparse:
        flat = array.ravel()
        positions = (flat != 0).nonzero()[0]
        return cls(array.size, positions, flat[positions])

    def dense(self) -> Ints:
        array = np.zeros(self.size, self.values.dtype)
        array[self.positions] = self.values
        return array


class Writer(BitWriter):
    """Collects numbers, arrays and raw bytes. `Reader` must ask for them in the same order."""

    def flags(self, flags: Flags) -> None:
        if flags.size:
            mostly_set = 2 * int(np.count_nonzero(flags)) > flags.size
            self.field(mostly_set, 1)
            self.positions((flags.ravel() != mostly_set).nonzero()[0], flags.size)

    def among(self, names: Collection[str], chosen: Container[str]) -> list[str]:
        """Which of `names`, that the reader has too, are `chosen`. Gives those, in order."""
        self.flags(np.array([name in chosen for name in names], bool))
        return [name for name in names if name in chosen]

    def sparse(self, array: Sparse, base: Ints | None = None) -> None:
        """If the array is a change to `base`, most of it leads back to zero, which saves signs."""
        bulk = self.positions(array.positions, array.size)
        if not len(array.positions):
            return
        values, negative = array.values, array.values < 0
        if bulk:
            large = (values > 1) | (values < -1)
            self.flags(large)
            values = values.compress(large)
        excess = np.abs(values, dtype=np.int64) - (1 + bulk)
        any_excess = bool(np.count_nonzero(excess))
        self.field(any_excess, 1)
        if any_excess:
            write_numbers(self, excess)
        if base is not None:
            under = base.take(array.positions)
            self.flags((negative == (under < 0)).compress(under != 0))
            negative = negative.compress(under == 0)
        if bulk:
            self.raw(np.packbits(negative), compress=False)
        else:
            self.bits(negative)

    def integers(self, array: Ints, base: Ints | None = None, dense_from: float = 0.5) -> None:
        """An array of any density, whose values fit in 32 bits."""
        if array.size >= _DENSE_FROM_SIZE:
            if np.count_nonzero(array) > dense_from * array.size:
                reach = max(int(array.max()), -int(array.min()))
                width = 1 if reach < 1 << 7 else 2 if reach < 1 << 15 else 4
                self.choice(width.bit_length(), 4)
                self.raw(array.astype(f"<i{width}", copy=False))
                return
            self.choice(0, 4)
        self.sparse(Sparse.of(array), base)

    def positions(self, positions: Ints, size: int) -> bool:
        """Whether they went in bulk, which a count beyond the size tells the reader."""
        count = len(positions)
        if count < _BULK_FROM or not 2 * count < size < _SKIP * count:
            self.number(count)
            write_gaps(self, positions, size)
            return False
        as_bitmap = count > _BITMAP_FROM_SHARE * size
        if as_bitmap:
            present = np.zeros(size, bool)
            present[positions] = True
            symbols = np.packbits(present)
        else:
            gaps = gaps_before(positions)
            long = np.flatnonzero(gaps >= _SKIP)
            skips, gaps[long] = np.divmod(gaps[long], _SKIP)
            symbols = np.insert(gaps.astype(np.uint8), long.repeat(skips), _SKIP)
        self.number(size + len(symbols))
        self.field(as_bitmap, 1)
        self.raw(symbols)
        return True


class Reader(BitReader):
    """Reads what a `Writer` wrote. The caller gives every size, so a message cannot."""

    def flags(self, size: int) -> Flags:
        if not size:
            return np.empty(0, bool)
        mostly_set = bool(self.field(1))
        flags = np.full(size, mostly_set)
        flags[self.positions(size)[0]] = not mostly_set
        return flags

    def among(self, names: Collection[str]) -> list[str]:
        return list(compress(names, self.flags(len(names)).tolist()))

    def sparse(self, size: int, base: Ints | None = None) -> Sparse:
        positions, bulk = self.positions(size)
        count = len(positions)
        if not count:
            return Sparse(size, positions, positions.astype(np.int8))
        values = self._sizes(count, bulk)
        if base is None:
            negative = self._signs(count, bulk)
        else:
            under = base.take(positions)
            known, unknown = (under != 0).nonzero()[0], (under == 0).nonzero()[0]
            negative = under > 0
            negative[known] ^= self.flags(len(known))
            negative[unknown] = self._signs(len(unknown), bulk)
        values *= -negative.view(np.int8) | 1
        return Sparse(size, positions, values)

    def integers(self, size: int, base: Ints | None = None) -> Ints:
        array = self.as_written(size, base)
        return array.dense() if isinstance(array, Sparse) else array

    def as_written(self, size: int, base: Ints | None = None) -> Ints | Sparse:
        """As `integers`, for a caller that can use the non-zeros alone."""
        if size >= _DENSE_FROM_SIZE and (mode := self.choice(4)):
            return self.raw(size, np.dtype(f"<i{1 << mode - 1}"))
        return self.sparse(size, base)

    def positions(self, size: int) -> tuple[Ints, bool]:
        count = self.number()
        if not size < count <= 2 * size:
            return read_gaps(self, count, size), False
        as_bitmap, symbols = self.field(1), self.raw(count - size, np.dtype("u1"))
        if as_bitmap:
            return np.unpackbits(symbols, count=size).view(bool).nonzero()[0], True
        lands = symbols != _SKIP
        positions = np.cumsum(symbols + lands, dtype=np.int64)[lands] - 1
        if len(positions) and positions[-1] >= size:
            raise damaged("an entry lies outside its tensor")
        return positions, True

    def _sizes(self, count: int, bulk: bool) -> Ints:
        """In a type that also holds the difference of any two."""
        if not bulk:
            return self._at_least(1, count)
        large = self.flags(count).nonzero()[0]
        sizes = self._at_least(2, len(large))
        values = np.ones(count, sizes.dtype)
        values[large] = sizes
        return values

    def _at_least(self, least: int, count: int) -> Ints:
        if not (self.field(1) and count):
            return np.full(count, least, np.int8)
        sizes = read_numbers(self, count) + least
        return sizes.astype(np.min_scalar_type(-2 * int(sizes[sizes.argmax()]) - 1))

    def _signs(self, count: int, bulk: bool) -> Flags:
        if bulk:
            return np.unpackbits(self.raw(-(-count // 8), np.dtype("u1")), count=count).view(bool)
        return self.bits(count)


def varint(value: int) -> bytes:
    digits = bytearray()
    while value >= 128:
        digits.append(value & 127 | 128)
        value >>= 7
    return bytes(digits) + bytes([value])


def read_varint(data: memoryview) -> tuple[int, memoryview]:
    value = 0
    for place, byte in enumerate(data[:9]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, data[place + 1 :]
    raise damaged("it is cut short")
