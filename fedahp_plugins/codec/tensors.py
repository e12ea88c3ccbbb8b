"""Exact tensors in a coded stream, whole numbers of steps, and measures of a tensor's size."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedahp_plugins.codec.entropy import Reader, Writer, damaged
from fedahp_plugins.codec.layout import as_type
from fedahp_plugins.codec.packing import bits_dtype, from_bits, to_bits

#: Large tensors are worked on in parts of this size, so that temporaries stay small.
CHUNK = 1 << 18
#: Parts of this size stay in the processor's cache from one simple operation to the next.
IN_CACHE = 1 << 16
#: This leaves room for squares, so that no sum overflows.
MAX_VALUE = 1e18
#: Tensors up to this size are coded together.
SMALL = 2048
_SAMPLE_SIZE = 4096
_BUFFER_BITS_DROPPED = 8
_INFINITE_STEP = 0x7F80


@dataclass(frozen=True, eq=False)
class Quantised:
    """`step * integers`. The step must come from `round_step`, since 16 bits of it travel."""

    step: float
    integers: Tensor

    @cached_property
    def reach(self) -> float:
        return reach(self.integers)

    def values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.integers.to(dtype, copy=True).mul_(self.step)


def round_step(step: float) -> float:
    """The nearest number that a bfloat16 holds."""
    return step_of_code(code_of_step(step))


def code_of_step(step: float) -> int:
    """Its bits as a bfloat16."""
    bits: int = struct.unpack("<I", struct.pack("<f", min(abs(step), 1e38)))[0]
    return bits + 0x7FFF + (bits >> 16 & 1) >> 16


def step_of_code(code: int) -> float:
    if not 0 <= code < _INFINITE_STEP:
        raise damaged("a step is not finite")
    step: float = struct.unpack("<f", struct.pack("<I", code << 16))[0]
    return step


def write_step(writer: Writer, step: float) -> None:
    writer.choice(code_of_step(step), 1 << 15)


def read_step(reader: Reader) -> float:
    return step_of_code(reader.choice(1 << 15))


def narrow(integers: Tensor) -> Tensor:
    return as_type(integers, narrow_type(reach(integers)))


def narrow_type(largest: float) -> torch.dtype:
    """A small type for whole numbers that also holds the difference of any two."""
    return torch.int8 if largest < 64 else torch.int16 if largest < 16384 else torch.int32


def reach(tensor: Tensor) -> float:
    """The largest absolute value, in one pass; NaN if there is one."""
    if not tensor.numel():
        return 0.0
    low, high = torch.aminmax(tensor)
    return float(max(-low.item(), high.item()))


def write_exact(writer: Writer, tensor: Tensor, compress: bool = True) -> None:
    writer.raw(to_bits(tensor), compress)


def read_exact(reader: Reader, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    count = math.prod(shape) * (1 + dtype.is_complex)
    return from_bits(reader.raw(count, bits_dtype(dtype)), dtype, shape)


def round_buffer(tensor: Tensor) -> Tensor:
    """Drop a float32's last byte. The error is relative, under 2**-16, so variances stay sound."""
    if tensor.dtype != torch.float32:
        return tensor
    half = 1 << _BUFFER_BITS_DROPPED - 1
    rounded = ((tensor.view(torch.int32) + half) & -2 * half).view(torch.float32)
    return torch.where(rounded.isfinite(), rounded, tensor)


def coprime_from(number: int, size: int) -> int:
    """As a stride, one that shares a factor with the size would keep to a few columns or taps."""
    while math.gcd(number, size or 1) > 1:
        number += 1
    return number


def sample(tensor: Tensor) -> Tensor:
    """A few thousand entries, the same ones on any machine."""
    stride = sample_stride(tensor.numel())
    return tensor.flatten()[::stride] if stride > 1 else tensor.flatten()


def sample_stride(size: int) -> int:
    return coprime_from(size // _SAMPLE_SIZE or 1, size)


def typical_size(tensor: Tensor) -> float:
    """The RMS of the non-zero entries, with outliers held back."""
    values = (tensor if tensor.numel() <= _SAMPLE_SIZE else sample(tensor)).cpu().numpy()
    if values.size < tensor.numel() and np.count_nonzero(values) < 64:
        values = tensor.cpu().numpy()
    sizes = np.abs(values[values != 0]).astype(np.float64)
    if not len(sizes):
        return 0.0
    sizes.partition(rank := int(0.9 * (len(sizes) - 1)))
    np.minimum(sizes, 8 * sizes[rank], out=sizes)
    return math.sqrt(sizes.dot(sizes) / len(sizes))
