"""Lossless coding of integer arrays, mostly zeros, in one range-coded stream.

Only the non-zeros are coded: the gap before each, its size and its sign. Long lists of gaps, dense
arrays and raw tensors go to zstd instead, which is far faster for each symbol.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import constriction
import numpy as np
import zstandard
from numpy.typing import NDArray

from fedahp_plugins.codec.numbers import Ints, read_numbers, write_numbers
from fedahp_plugins.errors import MessageError

_models = constriction.stream.model

_uniform = lru_cache(maxsize=64)(_models.Uniform)
#: Many counts are zero, and small ones are commoner than large.
_BIT_LENGTHS = _models.Categorical(
    np.array([0.3, *(1 / (n + 4) / 3 for n in range(40))]), perfect=False
)
_DENSE_FROM_SIZE, _DENSE_FROM_SHARE = 1 << 15, 0.5
#: This many gaps repay zstd's tables. Each is then a byte, after any that stand for `_SKIP` zeros.
_BULK_FROM, _SKIP = 1 << 13, 255


@dataclass(frozen=True, eq=False)
class Sparse:
    """The non-zeros of a flat integer array, by ascending position."""

    size: int
    positions: Ints
    values: Ints

    @classmethod
    def of(cls, array: Ints) -> Sparse:
        positions = np.flatnonzero(array != 0)
        return cls(array.size, positions, array.ravel()[positions])

    def dense(self) -> Ints:
        array = np.zeros(self.size, self.values.dtype)
        array[self.positions] = self.values
        return array


def damaged(reason: str) -> MessageError:
    return MessageError(f"The message is damaged: {reason}. Drop it, and send a new one.")


class Writer:
    """Collects numbers, arrays and raw bytes. `Reader` must ask for them in the same order."""

    def __init__(self, hurry: bool = False) -> None:
        """With `hurry`, large arrays go to zstd however sparse: for state that does not travel."""
        self._dense_from = 0 if hurry else _DENSE_FROM_SHARE
        self._coder = constriction.stream.queue.RangeEncoder()
        self._blobs: list[bytes] = []

    def choice(self, value: int, among: int) -> None:
        self._coder.encode(int(value), _uniform(among))

    def number(self, value: int) -> None:
        """A non-negative number below 2**40; smaller ones are cheaper."""
        length = int(value).bit_length()
        self._coder.encode(length, _BIT_LENGTHS)
        for shift in range(0, length - 1, 16):
            among = 1 << min(length - 1 - shift, 16)
            self.choice((value >> shift) % among, among)

    def raw(self, array: NDArray[Any], compress: bool = True) -> None:
        """Exact values. To compress them, like bytes are put together: exponents repeat."""
        data = array.tobytes()
        if compress:
            planes = np.frombuffer(data, np.uint8).reshape(-1, array.itemsize).T
            packed = _zstd().compress(b"".join(plane.tobytes() for plane in planes))
            compress = len(packed) < len(data)
        self.number(len(packed) if compress else 0)
        self._blobs.append(packed if compress else data)

    def flags(self, flags: NDArray[np.bool_]) -> None:
        mostly_set = 2 * int(np.count_nonzero(flags)) > flags.size
        self.choice(mostly_set, 2)
        self.positions(np.flatnonzero(flags != mostly_set), flags.size)

    def sparse(self, array: Sparse, base: Ints | None = None) -> None:
        """If the array is a change to `base`, most of it leads back to zero, which saves signs."""
        bulk = self.positions(array.positions, array.size)
        if not len(array.positions):
            return
        values, negative = array.values, array.values < 0
        if bulk:
            large = (values > 1) | (values < -1)
            self.flags(large)
            values = values[large]
        excess = np.abs(values.astype(np.int64)) - 1 - bulk
        level = int(4 * np.sqrt(excess.mean())) + 1 if excess.any() else 0
        self.number(level)
        if level:
            write_numbers(self._coder.encode, excess, _mean_of(level))
        if base is not None:
            under = base.take(array.positions)
            self.flags((negative == (under < 0)).compress(under != 0))
            negative = negative.compress(under == 0)
        if bulk:
            self.raw(np.packbits(negative), compress=False)
        else:
            self._coder.encode(negative.astype(np.int32), _uniform(2))

    def integers(self, array: Ints, base: Ints | None = None) -> None:
        """An array of any density, whose values fit in 32 bits."""
        dense = array.size >= _DENSE_FROM_SIZE and (
            np.count_nonzero(array) > self._dense_from * array.size
        )
        if not dense:
            self.choice(0, 4)
            self.sparse(Sparse.of(array), base)
            return
        reach = max(int(array.max()), -int(array.min()))
        width = 1 if reach < 1 << 7 else 2 if reach < 1 << 15 else 4
        self.choice(width.bit_length(), 4)
        self.raw(array.astype(f"<i{width}"))

    def positions(self, positions: Ints, size: int) -> bool:
        """Whether they went in bulk, which a count beyond the size tells the reader."""
        count = len(positions)
        gaps = positions.copy()
        gaps[1:] -= positions[:-1] + 1
        if count >= _BULK_FROM and 2 * count < size < _SKIP * count:
            long = np.flatnonzero(gaps >= _SKIP)
            skips, gaps[long] = np.divmod(gaps[long], _SKIP)
            steps = np.insert(gaps.astype(np.uint8), long.repeat(skips), _SKIP)
            self.number(size + len(steps))
            self.raw(steps)
            return True
        self.number(count)
        if 0 < count < size:
            write_numbers(self._coder.encode, gaps, (size - count) / count)
        return False

    def finish(self) -> bytes:
        words = self._coder.get_compressed().astype("<u4")
        return b"".join([varint(len(words)), words.tobytes(), *self._blobs])


class Reader:
    """Reads what a `Writer` wrote. The caller gives every size, so a message cannot."""

    def __init__(self, data: bytes | memoryview) -> None:
        count, rest = read_varint(memoryview(data))
        if 4 * count > len(rest):
            raise damaged("it is shorter than it says")
        words = np.frombuffer(rest, "<u4", count).astype(np.uint32)
        self._coder = constriction.stream.queue.RangeDecoder(words)
        self._blobs = rest[4 * count :]

    def choice(self, among: int) -> int:
        return int(self._decode(_uniform(among)))

    def number(self) -> int:
        length = int(self._decode(_BIT_LENGTHS))
        value = 1 << length >> 1
        for shift in range(0, length - 1, 16):
            value += self.choice(1 << min(length - 1 - shift, 16)) << shift
        return value

    def raw(self, size: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        length = size * dtype.itemsize
        compressed = self.number()
        stored = compressed or length
        packed, self._blobs = self._blobs[:stored], self._blobs[stored:]
        data = inflate(packed, length) if compressed else packed
        if len(data) != length:
            raise damaged("a tensor has the wrong size")
        if not compressed:
            return np.frombuffer(data, dtype).copy()
        planes = np.frombuffer(data, np.uint8).reshape(dtype.itemsize, size)
        return np.stack(list(planes), axis=1).view(dtype).reshape(size)

    def flags(self, size: int) -> NDArray[np.bool_]:
        mostly_set = bool(self.choice(2))
        flags = np.full(size, mostly_set)
        flags[self.positions(size)[0]] = not mostly_set
        return flags

    def sparse(self, size: int, base: Ints | None = None) -> Sparse:
        positions, bulk = self.positions(size)
        count = len(positions)
        if not count:
            return Sparse(size, positions, positions.astype(np.int8))
        large = np.flatnonzero(self.flags(count)) if bulk else np.arange(count)
        level = self.number()
        sizes = 1 + bulk + (read_numbers(self._decode, len(large), _mean_of(level)) if level else 0)
        values = np.ones(count, np.min_scalar_type(-2 * int(np.max(sizes)) - 1))
        values[large] = sizes
        if base is None:
            negative = self._signs(count, bulk)
        else:
            under = base.take(positions)
            known, unknown = np.flatnonzero(under != 0), np.flatnonzero(under == 0)
            negative = under > 0
            negative[known] ^= self.flags(len(known))
            negative[unknown] = self._signs(len(unknown), bulk)
        return Sparse(size, positions, values * (1 - 2 * negative.view(np.int8)))

    def integers(self, size: int, base: Ints | None = None) -> Ints:
        if mode := self.choice(4):
            return self.raw(size, np.dtype(f"<i{1 << mode - 1}"))
        return self.sparse(size, base).dense()

    def _signs(self, count: int, bulk: bool) -> NDArray[np.bool_]:
        if bulk:
            return np.unpackbits(self.raw(-(-count // 8), np.dtype("u1")), count=count).view(bool)
        return np.asarray(self._decode(_uniform(2), count), bool)

    def positions(self, size: int) -> tuple[Ints, bool]:
        count = self.number()
        if count > 2 * size:
            raise damaged("a tensor has more entries than places")
        if count > size:
            steps = self.raw(count - size, np.dtype("u1"))
            lands = steps != _SKIP
            positions = np.cumsum(steps + lands, dtype=np.int64)[lands] - 1
        else:
            positions = np.arange(count)
            if 0 < count < size:
                positions += np.cumsum(read_numbers(self._decode, count, (size - count) / count))
        if len(positions) and positions[-1] >= size:
            raise damaged("an entry lies outside its tensor")
        return positions, count > size

    def _decode(self, *arguments: Any) -> Any:
        try:
            return self._coder.decode(*arguments)
        except AssertionError as error:  # constriction's word for an impossible stream
            raise damaged("its coded stream is invalid") from error


def _mean_of(level: int) -> float:
    return (level - 0.5) * (level - 0.5) / 16


def _zstd() -> zstandard.ZstdCompressor:
    """Set to look for few repeats: in weights they are chance, and cost time and bytes."""
    return zstandard.ZstdCompressor(
        compression_params=zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
        )
    )


def inflate(packed: bytes | memoryview, limit: int) -> bytes:
    """Undo zstd, refusing before any allocation to give more than `limit` bytes."""
    try:
        if not 0 <= zstandard.frame_content_size(packed) <= limit:
            raise damaged("a part of it unpacks to more than it may")
        return zstandard.decompress(packed)
    except zstandard.ZstdError as error:
        raise damaged("a part of it does not unpack") from error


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
