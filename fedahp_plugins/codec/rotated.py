"""The upload quantiser: rotate at random, round coarsely, and rescale so that no bias is left.

After a rotation every coordinate is close to Gaussian, and rounding keeps only the few largest.
Which those are is chance, so the error is white noise that averages out over a cohort, and the
client needs no memory. It takes about a third fewer bits than stochastic rounding of equal noise.
The rotation and the rescaling are those of DRIVE and EDEN (Vargaftik et al., 2021 and 2022).
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from fedahp_plugins.codec.entropy import Reader, Sparse, Writer, damaged
from fedahp_plugins.codec.numbers import Ints
from fedahp_plugins.codec.tensors import (
    CHUNK,
    reach,
    read_exact,
    read_step,
    round_step,
    typical_size,
    write_exact,
    write_step,
)

_MAX_BLOCK, _MIN_BLOCK = 256, 8
#: An entry this many times the typical size is cheaper to send alone than to spread over a block.
_OUTLIER = 24
_OCTAVES = 40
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
            first, second, third = (_hadamard(block) * row for row in signs)
            self._made[block] = first @ second @ third * block**-1.5
        return self._made[block]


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
        _write_vector(writer, vector, noise, rotations)


def read_rotated(
    reader: Reader, shape: tuple[int, ...], mask: Tensor | None, rotations: Rotations
) -> Tensor:
    height = shape[0] if shape else 1
    rows, columns = (
        torch.from_numpy(reader.flags(size)) for size in (height, math.prod(shape[1:]))
    )
    live = (int(rows.sum()), int(columns.sum()))
    if mask is None:
        matrix = _read_vector(reader, math.prod(live), rotations).view(live)
    else:
        places = np.flatnonzero(_crop(_as_matrix(mask), rows, columns).numpy())
        matrix = torch.zeros(live, dtype=torch.float32)
        matrix.view(-1).numpy()[places] = _read_vector(reader, len(places), rotations).numpy()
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


def _write_vector(writer: Writer, vector: Tensor, noise: float, rotations: Rotations) -> None:
    unit = typical_size(vector) or 1.0
    rotation = rotations.for_length(len(vector)).to(vector.device)
    outliers = _outliers(vector, unit)
    writer.positions(outliers, len(vector))
    write_exact(writer, vector[torch.from_numpy(outliers)].bfloat16())

    def blocks(start: int, length: int) -> Tensor:
        """The blocks from entry `start` on, less their outliers."""
        part = (vector[start : start + length] / unit).float()
        first, last = np.searchsorted(outliers, (start, start + length))
        if first < last:
            part[torch.from_numpy(outliers[first:last] - start)] = 0
        short = -len(part) % len(rotation)
        return (pad(part, (0, short)) if short else part).view(-1, len(rotation))

    starts = range(0, len(vector), CHUNK)
    norms = torch.cat([torch.linalg.vector_norm(blocks(s, CHUNK), dim=1) for s in starts])
    norms.clamp_(min=1e-20)
    fine = noise < _FINE_LEVELS_BELOW_NOISE
    levels = (norms.max() / norms).log2().clamp(max=_OCTAVES).mul(_LEVELS_PER_OCTAVE[fine]).round()
    # A short vector may have nothing large enough to survive the rounding.
    strongest = blocks(int(norms.argmax()) * len(rotation), len(rotation))
    peak = float((strongest @ rotation.T).abs().max() / norms.max())
    step = min(step_for(noise) / math.sqrt(len(rotation)), peak / 0.51 or math.inf)
    integers = norms.new_empty(
        (len(norms), len(rotation)), dtype=torch.int8 if step > 0.01 else torch.int32
    )
    overlaps = torch.empty_like(norms)
    for start in starts:
        rows = slice(start // len(rotation), (start + CHUNK) // len(rotation))
        rotated = (blocks(start, CHUNK) @ rotation.T).div_(norms[rows, None] * step)
        integers[rows] = rounded = rotated.round()
        overlaps[rows] = torch.linalg.vecdot(rounded, rotated)
    # The gain makes the decoded vector's projection on the true one exactly right.
    overlap = float((overlaps * _scales(levels, fine) * norms).sum()) * step
    write_step(writer, round_step(unit * float(norms.square().sum()) / overlap if overlap else 0))
    writer.choice(fine, 2)
    writer.integers(np.diff(levels.int().cpu().numpy(), prepend=0))
    writer.sparse(Sparse.of(integers.cpu().numpy().ravel()))


def _outliers(vector: Tensor, unit: float) -> Ints:
    found = [
        np.flatnonzero(((part / unit).abs_() > _OUTLIER).cpu().numpy()) + number * CHUNK
        for number, part in enumerate(vector.split(CHUNK))
        if reach(part) > _OUTLIER * unit
    ]
    return np.concatenate([np.empty(0, np.int64), *found])


def _read_vector(reader: Reader, length: int, rotations: Rotations) -> Tensor:
    if not length:
        return torch.zeros(0, dtype=torch.float32)
    rotation = rotations.for_length(length)
    count = -(-length // len(rotation))
    places = torch.from_numpy(reader.positions(length)[0])
    outliers = read_exact(reader, torch.bfloat16, (len(places),))
    gain, fine = read_step(reader), bool(reader.choice(2))
    levels = torch.from_numpy(np.cumsum(reader.integers(count), dtype=np.int64))
    if levels.min() < 0:
        raise damaged("a block's scale is out of range")
    integers = reader.sparse(count * len(rotation))
    blocks, rows = map(torch.from_numpy, np.divmod(integers.positions, len(rotation)))
    # Rotating back is a weighted sum of a few rows for each block: far less work than a product.
    vector = embedding_bag(
        rows,
        rotation,
        torch.searchsorted(blocks, torch.arange(count)),
        mode="sum",
        per_sample_weights=(gain * _scales(levels, fine))[blocks]
        * torch.from_numpy(integers.values),
    ).view(-1)[:length]
    vector[places] = outliers.float()
    return vector


def _scales(levels: Tensor, fine: bool) -> Tensor:
    return torch.exp2(-levels.float() / _LEVELS_PER_OCTAVE[fine])


def step_for(noise: float) -> float:
    """The step, in standard deviations, at which rounding a Gaussian adds this much noise."""
    steps, noises = _noise_table()
    return float(np.interp(noise, noises, steps)) if noise > noises[0] else math.sqrt(12 * noise)


@cache
def _noise_table() -> tuple[list[float], list[float]]:
    steps = np.linspace(0.5, 7, 66).tolist()
    noises = []
    for step in steps:
        edges = [(level + 0.5) * step for level in range(20)]
        overlap = sum(math.exp(-edge * edge / 2) for edge in edges) * math.sqrt(2 / math.pi)
        energy = sum((2 * k + 1) * math.erfc(edge / math.sqrt(2)) for k, edge in enumerate(edges))
        noises.append(energy / overlap**2 - 1)
    return steps, noises
