"""A stream of bits, lowest first, that takes whole arrays at once."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from fedahp_plugins.errors import MessageError

Ints = NDArray[np.signedinteger[Any]]
Flags = NDArray[np.bool_]

#: A number's length takes four bits, or from this one on, five more.
_LONG_NUMBER = 16
#: No zstd frame is shorter.
_SHORTEST_FRAME = 16


def damaged(reason: str) -> MessageError:
    return MessageError(f"The message is damaged: {reason}. Drop it, and send a new one.")


class BitWriter:
    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._pending = self._pending_width = 0

    def field(self, value: int, width: int) -> None:
        self._pending |= value << self._pending_width
        self._pending_width += width
        if self._pending_width > 4096:  # each write copies what is pending
            whole, self._pending_width = divmod(self._pending_width, 8)
            self._parts.append(self._pending.to_bytes(whole + 1, "little")[:whole])
            self._pending >>= 8 * whole

    def choice(self, value: int, among: int) -> None:
        """One of `among` values, in truncated binary: the lowest may take a bit less."""
        value, among = int(value), int(among)
        if not 0 <= value < among:
            raise ValueError(f"{value} is not one of {among} choices")
        width = among.bit_length() - 1
        short = (2 << width) - among
        if value < short:
            self.field(value, width)
        else:
            self.field((value + short) >> 1 | ((value + short) & 1) << width, width + 1)

    def number(self, value: int) -> None:
        """A non-negative number below 2**40; smaller ones are cheaper, and zero takes one bit."""
        value = int(value)
        if not 0 <= value < 1 << 40:
            raise ValueError(f"{value} is not from 0 to 2**40")
        if not value:
            self.field(0, 1)
            return
        length = value.bit_length()
        self.field(2 * min(length, _LONG_NUMBER) - 1, 5)
        if length >= _LONG_NUMBER:
            self.field(length - _LONG_NUMBER, 5)
        self.field(value - (1 << length - 1), length - 1)

    def rice(self, values: list[int], order: int) -> None:
        """A short list in Rice's code: each value's high bits in unary, then `order` more."""
        code, width, low = 0, 0, (1 << order) - 1
        for value in values:
            width += value >> order
            code |= (2 * (value & low) + 1) << width
            width += order + 1
        self.field(code, width)

    def bits(self, bits: Flags) -> None:
        packed = np.packbits(bits, bitorder="little").tobytes()
        self.field(int.from_bytes(packed, "little"), len(bits))

    def unary(self, values: Ints) -> None:
        """For each value, that many zeros and a one."""
        ends = np.add.accumulate(values + 1)
        bits = np.zeros(ends[-1] + 1, bool)
        bits[ends] = True
        self.bits(bits[1:])

    def fields(self, values: Ints, widths: Ints) -> None:
        """Values of up to 32 bits, each in its own width."""
        starts = np.add.accumulate(widths)
        total = int(starts[-1])
        if not total:
            return
        starts -= widths
        # A field spills from its 32-bit word into the next at most, so every other word is clear.
        words = np.zeros((total >> 5) + 1, "<i8")
        np.add.at(words, starts >> 5, values << (starts & 31))
        even = int.from_bytes(words[::2].tobytes(), "little")
        self.field(even | int.from_bytes(words[1::2].tobytes(), "little") << 32, total)

    def raw(self, array: NDArray[Any], compress: bool = True) -> None:
        """Exact values. To compress them, like bytes are put together: exponents repeat."""
        if not array.size:
            return
        if compress and array.nbytes > _SHORTEST_FRAME:
            planes = array.ravel().view(np.uint8).reshape(-1, array.itemsize).T
            packed = self.deflate(np.ascontiguousarray(planes).data.cast("B"))
            if len(packed) < array.nbytes:
                self.blob(packed)
                return
        self.number(0)
        self._aligned(array.tobytes())

    def deflate(self, data: bytes | memoryview) -> bytes:
        return self._compressor.compress(data)

    def blob(self, data: bytes) -> None:
        """Bytes with their length. What `deflate` gave can be read as `raw`, too."""
        self.number(len(data))
        self._aligned(data)

    def finish(self) -> bytes:
        self._aligned(b"")
        return b"".join(self._parts)

    def _aligned(self, data: bytes) -> None:
        self._parts += self._pending.to_bytes(self._pending_width + 7 >> 3, "little"), data
        self._pending = self._pending_width = 0

    @cached_property
    def _compressor(self) -> zstandard.ZstdCompressor:
        """Set to look for few repeats: in weights they are chance, and cost time and bytes."""
        return zstandard.ZstdCompressor(
            compression_params=zstandard.ZstdCompressionParameters(
                strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
            )
        )


class BitReader:
    """Reads what a `BitWriter` wrote. The caller gives every size, so a message cannot."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._data, self._position, self._end = memoryview(data), 0, 8 * len(data)

    def field(self, width: int) -> int:
        start = self._position  # as `_take`, which would add a third to the commonest call
        self._position = end = start + width
        if end > self._end:
            raise damaged("it is cut short")
        word = int.from_bytes(self._data[start >> 3 : end + 7 >> 3], "little")
        return word >> (start & 7) & (1 << width) - 1

    def choice(self, among: int) -> int:
        among = int(among)
        width = among.bit_length() - 1
        short, value = (2 << width) - among, self.field(width)
        return value if value < short else 2 * value + self.field(1) - short

    def number(self) -> int:
        if not self.field(1):
            return 0
        length = self.field(4) + 1
        if length == _LONG_NUMBER:
            length += self.field(5)
        return 1 << length - 1 | self.field(length - 1)

    def rice(self, count: int, order: int) -> list[int]:
        """Of values whose mean is at most 4 * 2**order."""
        start, values, low = self._position, [], (1 << order) - 1
        window = min(count * (order + 5), self._end - start)
        code = self.field(window) | 1 << window  # the top bit shows how much is left
        for _ in range(count):
            high = (code & -code).bit_length()
            code >>= high
            values.append(high - 1 << order | code & low)
            code >>= order
        if not code:
            raise damaged("a list of numbers is cut short")
        self._position -= code.bit_length() - 1
        return values

    def bits(self, count: int) -> Flags:
        shift = self._position & 7
        packed = np.frombuffer(self._take(count), np.uint8)
        return np.unpackbits(packed, bitorder="little")[shift : shift + count].view(bool)

    def unary(self, count: int, limit: int) -> Ints:
        """`count` values, which are all below `limit`."""
        start, window = self._position, 3 * count + 64
        while True:
            ends = self.bits(min(window, self._end - start)).nonzero()[0][:count]
            if len(ends) == count:
                break
            if window >= min(limit * count, self._end - start):
                raise damaged("a list of numbers is cut short")
            self._position, window = start, 2 * window
        self._position = start + int(ends[-1]) + 1
        values = ends - 1
        values[1:] -= ends[:-1]
        values[0] += 1
        return values

    def fields(self, widths: Ints) -> Ints:
        starts = np.add.accumulate(widths)
        shift, data = self._position & 7, bytes(self._take(int(starts[-1])))
        starts += shift
        starts -= widths
        words = np.ndarray(len(data) + 1, "<i8", data + bytes(8), strides=(1,))  # one at each byte
        values: Ints = words[starts >> 3] >> (starts & 7)
        values &= ~(-1 << widths)
        return values

    def raw(self, size: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        if not size:
            return np.empty(0, dtype)
        length, compressed = size * dtype.itemsize, self.number()
        self._position += -self._position % 8
        stored = self._take(8 * (compressed or length))
        if not compressed:
            return np.frombuffer(stored, dtype).copy()
        data = inflate(stored, length)
        if len(data) != length:
            raise damaged("a tensor has the wrong size")
        planes = np.frombuffer(data, np.uint8).reshape(dtype.itemsize, size)
        return transposed(planes).view(dtype).reshape(size)

    def blob(self) -> memoryview:
        length = self.number()
        self._position += -self._position % 8
        return self._take(8 * length)

    def _take(self, width: int) -> memoryview:
        """The bytes that the next `width` bits lie in."""
        start = self._position
        self._position = end = start + width
        if end > self._end:
            raise damaged("it is cut short")
        return self._data[start >> 3 : end + 7 >> 3]


def transposed(matrix: NDArray[Any]) -> NDArray[Any]:
    """A copy. Of few long rows, numpy's own would go by the short side, and take thrice as long."""
    if 0 < 32 * len(matrix) < matrix.shape[1]:
        return np.stack(list(matrix), axis=1)
    return matrix.T.copy()


def inflate(packed: bytes | memoryview, limit: int) -> bytes:
    """Undo zstd, refusing before any allocation to give more than `limit` bytes."""
    try:
        if not 0 <= zstandard.frame_content_size(packed) <= limit:
            raise damaged("a part of it unpacks to more than it may")
        return zstandard.decompress(packed)
    except zstandard.ZstdError as error:
        raise damaged("a part of it does not unpack") from error
