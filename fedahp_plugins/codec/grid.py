"""The download quantiser: a tensor's change since the start, in whole steps."""

from __future__ import annotations

import torch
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
    gain = _gain(sample(change) / step, sample(guess))
    parts = zip(change.reshape(-1).split(CHUNK), guess.reshape(-1).split(CHUNK), strict=True)
    integers = torch.cat([narrow(_rounded(part / step, near, gain)) for part, near in parts])
    return Quantised(step, integers.view(change.shape))


def regrid(offset: Quantised, step: float) -> Tensor:
    """The integers that come nearest to `offset` on another step."""
    ratio = offset.step / step if step else 1.0
    if reach(offset.integers) * abs(ratio - 1) < 0.5:
        return offset.integers
    return narrow(offset.integers.float().mul_(min(ratio, 1e9)).round_().clamp_(-1e9, 1e9))


def _rounded(exact: Tensor, guess: Tensor, gain: float) -> Tensor:
    stretched = exact.clamp(-1, 1).mul_(gain - 1).add_(exact)
    return torch.where((stretched - guess).abs_() > _HYSTERESIS, stretched.round_(), guess)


def _gain(exact: Tensor, guess: Tensor) -> float:
    """What to stretch small entries by, so that a rounded change goes as far as the exact one.

    A coarse grid drops the many small ones, and a short run would end that much behind.
    """
    exact, guess, gain = exact.clamp(-4, 4), guess.clamp(-4, 4), 1.0
    for _ in range(4):
        reached = max(float(_rounded(exact, guess, gain) @ exact), 1e-9)
        gain = min(max(gain * (float(exact @ exact) / reached) ** 0.6, 1), _MAX_GAIN)
    return round(gain, 2)
