"""The upload quantiser: rotate at random, round coarsely, and rescale so that no bias is left.

After a rotation every coordinate is close to Gaussian, and rounding keeps only the few largest.
Which those are is chance, so the error is white noise that averages out over a cohort, and the
client needs no memory. It takes about a third fewer bits than stochastic rounding of equal noise.
The rotation and the rescaling are those of DRIVE and EDEN (Vargaftik et al., 2021 and 2022).
"""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from fedahp_plugins.codec.entropy import Reader, Sparse, Writer, damaged
from fedahp_plugins.codec.numbers import Ints
from fedahp_plugins.codec.tensors import (
    CHUNK,
    reach,
    read_exact,
    read_step,
    typical_size,
    write_exact,
    write_step,
)

_MAX_BLOCK, _MIN_BLOCK = 256, 8
#: An entry this many times the typical size is cheaper to send alone than to spread over a block.
_OUTLIER = 24
_OCTAVES = 40
#: From these shares of non-zeros on, zstd is as short as our codes, and a product is faster.
_DENSE_FROM_SHARE, _PRODUCT_FROM_SHARE = 0.62, 0.3
_LEVELS_PER_OCTAVE = (2, 32)
_FINE_LEVELS_BELOW_NOISE = 0.3


class Rotations:
    """One message's random orthogonal matrices, which both sides make from its seed."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._made: dict[int, Tensor] = {}

    def for_length(self, length: int) -> Tensor:
        block = min(_MAX_BLOCK, max(_MIN_BLOCK, 1 << (length // 4).bit_length() >> 1))
        if block not in self._made:
            bits = np.random.PCG64([self._seed, block]).random_raw(3 * block) & np.uint64(1)
            signs = torch.from_numpy(1 - 2 * bits.astype(np.float32)).view(3, block)
            # One Hadamard stage would turn a lone spike into equal values, all rounded to zero.
            matrix = _hadamard(block) * signs[2]
            for row in signs[1], signs[0]:
                matrix = _transformed(matrix.mul_(row[:, None]))
            self._made[block] = matrix.mul_(block**-1.5)
        return self._made[block]


def _transformed(matrix: Tensor) -> Tensor:
    """Hadamard's matrix times this one, by way of its two small Kronecker factors."""
    inner, size = min(len(matrix), 16), len(matrix)
    half_done = _hadamard(inner) @ matrix.view(-1, inner, size)
    return (_hadamard(size // inner) @ half_done.view(-1, inner * size)).view(size, size)


@cache
def _hadamard(size: int) -> Tensor:
    if size == 1:
        return torch.ones(1, 1, dtype=torch.float32)
    return torch.kron(torch.tensor([[1, 1], [1, -1]], dtype=torch.float32), _hadamard(size // 2))


def write_rotated(
    writer: Writer, delta: Tensor, mask: Tensor | None, noise: float, rotations: Rotations
) -> None:
    """Code `delta` where `mask` is set, adding about `noise` times its energy as error."""
    matrix = _as_matrix(delta)
    # Rows and columns that training never touched stay exactly zero, and cost next to nothing.
    rows, columns = _live(matrix, 1), _live(matrix, 0)
    for live in rows, columns:
        writer.flags(live.cpu().numpy())
    vector = _crop(matrix, rows, columns).reshape(-1)
    if mask is not None:
        vector = _compact(vector, _crop(_as_matrix(mask).to(delta.device), rows, columns))
    if len(vector):
        write_vector(writer, vector, noise, rotations)


def read_rotated(
    reader: Reader, shape: tuple[int, ...], mask: Tensor | None, rotations: Rotations
) -> Tensor:
    height = shape[0] if shape else 1
    rows, columns = (
        torch.from_numpy(reader.flags(size)) for size in (height, math.prod(shape[1:]))
    )
    live = (int(rows.sum()), int(columns.sum()))
    if mask is None:
        matrix = read_vector(reader, math.prod(live), rotations).view(live)
    else:
        places = np.flatnonzero(_crop(_as_matrix(mask), rows, columns).numpy())
        matrix = torch.zeros(live, dtype=torch.float32)
        matrix.view(-1).numpy()[places] = read_vector(reader, len(places), rotations).numpy()
    for dim, keep in (1, columns), (0, rows):
        if not keep.all():
            grown = (len(keep), matrix.shape[1]) if dim == 0 else (len(matrix), len(keep))
            matrix = matrix.new_zeros(grown).index_copy_(dim, keep.nonzero()[:, 0], matrix)
    return matrix.reshape(shape)


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor) if tensor.dim() else 1, -1)


def _live(matrix: Tensor, dim: int) -> Tensor:
    positive = matrix.amax(dim) > 0
    return positive if positive.all() else positive | (matrix.amin(dim) < 0)


def _crop(matrix: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    for dim, keep in (0, rows), (1, columns):
        if not keep.all():
            matrix = matrix.index_select(dim, keep.nonzero()[:, 0])
    return matrix


def _compact(vector: Tensor, mask: Tensor) -> Tensor:
    if vector.is_cpu:  # several times faster than torch there
        return torch.from_numpy(vector.numpy().take(np.flatnonzero(mask.numpy())))
    return vector[mask.reshape(-1)]


def write_vector(writer: Writer, vector: Tensor, noise: float, rotations: Rotations) -> None:
    unit = typical_size(vector) or 1.0
    rotation = rotations.for_length(len(vector)).to(vector.device)
    block, starts = len(rotation), range(0, len(vector), CHUNK)
    outliers = _outliers(vector, unit)
    writer.positions(outliers, len(vector))
    if len(outliers):
        write_exact(writer, vector[torch.from_numpy(outliers)].bfloat16())

    @lru_cache(1)
    def blocks(start: int) -> Tensor:
        """Those of the chunk that starts here, less their outliers."""
        part = (vector[start : start + CHUNK] / unit).float()
        first, last = outliers.searchsorted((start, start + CHUNK))
        if first < last:
            part[torch.from_numpy(outliers[first:last] - start)] = 0
        short = -len(part) % block
        return (pad(part, (0, short)) if short else part).view(-1, block)

    lengths = torch.cat([torch.linalg.vector_norm(blocks(s), dim=1) for s in starts])
    norms = lengths.clamp_(min=1e-20).cpu().numpy().astype(np.float64)
    fine, top = noise < _FINE_LEVELS_BELOW_NOISE, int(norms.argmax())
    levels = np.rint(np.minimum(np.log2(norms[top] / norms), _OCTAVES) * _LEVELS_PER_OCTAVE[fine])
    # A short vector may have nothing large enough to survive the rounding.
    chunk, row = divmod(top, CHUNK // block)
    peak = reach(rotation @ blocks(chunk * CHUNK)[row]) / norms[top]
    step = min(step_for(noise) / math.sqrt(block), peak / 0.51 or math.inf)
    integers = np.empty((len(norms), block), np.int8 if step > 0.01 else np.int32)
    overlaps = np.empty(len(norms))
    for start in starts:
        rows = slice(start // block, (start + CHUNK) // block)
        rotated = (blocks(start) @ rotation.T).div_(lengths[rows, None] * step)
        rounded = rotated.round()
        torch.from_numpy(integers[rows]).copy_(rounded)
        overlaps[rows] = rotated.mul_(rounded).sum(1).cpu().numpy()
    # The gain makes the decoded vector's projection on the true one exactly right.
    overlap = (overlaps * _scales(levels, fine)).dot(norms) * step
    write_step(writer, unit * norms.dot(norms) / overlap if overlap else 0)
    writer.choice(fine, 2)
    levels[1:] -= levels[:-1]
    writer.integers(levels.astype(np.int32))
    writer.integers(integers, dense_from=_DENSE_FROM_SHARE)


def _outliers(vector: Tensor, unit: float) -> Ints:
    found = [
        np.flatnonzero(((part / unit).abs_() > _OUTLIER).cpu().numpy()) + start
        for start in range(0, len(vector), CHUNK)
        if reach(part := vector[start : start + CHUNK]) > _OUTLIER * unit
    ]
    return np.concatenate([np.empty(0, np.int64), *found])


def read_vector(reader: Reader, length: int, rotations: Rotations) -> Tensor:
    if not length:
        return torch.zeros(0, dtype=torch.float32)
    rotation = rotations.for_length(length)
    block, places = len(rotation), reader.positions(length)[0]
    outliers = read_exact(reader, torch.bfloat16, (len(places),)) if len(places) else None
    gain, fine = read_step(reader), bool(reader.choice(2))
    levels = reader.integers(-(-length // block)).cumsum(dtype=np.int64)
    if levels.min() < 0:
        raise damaged("a block's scale is out of range")
    blocks = _rotated_back(reader.as_written(len(levels) * block), rotation)
    scales = torch.from_numpy((gain * _scales(levels, fine)).astype(np.float32))
    vector = blocks.mul_(scales[:, None]).view(-1)[:length]
    if outliers is not None:
        vector[torch.from_numpy(places)] = outliers.float()
    return vector


def _rotated_back(integers: Ints | Sparse, rotation: Tensor) -> Tensor:
    block = len(rotation)
    if isinstance(integers, Sparse) and len(integers.values) > _PRODUCT_FROM_SHARE * integers.size:
        integers = integers.dense()
    if not isinstance(integers, Sparse):
        return torch.from_numpy(integers).view(-1, block).float() @ rotation
    # A weighted sum of a few rows for each block is then far less work.
    return embedding_bag(
        torch.from_numpy(integers.positions & block - 1),
        rotation,
        torch.from_numpy(integers.positions.searchsorted(np.arange(0, integers.size, block))),
        mode="sum",
        per_sample_weights=torch.from_numpy(integers.values.astype(np.float32)),
    )


def _scales(levels: NDArray[Any], fine: bool) -> NDArray[np.float64]:
    scales: NDArray[np.float64] = np.exp2(levels / -_LEVELS_PER_OCTAVE[fine])
    return scales


def step_for(noise: float) -> float:
    """The step, in standard deviations, at which rounding a Gaussian adds this much noise."""
    steps, noises = _noise_table()
    return float(np.interp(noise, noises, steps)) if noise > noises[0] else math.sqrt(12 * noise)


@cache
def _noise_table() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    steps = np.linspace(0.5, 7, 66).tolist()
    noises = []
    for step in steps:
        edges = [(level + 0.5) * step for level in range(20)]
        overlap = sum(math.exp(-edge * edge / 2) for edge in edges) * math.sqrt(2 / math.pi)
        energy = sum((2 * k + 1) * math.erfc(edge / math.sqrt(2)) for k, edge in enumerate(edges))
        noises.append(energy / overlap**2 - 1)
    return np.array(steps), np.array(noises)
