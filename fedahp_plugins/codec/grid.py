"""The download quantiser: a tensor's change since the start, in whole steps."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedahp_plugins.codec.tensors import CHUNK, Quantised, narrow, reach, round_step, sample

#: A weight moves on the grid only when it is this many steps off: else noise would flip it often.
_HYSTERESIS = 0.6
_MAX_GAIN = 1.25


def round_to_grid(change: Tensor, old: Quantised | None, step: float) -> Quantised:
    """As close to `old` as is good enough.

    If the step grows with the change, what merely goes on in the same direction costs nothing.
    """
    step = round_step(max(step, 2**-23 * reach(change), 1e-37))
    guess = regrid(old, step) if old else torch.zeros(change.shape, dtype=torch.int8)
    gain = _gain(sample(change).numpy() / step, sample(guess).numpy())
    flat, near = change.numpy().ravel(), guess.numpy().ravel()
    parts = [
        narrow(torch.from_numpy(_rounded(flat[s : s + CHUNK] / step, near[s : s + CHUNK], gain)))
        for s in range(0, len(flat) or 1, CHUNK)
    ]
    return Quantised(step, (torch.cat(parts) if len(parts) > 1 else parts[0]).view(change.shape))


def regrid(offset: Quantised, step: float) -> Tensor:
    """The integers that come nearest to `offset` on another step."""
    ratio = offset.step / step if step else 1.0
    if offset.reach * abs(ratio - 1) < 0.5:
        return offset.integers
    return narrow(offset.integers.float().mul_(min(ratio, 1e9)).round_().clamp_(-1e9, 1e9))


def _rounded(exact: NDArray[Any], guess: NDArray[Any], gain: float) -> NDArray[Any]:
    stretched = _within(exact, 1) * (gain - 1) + exact
    near = guess.astype(exact.dtype)
    moves = np.abs(stretched - near) > _HYSTERESIS
    rounded: NDArray[Any] = (np.rint(stretched) - near) * moves + near  # np.where is slower
    return rounded


def _gain(exact: NDArray[Any], guess: NDArray[Any]) -> float:
    """What to stretch small entries by, so that a rounded change goes as far as the exact one.

    A coarse grid drops the many small ones, and a short run would end that much behind.
    """
    exact, guess, gain = _within(exact, 4), _within(guess, 4), 1.0
    energy = float(exact.dot(exact))
    for _ in range(4):
        reached, before = max(float(_rounded(exact, guess, gain).dot(exact)), 1e-9), gain
        gain = min(max(gain * (energy / reached) ** 0.6, 1), _MAX_GAIN)
        if gain == before:
            break
    return round(gain, 2)


def _within(values: NDArray[Any], bound: int) -> NDArray[Any]:
    """As `clip`, which takes several times as long on a short array."""
    clipped: NDArray[Any] = np.minimum(np.maximum(values, -bound), bound)
    return clipped
