"""The model in a client's state of format version 1 or 2, whose body was range-coded.

These formats no longer change, so nothing here is shared with today's codec.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedahp_plugins.codec.entropy import damaged, inflate, read_varint
from fedahp_plugins.codec.layout import Layout
from fedahp_plugins.errors import UsageError

_ABSENT, _SAME, _VALUES, _GRID = range(4)
#: A number was coded as its class (two to an octave) and its offset in that class.
_CLASS_STARTS = np.array([0, 1, *((2 + half) << e for e in range(32) for half in (0, 1))])
_CLASS_WIDTHS = np.diff(_CLASS_STARTS)
_DIGIT, _PRIOR_WEIGHT, _SKIP = 1 << 16, 64, 255


def old_model(body: bytes | memoryview, layout: Layout) -> dict[str, Tensor]:
    """Exactly the tensors that the client held. Without the codec, it may lack the trained ones."""
    stream, tensors = _Stream(memoryview(body)), {}
    for name, slot in layout.items():
        learns = slot.role in ("trained", "buffer")
        dtype = torch.promote_types(slot.dtype, torch.float32) if learns else slot.dtype
        coding = stream.choice(4)
        if coding == _VALUES:
            tensors[name] = stream.exact(math.prod(slot.shape), dtype).reshape(slot.shape)
        elif coding == _GRID:
            tensors[name] = _on_grid(stream, slot.shape, dtype)
        elif coding == _SAME:
            raise damaged("a stored tensor builds on another")
    return tensors


def _on_grid(stream: _Stream, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A starting weight plus a whole number of steps."""
    size = math.prod(shape)
    start = stream.from_palette(size) if stream.choice(2) else stream.exact(size, dtype)
    if stream.choice(2):
        raise damaged("a stored tensor builds on another")
    step = torch.tensor(stream.choice(1 << 15), dtype=torch.int16).view(torch.bfloat16).item()
    steps = torch.from_numpy(stream.integers(size)).to(dtype)
    if len(shape) > 2:  # a kernel was stored tap by tap
        steps = steps.reshape(math.prod(shape[2:]), shape[0] * shape[1]).T
    return steps.reshape(shape).contiguous().mul_(step).add_(start.reshape(shape))


class _Stream:
    """A count of 32-bit words, the range coder's words, then raw and zstd parts."""

    def __init__(self, body: memoryview) -> None:
        try:
            import constriction
        except ImportError as error:
            raise UsageError(
                "This client state is from an earlier release, and reading it takes the package "
                "constriction. Install fedahp-plugins[migrate], or load and save the file once on "
                "a machine that has it."
            ) from error
        count, rest = read_varint(body)
        words = np.frombuffer(rest, "<u4", count).astype(np.uint32)
        self._decode = constriction.stream.queue.RangeDecoder(words).decode
        self._models, self._parts = constriction.stream.model, rest[4 * count :]
        lengths = np.array([0.3, *(1 / (n + 4) / 3 for n in range(40))])
        self._bit_lengths = self._models.Categorical(lengths, perfect=False)

    def choice(self, among: int) -> int:
        return int(self._decode(self._models.Uniform(among)))

    def exact(self, size: int, dtype: torch.dtype) -> Tensor:
        bits = torch.from_numpy(self._raw(size, f"<i{dtype.itemsize}"))
        return bits != 0 if dtype == torch.bool else bits.view(dtype)

    def from_palette(self, size: int) -> Tensor:
        palette = self._raw(min(self._number(), 1 << 16), "<i2")
        indices = self._raw(size, "u1" if len(palette) <= 256 else "<u2")
        return torch.from_numpy(palette.take(indices)).view(torch.bfloat16)

    def integers(self, size: int) -> NDArray[Any]:
        if mode := self.choice(4):
            return self._raw(size, f"<i{1 << mode - 1}")
        array = np.zeros(size, np.int64)
        positions, bulk = self._positions(size)
        count = len(positions)
        if not count:
            return array
        large, sizes = np.full(count, not bulk or bool(self.choice(2))), np.ones(count, np.int64)
        if bulk:
            large[self._positions(count)[0]] ^= True
        sizes[large] += bulk
        if level := self._number():
            sizes[large] += self._numbers(int(large.sum()), (level - 0.5) * (level - 0.5) / 16)
        if bulk:
            negative = np.unpackbits(self._raw(-(-count // 8), "u1"), count=count)
        else:
            negative = self._decode(self._models.Uniform(2), count)
        array[positions] = np.where(negative, -sizes, sizes)
        return array

    def _number(self) -> int:
        length = int(self._decode(self._bit_lengths))
        value = 1 << length >> 1
        for shift in range(0, length - 1, 16):
            value += self.choice(1 << min(length - 1 - shift, 16)) << shift
        return value

    def _raw(self, size: int, kind: str) -> NDArray[Any]:
        dtype, compressed = np.dtype(kind), self._number()
        stored = compressed or size * dtype.itemsize
        part, self._parts = self._parts[:stored], self._parts[stored:]
        if not compressed:
            return np.frombuffer(part, dtype, size).copy()
        planes = np.frombuffer(inflate(part, size * dtype.itemsize), np.uint8)
        return planes.reshape(dtype.itemsize, size).T.copy().view(dtype).reshape(size)

    def _positions(self, size: int) -> tuple[NDArray[np.int64], bool]:
        """And whether their gaps were stored in bulk, as bytes."""
        count = self._number()
        if count > 2 * size:
            raise damaged("a tensor has more entries than places")
        if count > size:
            steps = self._raw(count - size, "u1")
            lands = steps != _SKIP
            return np.cumsum(steps + lands, dtype=np.int64)[lands] - 1, True
        positions = np.arange(count, dtype=np.int64)
        if 0 < count < size:
            positions += np.cumsum(self._numbers(count, (size - count) / count))
        return positions, False

    def _numbers(self, count: int, mean: float) -> NDArray[np.int64]:
        """The classes' model starts as a geometric one, and learns from ever longer parts."""
        ratio = power = mean / (1 + mean)
        tails = [1.0, ratio]
        for _ in range(len(_CLASS_WIDTHS) // 2):
            tails += [power * power, power * power * power]
            power *= power
        weights = _PRIOR_WEIGHT * (-np.diff(tails) + 1e-4)
        classes, start, end = np.empty(count, np.int32), 0, 2 * _PRIOR_WEIGHT
        while start < count:
            part = classes[start:end]
            part[:] = self._decode(self._models.Categorical(weights, perfect=False), len(part))
            weights = weights + np.bincount(part, minlength=len(weights))
            start, end = end, 8 * end
        values: NDArray[np.int64] = _CLASS_STARTS[classes]
        for scale in 1, _DIGIT:
            wide = np.flatnonzero(_CLASS_WIDTHS[classes] > scale)
            radices = np.minimum(_CLASS_WIDTHS[classes[wide]] // scale, _DIGIT).astype(np.int32)
            if len(wide):
                values[wide] += self._decode(self._models.Uniform(), radices) * np.int64(scale)
        return values
