"""The download quantiser: round a model's starting weights once, and its change on a grid."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fedahp_plugins.codec.editions import regrid
from fedahp_plugins.codec.layout import Layout, Tensors
from fedahp_plugins.codec.tensors import (
    CHUNK,
    Quantised,
    narrow,
    reach,
    round_step,
    sample,
    typical_size,
)

#: A weight moves on the grid only when it is this many steps off: else noise would flip it often.
_HYSTERESIS = 0.6
_MAX_GAIN = 1.25
#: Steps for starting weights, as multiples of their RMS.
_RANDOM_STEP, _LEARNED_STEP = 0.7, 1 / 16
#: From this size, independent draws travel as their signs alone, which train as well.
_SIGNS_FROM = 100_000
_LARGE_LEARNED_TENSOR = 250_000
#: Neighbouring pixels are alike, so a large kernel's rounding errors average out further.
_MAX_KERNEL_FACTOR = 2
_LARGE_TENSOR, _ENOUGH_TO_JUDGE, _TINY_TENSOR = 16_000, 2048, 64


def round_origins(layout: Layout, weights: Mapping[str, Tensor], coarseness: float = 1) -> Tensors:
    """The weights that training starts from. Rounding a random start loses next to nothing."""
    trained = {slot.name: weights[slot.name] for slot in layout.with_role("trained")}
    rounded = {n: w for n, w in trained.items() if w.dim() > 1 and w.numel() >= _TINY_TENSOR}
    telling = [weight for weight in rounded.values() if weight.any()]
    untrained = any(w.numel() >= _ENOUGH_TO_JUDGE for w in telling) and all(
        map(_looks_random, telling)
    )
    return trained | {name: _round_origin(w, untrained, coarseness) for name, w in rounded.items()}


def _round_origin(weight: Tensor, untrained: bool, coarseness: float) -> Tensor:
    rows = weight.flatten(1)
    size = typical_size(weight)
    if not size:
        return weight.bfloat16()
    # An orthogonal matrix falls short of the edge, and its signs would not be orthogonal.
    if untrained and weight.numel() >= _SIGNS_FROM and _top_over_edge(_corner(weight)) > 0.9:
        return (weight.sign() * size + 0.0).bfloat16()
    if untrained:
        step = torch.tensor(size * _RANDOM_STEP * min(1, weight.numel() / _LARGE_TENSOR) ** 0.3)
    else:
        # Trained channels differ widely in scale, and a norm layer makes the small ones count.
        scales = rows.square().mean(1, keepdim=True).sqrt().clamp(size / 1024, size)
        # Each layer's error reaches the output about alike, and in a small one it is cheap to cut.
        most = _MAX_KERNEL_FACTOR if weight.dim() > 2 else 1
        share = _LEARNED_STEP * min((weight.numel() / _LARGE_LEARNED_TENSOR) ** 0.5, most)
        # Rows of about the usual size share one step, which keeps the palette short.
        step = torch.exp2((scales / size).log2().round()) * size * share * max(coarseness, 1)
    # Adding zero turns -0.0 into 0.0, which would otherwise be a palette entry of its own.
    return ((rows / step).round_().mul_(step) + 0.0).bfloat16().reshape(weight.shape)


def _looks_random(weight: Tensor) -> bool:
    """Whether a matrix is like independent draws. Training lifts a few singular values."""
    matrix = _corner(weight)
    if not len(matrix):
        return False
    chance: float = matrix.numel() ** -0.5  # few draws stray further
    kurtosis = float(matrix.pow(4).mean() / matrix.square().mean() ** 2)
    return _top_over_edge(matrix) < 1.02 + 2 * chance and kurtosis <= 3.2 + 20 * chance


def _corner(weight: Tensor) -> Tensor:
    matrix = weight.flatten(1)[:512, :2048].double()
    return matrix[matrix.any(1)]  # less an embedding's padding row


def _top_over_edge(matrix: Tensor) -> float:
    """The largest singular value, over the one that independent draws of this size would have."""
    direction = torch.linspace(1, 2, matrix.shape[1], dtype=torch.float64)
    for _ in range(16):
        direction = matrix.T @ (matrix @ direction)
        direction /= direction.norm()
    edge = matrix.square().mean().sqrt() * (math.sqrt(len(matrix)) + math.sqrt(matrix.shape[1]))
    return float((matrix @ direction).norm() / edge)


def offset_on_grid(change: Tensor, old: Quantised, relative_step: float) -> Quantised:
    """A tensor's change from its origin in whole steps, as close to `old` as is good enough.

    The step grows with the change, so what merely goes on in the same direction costs nothing.
    """
    size = typical_size(change)
    if not size:
        return Quantised(old.step, torch.zeros_like(old.integers))
    step = round_step(max(relative_step * size, 1e-8 * reach(change), 1e-37))
    guess = regrid(old, step)
    gain = _gain(sample(change) / step, sample(guess))
    parts = zip(change.reshape(-1).split(CHUNK), guess.reshape(-1).split(CHUNK), strict=True)
    integers = torch.cat([narrow(_rounded(part / step, near, gain)) for part, near in parts])
    return Quantised(step, integers.view(change.shape))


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
