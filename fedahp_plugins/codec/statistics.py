"""The running means and variances of norm layers, at a few bits each.

A variance keeps so many bits of its mantissa, and a mean so many below its standard deviation. So
each channel's error is small beside its own scale, however far apart the channels are.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedahp_plugins.codec.entropy import Reader, Writer
from fedahp_plugins.codec.layout import Layout, Tensors

_MEAN, _VARIANCE = "running_mean", "running_var"
_FEWEST_BITS, _MOST_BITS, _MANTISSA = 5, 15, 23
#: A step is at most this share of the round's typical change, so that slow drifts are followed.
_OF_THE_CHANGE = 0.5
#: A smaller variance counts as this one. Norm layers add far more to it.
_LEAST_VARIANCE = 2.0**-24
_MAX_CODE = 1 << 29
Pair = tuple[str, str]
_Values = tuple[NDArray[np.float32], NDArray[np.float32]]


def pairs(layout: Layout, names: Iterable[str]) -> list[Pair]:
    """The mean and the variance of each layer that has both among `names`."""
    slots = {n: layout[n] for n in names if n.endswith((_MEAN, _VARIANCE))}
    found = [(n, n.removesuffix(_MEAN) + _VARIANCE) for n in slots if n.endswith(_MEAN)]
    return [
        (mean, variance)
        for mean, variance in found
        if variance in slots
        and all(
            slot.role == "buffer" and slot.work_dtype == torch.float32 and slot.size
            for slot in (slots[mean], slots[variance])
        )
        and slots[mean].shape == slots[variance].shape
    ]


def round_statistics(layout: Layout, new: Tensors, old: Mapping[str, Tensor]) -> Tensors:
    """Those among `new`, unless they are not finite or a variance is negative."""
    rounded: Tensors = {}
    for pair in pairs(layout, new):
        values = _values(new, pair)
        if _are_sound(values):
            bits = _bits_to_follow(values, _values(old, pair))
            if (codes := _codes(values, bits)) is not None:
                rounded |= _tensors(layout, pair, _decoded(*codes, bits))
    return rounded


def precisions(layout: Layout, tensors: Tensors) -> dict[Pair, int]:
    """The pairs that `write_statistics` can carry without loss, each with the bits that it has."""
    found = {}
    for pair in pairs(layout, tensors):
        values = _values(tensors, pair)
        if _are_sound(values):
            used = int(np.bitwise_or.reduce(values[1].view(np.int32))) | 1 << _MANTISSA
            fewest = max(_MANTISSA + 1 - (used & -used).bit_length(), _FEWEST_BITS)
            for bits in range(fewest, _MOST_BITS + 1):
                codes = _codes(values, bits)
                if codes is not None and np.array_equal(_decoded(*codes, bits), values):
                    found[pair] = bits
                    break
    return found


def write_statistics(
    writer: Writer, chosen: Mapping[Pair, int], tensors: Tensors, held: Mapping[str, Tensor]
) -> None:
    """As differences from what the reader holds of them."""
    for pair, bits in chosen.items():
        writer.choice(bits - _FEWEST_BITS, _MOST_BITS + 1 - _FEWEST_BITS)
        means, variances = _values(tensors, pair)
        old_means, old_variances = _guess(held, pair, len(means))
        writer.integers(_variance_codes(variances, bits) - _variance_codes(old_variances, bits))
        writer.integers(
            _mean_codes(means, variances, bits) - _mean_codes(old_means, variances, bits)
        )


def read_statistics(
    reader: Reader, layout: Layout, chosen: Iterable[Pair], held: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    for pair in chosen:
        bits = reader.choice(_MOST_BITS + 1 - _FEWEST_BITS) + _FEWEST_BITS
        size = layout[pair[0]].size
        old_means, old_variances = _guess(held, pair, size)
        variances = reader.integers(size) + _variance_codes(old_variances, bits)
        means = reader.integers(size) + _mean_codes(old_means, _variances(variances, bits), bits)
        yield from _tensors(layout, pair, _decoded(means, variances, bits)).items()


def _values(tensors: Mapping[str, Tensor], pair: Pair) -> _Values:
    means, variances = (tensors[name].detach().cpu().float().numpy().ravel() for name in pair)
    return means, variances


def _guess(held: Mapping[str, Tensor], pair: Pair, size: int) -> _Values:
    if all(name in held for name in pair) and _are_sound(values := _values(held, pair)):
        return values
    return np.zeros(size, np.float32), np.ones(size, np.float32)


def _tensors(layout: Layout, pair: Pair, values: _Values) -> Tensors:
    return {n: torch.from_numpy(v).view(layout[n].shape) for n, v in zip(pair, values, strict=True)}


def _are_sound(values: _Values) -> bool:
    return bool(np.abs(values).max() < 1e30 and not np.signbit(values[1]).any())


def _bits_to_follow(new: _Values, old: _Values) -> int:
    with np.errstate(all="ignore"):
        floored = np.maximum(new[1], _LEAST_VARIANCE)
        changes = np.concatenate(
            [(new[0] - old[0]) / np.sqrt(floored), (new[1] - old[1]) / floored]
        )
        step = _OF_THE_CHANGE * float(np.minimum(np.abs(changes), 1).mean())
    return (
        min(max(math.ceil(-math.log2(step)), _FEWEST_BITS), _MOST_BITS) if step > 0 else _MOST_BITS
    )


def _codes(values: _Values, bits: int) -> tuple[NDArray[Any], NDArray[Any]] | None:
    variances = _variance_codes(values[1], bits)
    means = _mean_codes(values[0], _variances(variances, bits), bits)
    return (means, variances) if np.abs(means).max() < _MAX_CODE else None


def _decoded(means: NDArray[Any], variances: NDArray[Any], bits: int) -> _Values:
    decoded = _variances(variances, bits)
    with np.errstate(all="ignore"):  # the caller refuses what is not finite
        return (means * _mean_steps(decoded, bits)).astype(np.float32), decoded


def _variance_codes(variances: NDArray[np.float32], bits: int) -> NDArray[np.int64]:
    """A float's bits, read as an integer, are about its logarithm."""
    dropped = _MANTISSA - bits
    return variances.view(np.int32).astype(np.int64) + (1 << dropped - 1) >> dropped


def _variances(codes: NDArray[Any], bits: int) -> NDArray[np.float32]:
    patterns: NDArray[np.int32] = (codes << _MANTISSA - bits & 0x7FFFFFFF).astype(np.int32)
    return patterns.view(np.float32)


def _mean_codes(means: NDArray[Any], variances: NDArray[Any], bits: int) -> NDArray[np.int64]:
    codes: NDArray[Any] = np.rint(means / _mean_steps(variances, bits))
    return codes.clip(-_MAX_CODE, _MAX_CODE).astype(np.int64)


def _mean_steps(variances: NDArray[Any], bits: int) -> NDArray[np.float64]:
    """Powers of two, which are the same on any processor."""
    _, exponents = np.frexp(np.where(variances > _LEAST_VARIANCE, variances, _LEAST_VARIANCE))
    steps: NDArray[np.float64] = np.ldexp(1.0, (exponents - 1 >> 1) - bits)
    return steps
