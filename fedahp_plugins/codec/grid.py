"""The download quantiser: a tensor's change since the start, in whole steps."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedahp_plugins.codec.packing import bits_dtype
from fedahp_plugins.codec.tensors import (
    IN_CACHE,
    Quantised,
    narrow_type,
    reach,
    round_step,
    sample_stride,
)

#: A weight moves on the grid only when it is this many steps off: else noise would flip it often.
_HYSTERESIS = 0.6
_MAX_GAIN = 1.25


def round_to_grid(change: Tensor, old: Quantised | None, step: float) -> Quantised:
    """As close to `old` as is good enough.

    If the step grows with the change, what merely goes on in the same direction costs nothing.
    """
    step, flat = round_step(max(step, 2**-23 * reach(change), 1e-37)), change.numpy().ravel()
    near = regrid(old, step).numpy().ravel() if old else np.zeros(len(flat), np.int8)
    some = slice(None, None, sample_stride(len(flat)))
    gain = _gain(flat[some] / step, near[some])
    parts = []
    for start in range(0, len(flat) or 1, IN_CACHE):
        part = _rounded(flat[start : start + IN_CACHE] / step, near[start : start + IN_CACHE], gain)
        parts.append(_narrow(part, np.abs(part).max(initial=0)))
    return Quantised(step, torch.from_numpy(np.concatenate(parts).reshape(change.shape)))


def regrid(offset: Quantised, step: float) -> Tensor:
    """The integers that come nearest to `offset` on another step."""
    ratio = offset.step / step if step else 1.0
    if offset.reach * abs(ratio - 1) < 0.5:
        return offset.integers
    scaled = offset.integers.numpy().astype(np.float32)
    scaled *= np.float32(min(ratio, 1e9))
    largest = float(np.rint(np.float32(offset.reach) * np.float32(min(ratio, 1e9))))
    if largest > 1e9:
        scaled.clip(-1e9, 1e9, out=scaled)
    return torch.from_numpy(_narrow(np.rint(scaled, out=scaled), largest))


def _narrow(integers: NDArray[Any], largest: float) -> NDArray[Any]:
    return integers.astype(bits_dtype(narrow_type(largest)))


def _rounded(exact: NDArray[Any], guess: NDArray[Any], gain: float) -> NDArray[Any]:
    stretched = exact if gain == 1 else _within(exact, 1.0) * (gain - 1) + exact
    return sticky_round(stretched, guess.astype(exact.dtype, copy=False))


def sticky_round(exact: NDArray[Any], near: NDArray[Any]) -> NDArray[Any]:
    """The nearest integers, or those of `near` where they are close enough."""
    moves = np.abs(exact - near) > _HYSTERESIS
    rounded: NDArray[Any] = (np.rint(exact) - near) * moves + near  # np.where is slower
    return rounded


def _gain(exact: NDArray[Any], guess: NDArray[Any]) -> float:
    """What to stretch small entries by, so that a rounded change goes as far as the exact one.

    A coarse grid drops the many small ones, and a short run would end that much behind.
    """
    exact, guess, gain = _within(exact, 4.0), _within(guess.astype(exact.dtype), 4.0), 1.0
    energy = float(exact.dot(exact))
    for _ in range(4):
        reached, before = max(float(_rounded(exact, guess, gain).dot(exact)), 1e-9), gain
        gain = min(max(gain * (energy / reached) ** 0.6, 1), _MAX_GAIN)
        if gain == before:
            break
    return round(gain, 2)


def _within(values: NDArray[Any], bound: float) -> NDArray[Any]:
    """As `clip`, which takes several times as long on a short array."""
    clipped: NDArray[Any] = np.minimum(np.maximum(values, -bound), bound)
    return clipped
