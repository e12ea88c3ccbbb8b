"""An upload's small tensors, rotated and rounded together: alone, each would be mostly header.

Each is first divided by the size of the error that it may have. One white noise then suits all,
however far apart their scales are.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedahp_plugins.codec.entropy import Reader, Writer, damaged
from fedahp_plugins.codec.numbers import Ints
from fedahp_plugins.codec.rotated import Rotations, read_vector, write_vector
from fedahp_plugins.codec.tensors import SMALL, coprime_from, typical_size

_SCALES_PER_OCTAVE = 4
#: Mixing fine tensors with coarse ones wastes bits. A new group is worth this many, and this share.
_GROUP_BITS, _GROUP_SHARE = 96, 0.02


def can_pool(tensor: Tensor) -> bool:
    """A matrix with zeros may have whole rows or columns of them, which are cheaper to name."""
    size = tensor.numel()
    return 0 < size <= SMALL and (size in tensor.shape or int(tensor.count_nonzero()) == size)


def write_pool(
    writer: Writer, tensors: Sequence[Tensor], noises: Sequence[float], rotations: Rotations
) -> None:
    """Add about its `noise` times its energy to each tensor, as error. Zeros stay zero."""
    if not tensors:
        return
    flat = np.concatenate([tensor.cpu().numpy().ravel() for tensor in tensors], dtype=np.float64)
    writer.flags(live := flat != 0)
    owners = _owners([tensor.numel() for tensor in tensors], live)
    counts = np.bincount(owners, minlength=len(tensors))
    left = counts > 0
    errors = [typical_size(t) * math.sqrt(n) for t, n in zip(tensors, noises, strict=True)]
    octaves = np.log2(np.maximum(errors, 1e-300)[left])
    exponents = np.rint(_SCALES_PER_OCTAVE * octaves).astype(np.int64)
    _write_exponents(writer, exponents)
    scaled = flat[live] / _scales(exponents, counts[left])
    for members, noise in _groups(counts.tolist(), noises):
        chosen = np.zeros(len(tensors), bool)
        chosen[members] = True
        writer.flags(chosen[left])
        left &= ~chosen
        write_vector(writer, torch.from_numpy(scaled[_mixed(chosen[owners])]), noise, rotations)


def read_pool(reader: Reader, sizes: Sequence[int], rotations: Rotations) -> list[Tensor]:
    """Flat, and in single precision."""
    if not sizes:
        return []
    live = reader.flags(sum(sizes))
    owners = _owners(sizes, live)
    counts = np.bincount(owners, minlength=len(sizes))
    left, scaled = counts > 0, np.empty(len(owners))
    scales = _scales(_read_exponents(reader, int(left.sum())), counts[left])
    while left.any():
        chosen = left.copy()
        chosen[left] = reader.flags(int(left.sum()))
        if not chosen.any():
            raise damaged("a group of tensors is empty")
        left &= ~chosen
        places = _mixed(chosen[owners])
        scaled[places] = read_vector(reader, len(places), rotations).numpy()
    flat = np.zeros(len(live), np.float32)
    with np.errstate(all="ignore"):  # the caller refuses what is not finite
        flat[live] = scaled * scales
    return [torch.from_numpy(flat[a:b]) for a, b in pairwise(accumulate(sizes, initial=0))]


def _owners(sizes: Sequence[int], live: NDArray[np.bool_]) -> Ints:
    return np.arange(len(sizes)).repeat(sizes)[live]


def _scales(exponents: Ints, counts: Ints) -> NDArray[np.float64]:
    scales: NDArray[np.float64] = np.exp2(np.minimum(exponents / _SCALES_PER_OCTAVE, 1000))
    return scales.repeat(counts)


def _write_exponents(writer: Writer, exponents: Ints) -> None:
    if len(exponents):
        middle = int(np.sort(exponents)[len(exponents) // 2])
        writer.choice(middle + 4096, 8192)
        writer.integers(exponents - middle)


def _read_exponents(reader: Reader, count: int) -> Ints:
    middle = reader.choice(8192) - 4096 if count else 0
    return reader.integers(count).astype(np.int64) + middle if count else np.empty(0, np.int64)


def _mixed(chosen: NDArray[np.bool_]) -> Ints:
    """These places, ordered so that each block gets its share of each tensor, and so one noise."""
    places = chosen.nonzero()[0]
    stride = coprime_from(round(0.618 * len(places)), len(places))
    return places[np.arange(len(places)) * stride % len(places)]


def _groups(counts: Sequence[int], noises: Sequence[float]) -> Iterator[tuple[list[int], float]]:
    """The tensors of like noise, and the noise that they have as one vector."""
    members: list[int] = []
    size, energy, apart = 0, 0.0, 0.0
    for index in sorted(filter(counts.__getitem__, range(len(counts))), key=noises.__getitem__):
        count = counts[index]
        own = count / max(noises[index], 1e-12)
        allowed = _GROUP_BITS + (1 + _GROUP_SHARE) * (apart + _bits(count, own))
        if _bits(size + count, energy + own) > allowed:
            yield members, size / energy
            members, size, energy, apart = [], 0, 0.0, 0.0
        members.append(index)
        size, energy, apart = size + count, energy + own, apart + _bits(count, own)
    if members:
        yield members, size / energy


def _bits(size: int, energy: float) -> float:
    """For a Gaussian vector, with an error of 1 in each entry."""
    return size / 2 * math.log2(1 + energy / size)
