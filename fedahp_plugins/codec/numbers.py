"""Lists of non-negative numbers as symbols for a range coder, under models that adapt."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import constriction
import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]
_models = constriction.stream.model

#: A number is coded as its class (two to an octave) and its offset in that class.
_CLASS_STARTS = np.array([0, 1, *((2 + half) << e for e in range(32) for half in (0, 1))])
_CLASS_WIDTHS = np.diff(_CLASS_STARTS)
_CLASSES = len(_CLASS_WIDTHS)
_UNIFORM_LIMIT = 1 << 16
_PRIOR_WEIGHT = 64


def write_numbers(encode: Callable[..., None], values: Ints, mean: float) -> None:
    """`mean` is what both sides expect of the values."""
    classes = _classes(values)
    for part, model in _adaptive(classes, mean):
        encode(classes[part], model)
    offsets = values - _CLASS_STARTS[classes]
    for wide, scale, sizes in _digits(classes):
        encode((offsets[wide] // scale % sizes).astype(np.int32), _models.Uniform(), sizes)


def read_numbers(decode: Callable[..., Any], count: int, mean: float) -> Ints:
    classes = np.empty(count, np.int32)
    for part, model in _adaptive(classes, mean):
        classes[part] = decode(model, len(classes[part]))
    values: Ints = _CLASS_STARTS[classes]
    for wide, scale, sizes in _digits(classes):
        values[wide] += decode(_models.Uniform(), sizes).astype(np.int64) * scale
    return values


def _classes(values: Ints) -> NDArray[np.int32]:
    """From 2 up, a class is a float's exponent and first fraction bit: far faster than a search."""
    classes = (values.astype(np.float64).view(np.int64) >> 51).astype(np.int32) - 2 * 1023
    np.maximum(classes, values == 1, out=classes)
    return classes


def _adaptive(classes: Ints, mean: float) -> Iterator[tuple[slice, Any]]:
    """Growing parts of `classes`, each with a model learned from those before: no table travels."""
    counts = _PRIOR_WEIGHT * _geometric(mean)
    start, end = 0, 2 * _PRIOR_WEIGHT
    while start < len(classes):
        yield slice(start, end), _models.Categorical(counts, perfect=False)
        if end < len(classes):
            counts = counts + np.bincount(classes[start:end], minlength=_CLASSES)
        start, end = end, 8 * end


@lru_cache(maxsize=1024)
def _geometric(mean: float) -> NDArray[np.float64]:
    """Class probabilities. Only products and sums, which are the same on every machine."""
    ratio = mean / (1 + mean)
    tails, power = [1.0, ratio], ratio
    for _ in range(_CLASSES // 2):
        tails += [power * power, power * power * power]
        power *= power
    return -np.diff(tails) + 1e-4


def _digits(classes: Ints) -> Iterator[tuple[Ints, int, NDArray[np.int32]]]:
    """Offsets in classes, as digits small enough for the coder: (where, place value, radix)."""
    widths = _CLASS_WIDTHS[classes]
    widest = widths.max()
    for scale in (1, _UNIFORM_LIMIT):
        if widest <= scale:
            return
        wide = (widths > scale).nonzero()[0]
        yield wide, scale, np.minimum(widths[wide] // scale, _UNIFORM_LIMIT).astype(np.int32)
