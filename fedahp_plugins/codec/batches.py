"""Lists of tensors in a coded stream. The small ones are joined, which saves headers and time."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedahp_plugins.codec.bits import transposed
from fedahp_plugins.codec.entropy import Reader, Writer
from fedahp_plugins.codec.numbers import Ints
from fedahp_plugins.codec.packing import BITS
from fedahp_plugins.codec.tensors import (
    SMALL,
    Quantised,
    code_of_step,
    narrow,
    read_exact,
    read_step,
    step_of_code,
    write_exact,
    write_step,
)

Shape = tuple[int, ...]


class Prior(NamedTuple):
    """What the reader knows of a quantised tensor."""

    step: float
    #: From the new step, the integers that the tensor is likely to have on it.
    guess: Callable[[float], Tensor]


def write_values(
    writer: Writer,
    tensors: Sequence[Tensor],
    compress: bool = True,
    rounded: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> None:
    """Exactly, or as `rounded` makes them."""
    for batch in _batches([t.numel() for t in tensors], [t.dtype for t in tensors]):
        parts = [tensors[index].reshape(-1) for index in batch]
        write_exact(writer, rounded(torch.cat(parts) if len(parts) > 1 else parts[0]), compress)


def read_values(
    reader: Reader, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]
) -> list[Tensor]:
    sizes = [math.prod(shape) for shape in shapes]
    tensors: dict[int, Tensor] = {}
    for batch in _batches(sizes, dtypes):
        lengths = [sizes[index] for index in batch]
        parts = read_exact(reader, dtypes[batch[0]], (sum(lengths),)).split(lengths)
        tensors |= {i: part.view(shapes[i]) for i, part in zip(batch, parts, strict=True)}
    return [tensors[index] for index in range(len(shapes))]


def write_quantised(
    writer: Writer, tensors: Sequence[Quantised], priors: Sequence[Prior | None] = ()
) -> None:
    """Where the reader has a prior, only the difference from it travels."""
    priors, changes = priors or [None] * len(tensors), []
    for tensor, prior in zip(tensors, priors, strict=True):
        if prior:
            changes.append(code_of_step(tensor.step) - code_of_step(prior.step))
        else:
            write_step(writer, tensor.step)
    if changes:
        writer.integers(np.array(changes))
    for batch in _batches([t.integers.numel() for t in tensors], [not p for p in priors]):
        flat = _joined([tensors[index].integers for index in batch])
        base = _guessed([(priors[index], tensors[index].step) for index in batch])
        writer.integers(flat if base is None else flat - base, base)


def read_quantised(
    reader: Reader, shapes: Sequence[Shape], priors: Sequence[Prior | None] = ()
) -> list[Quantised]:
    priors = priors or [None] * len(shapes)
    steps = [prior.step if prior else read_step(reader) for prior in priors]
    if known := [index for index, prior in enumerate(priors) if prior]:
        for index, change in zip(known, reader.integers(len(known)).tolist(), strict=True):
            steps[index] = step_of_code(code_of_step(steps[index]) + change)
    sizes, tensors = [math.prod(shape) for shape in shapes], {}
    for batch in _batches(sizes, [not prior for prior in priors]):
        edges = list(accumulate((sizes[index] for index in batch), initial=0))
        base = _guessed([(priors[index], steps[index]) for index in batch])
        read = narrow(torch.from_numpy(reader.integers(edges[-1], base)))
        flat = (read if base is None else narrow(read + torch.from_numpy(base))).numpy()
        for index, (start, end) in zip(batch, pairwise(edges), strict=True):
            tensors[index] = Quantised(steps[index], _shaped(flat[start:end], shapes[index]))
    return [tensors[index] for index in range(len(shapes))]


def store_quantised(writer: Writer, tensors: Sequence[Quantised]) -> None:
    """For state that does not travel: longer than `write_quantised`, and several times faster."""
    fields = [(code_of_step(t.step), t.integers.itemsize) for t in tensors]
    writer.raw(np.array(fields, "<u2"), compress=False)
    write_values(writer, [tensor.integers for tensor in tensors])


def restore_quantised(reader: Reader, shapes: Sequence[Shape]) -> list[Quantised]:
    codes, widths = reader.raw(2 * len(shapes), np.dtype("<u2")).reshape(-1, 2).T.tolist()
    tensors = read_values(reader, shapes, [BITS[width] for width in widths])
    return [Quantised(step_of_code(code), t) for code, t in zip(codes, tensors, strict=True)]


def _batches(sizes: Sequence[int], kinds: Sequence[Hashable]) -> Iterator[list[int]]:
    """Each large tensor alone, and then the small ones of each kind."""
    small: dict[Hashable, list[int]] = {}
    for index, (size, kind) in enumerate(zip(sizes, kinds, strict=True)):
        if size > SMALL:
            yield [index]
        else:
            small.setdefault(kind, []).append(index)
    yield from small.values()


def _guessed(priors: Sequence[tuple[Prior | None, float]]) -> Ints | None:
    guesses = [prior.guess(step) for prior, step in priors if prior]
    return _joined(guesses) if guesses else None


def _joined(tensors: Sequence[Tensor]) -> Ints:
    """Tap by tap: a kernel's taps differ most in how much they learn; apart, gaps are regular."""
    arrays = [tensor.cpu().numpy() for tensor in tensors]
    parts = [(transposed(a.reshape(_by_tap(a.shape))) if a.ndim > 2 else a).ravel() for a in arrays]
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _shaped(flat: NDArray[Any], shape: Shape) -> Tensor:
    ordered = transposed(flat.reshape(_by_tap(shape)[::-1])) if len(shape) > 2 else flat
    return torch.from_numpy(ordered.reshape(shape))


def _by_tap(shape: Shape) -> Shape:
    return shape[0] * shape[1], math.prod(shape[2:])
