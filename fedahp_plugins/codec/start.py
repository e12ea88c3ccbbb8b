"""The weights that a run starts from: rounded to be sent, known by a checksum, or drawn anew."""

from __future__ import annotations

import math
import zlib
from functools import cache
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedahp_plugins.codec.packing import to_bits
from fedahp_plugins.codec.tensors import typical_size

#: A smaller tensor costs little as it is, and is too small to tell its distribution.
_MIN_SIZE = 256
#: Between the kurtosis of a uniform distribution, 1.8, and a normal one's, 3.
_UNIFORM_BELOW = 2.1


def checksum(name: str, tensor: Tensor) -> int:
    return zlib.crc32(to_bits(tensor).data, zlib.crc32(f"{name}{tuple(tensor.shape)}".encode()))


def can_round(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.numel() >= _MIN_SIZE and tensor.is_floating_point()


def round_start(weight: Tensor, relative_step: float) -> Tensor:
    """To steps of about this share of each row's RMS; at 0, to the nearest bfloat16."""
    rows = weight.flatten(1).to(torch.promote_types(weight.dtype, torch.float32))
    if not (relative_step and (size := typical_size(rows))):
        return weight.bfloat16()
    # Trained channels differ widely in scale, and a norm layer makes the small ones count.
    scales = rows.square().mean(1, keepdim=True).sqrt().clamp(size / 1024, size)
    # Rows of about the usual size share one step, which keeps the palette short.
    step = torch.exp2((scales / size).log2().round()) * size * relative_step
    # Adding zero turns -0.0 into 0.0, which would otherwise be a palette entry of its own.
    return ((rows / step).round_().mul_(step) + 0.0).bfloat16().reshape(weight.shape)


def recipe_for(weight: Tensor) -> list[Any] | None:
    """What `draw` needs to make the like of this tensor, if it is like independent draws.

    The seed comes from the values, so tensors that start equal, as a teacher's do, stay equal.
    """
    if weight.numel() < _MIN_SIZE or not weight.is_floating_point():
        return None
    rows = weight.reshape(len(weight) if weight.dim() > 1 else 1, -1)
    live = rows.any(1)  # an embedding's padding row is zero
    values = rows[live][:512, :2048].double()
    if not values.numel() or not (spread := float(values.std())):
        return None
    mean = float(values.mean())
    values = (values - mean) / spread
    chance = values.numel() ** -0.5  # few draws stray further
    kurtosis = float(values.pow(4).mean())
    if not 1.7 - 4 * chance < kurtosis < 3.2 + 20 * chance or not _is_independent(values, chance):
        return None
    seed = zlib.crc32(to_bits(rows[:64]).data)
    moments = torch.tensor([mean if abs(mean) > 4 * chance * spread else 0, spread]).float()
    return [seed, kurtosis < _UNIFORM_BELOW, *moments.tolist(), (~live).nonzero()[:, 0].tolist()]


def draw(recipe: list[Any], shape: tuple[int, ...]) -> Tensor:
    """The same on any machine: random bytes pick among 256 quantiles."""
    seed, uniform, mean, spread, zero_rows = recipe
    size = math.prod(shape)
    picks = np.random.PCG64(seed).random_raw(-(-size // 8)).astype("<u8").view(np.uint8)[:size]
    levels = (_quantiles(uniform) * spread + mean).bfloat16().view(torch.int16).numpy()
    tensor = torch.from_numpy(levels.take(picks)).view(torch.bfloat16).view(shape)
    tensor[zero_rows] = 0
    return tensor


@cache
def _quantiles(uniform: bool) -> Tensor:
    shares = [(index + 0.5) / 256 for index in range(256)]
    values = [(p - 0.5) * math.sqrt(12) if uniform else NormalDist().inv_cdf(p) for p in shares]
    return torch.tensor([round(value * 1024) / 1024 for value in values], dtype=torch.float64)


def _is_independent(values: Tensor, chance: float) -> bool:
    """Structure, as in an orthogonal or a trained matrix, shows in the singular values."""
    flat = values.reshape(-1)
    if abs(float(flat[1:] @ flat[:-1])) / len(flat) > 4 * chance:
        return False
    short, long = sorted(values.shape)
    gram = values @ values.T if len(values) == short else values.T @ values
    # The eigenvalues of independent draws have this variance (Marchenko and Pastur).
    excess = float((gram / long).square().sum()) / short - 1
    return abs(excess - (short - 1) / long) < 0.15 * short / long + 10 / long
