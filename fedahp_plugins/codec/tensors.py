"""Tensors in a coded stream: exact, from a palette, or as integers times a step."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedahp_plugins.codec.entropy import Reader, Writer, damaged
from fedahp_plugins.codec.numbers import Ints
from fedahp_plugins.codec.packing import bits_dtype, from_bits, to_bits

#: Large tensors are worked on in parts of this size, so that temporaries stay small.
CHUNK = 1 << 18
_SAMPLE_SIZE = 4096
_BUFFER_BITS_DROPPED = 8
#: From a step, the integers that a tensor is likely to have on it.
Guess = Callable[[float], Tensor]


@dataclass(frozen=True, eq=False)
class Quantised:
    """`step * integers`. The step must come from `round_step`, since 16 bits of it travel."""

    step: float
    integers: Tensor

    def values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.integers.to(dtype, copy=True).mul_(self.step)


def round_step(step: float) -> float:
    """The nearest number that a bfloat16 holds."""
    return torch.tensor(step, dtype=torch.float64).clamp(max=1e38).bfloat16().item()


def write_step(writer: Writer, step: float) -> None:
    writer.choice(int(torch.tensor(step, dtype=torch.bfloat16).view(torch.int16)), 1 << 15)


def read_step(reader: Reader) -> float:
    step = torch.tensor(reader.choice(1 << 15), dtype=torch.int16).view(torch.bfloat16).item()
    if not math.isfinite(step):
        raise damaged("a step is not finite")
    return step


def write_quantised(writer: Writer, tensor: Quantised, guess: Guess | None = None) -> None:
    """With a `guess` that the reader has too, only the difference from it travels."""
    write_step(writer, tensor.step)
    if guess is None:
        writer.integers(_taps_first(tensor.integers))
    else:
        base = guess(tensor.step)
        writer.integers(_taps_first(tensor.integers - base), _taps_first(base))


def read_quantised(reader: Reader, shape: tuple[int, ...], guess: Guess | None = None) -> Quantised:
    step = read_step(reader)
    base = None if guess is None else guess(step)
    order = None if base is None else _taps_first(base)
    flat = narrow(torch.from_numpy(reader.integers(math.prod(shape), order)))
    if len(shape) > 2:
        flat = flat.reshape(math.prod(shape[2:]), shape[0] * shape[1]).T
    integers = flat.reshape(shape).contiguous()
    return Quantised(step, integers if base is None else narrow(integers + base))


def _taps_first(tensor: Tensor) -> Ints:
    """A kernel's taps differ most in how much they learn; apart, each has regular gaps."""
    ordered = tensor.flatten(2).flatten(0, 1).T if tensor.dim() > 2 else tensor
    return ordered.cpu().numpy().ravel()


def narrow(integers: Tensor) -> Tensor:
    """Whole numbers in a small type that also holds the difference of any two."""
    largest = reach(integers)
    return integers.to(
        torch.int8 if largest < 64 else torch.int16 if largest < 16384 else torch.int32
    )


def reach(tensor: Tensor) -> float:
    """The largest absolute value, in one pass; NaN if there is one."""
    low, high = torch.aminmax(tensor) if tensor.numel() else (0, 0)
    return max(-float(low), float(high))


def write_exact(writer: Writer, tensor: Tensor, compress: bool = True) -> None:
    writer.raw(to_bits(tensor), compress)


def read_exact(reader: Reader, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    count = math.prod(shape) * (1 + dtype.is_complex)
    return from_bits(reader.raw(count, bits_dtype(dtype)), dtype, shape)


def write_palette(writer: Writer, tensor: Tensor) -> None:
    """A bfloat16 tensor with few distinct values, losslessly: the values, then which is where."""
    bits = to_bits(tensor).view(np.uint16)
    present = np.zeros(1 << 16, bool)
    present[bits] = True
    palette = np.flatnonzero(present)
    lookup = np.zeros(1 << 16, np.uint8 if len(palette) <= 256 else np.uint16)
    lookup[palette] = np.arange(len(palette))
    writer.number(len(palette))
    writer.raw(palette.astype("<u2"))
    writer.raw(lookup.take(bits))


def read_palette(reader: Reader, shape: tuple[int, ...]) -> Tensor:
    count = reader.number()
    if count > 1 << 16:
        raise damaged("a palette is too long")
    palette = reader.raw(count, np.dtype("<i2"))
    indices = reader.raw(math.prod(shape), np.dtype("u1" if count <= 256 else "<u2"))
    return from_bits(palette.take(indices), torch.bfloat16, shape)


def round_buffer(tensor: Tensor) -> Tensor:
    """Drop a float32's last byte. The error is relative, under 2**-16, so variances stay sound."""
    if tensor.dtype != torch.float32:
        return tensor
    half = 1 << _BUFFER_BITS_DROPPED - 1
    rounded = ((tensor.view(torch.int32) + half) & -2 * half).view(torch.float32)
    return torch.where(rounded.isfinite(), rounded, tensor)


def sample(tensor: Tensor) -> Tensor:
    """A few thousand entries, the same ones on any machine."""
    flat = tensor.reshape(-1)
    stride = max(1, len(flat) // _SAMPLE_SIZE)
    while math.gcd(stride, len(flat) or 1) > 1:  # else it would keep to a few columns or taps
        stride += 1
    return flat[::stride]


def typical_size(tensor: Tensor) -> float:
    """The RMS of the non-zero entries, with outliers held back."""
    sizes = sample(tensor)
    if sizes.count_nonzero() < 64:
        sizes = tensor.reshape(-1)
    values = sizes[sizes != 0].abs().double().cpu().numpy()
    if not len(values):
        return 0.0
    rank = int(0.9 * (len(values) - 1))
    return float(
        np.sqrt(np.square(np.minimum(values, 8 * np.partition(values, rank)[rank])).mean())
    )
