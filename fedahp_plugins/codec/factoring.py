"""Fit integer factors to a tensor's change, moving as few of their entries as will do."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedahp_plugins.codec.factors import MAX_RANK, Factors
from fedahp_plugins.codec.grid import sticky_round
from fedahp_plugins.codec.layout import Slot
from fedahp_plugins.codec.tensors import narrow, round_step

Floats = NDArray[Any]
#: In a smaller tensor, factors save too little for their time.
_NARROWEST, _SMALLEST = 16, 1 << 13
#: New directions are sought so many at a time.
_SOUGHT = 8
#: A new one must be worth so many steps in each of its entries, and stand so far out of the rest.
_WORTH, _STANDS_OUT = 0.6, 2
#: A vector is rounded anew once its step is off by this factor.
_SLACK = 1.5


def can_factor(slot: Slot) -> bool:
    if slot.size < _SMALLEST or slot.dtype.is_complex:
        return False
    return min(slot.shape[0], slot.size // slot.shape[0]) >= _NARROWEST


def refit(change: Tensor, old: Factors | None, step: float, seed: int) -> Factors | None:
    """One step in any of their entries moves the tensor by about `step`, as one on the grid does.

    `change` is overwritten.
    """
    target = change.flatten(1).div_(step).float()
    height, width = target.shape
    scales = np.array(old.scales if old else []) / step
    left = old.left.numpy().astype(np.float64) if old else np.zeros((0, height))
    right = old.right.flatten(1).numpy().astype(np.float64) if old else np.zeros((0, width))
    if old:
        _fit(_times(right, target.T), right, left, scales)
        _fit(_times(left, target), left, right, scales)
        alive = left.any(1) & right.any(1)
        scales, left, right = scales[alive], left[alive], right[alive]
        target.addmm_(_tensor(left.T * scales), _tensor(right), alpha=-1)
    generator = torch.Generator().manual_seed(seed)
    while room := min(MAX_RANK, height // 2, width // 2) - len(scales):
        if room < 0 or not len(found := _strong_directions(target, min(room, _SOUGHT), generator)):
            break
        new_right, new_left = np.rint(found), np.zeros((len(found), height))
        new_scales = np.zeros(len(found))
        _fit(_times(new_right, target.T), new_right, new_left, new_scales)
        alive = new_left.any(1)
        parts = new_scales[alive], new_left[alive], new_right[alive]
        scales, left, right = map(np.concatenate, zip((scales, left, right), parts, strict=True))
        if alive.sum() < _SOUGHT:
            break
        target.addmm_(_tensor(new_left.T * new_scales), _tensor(new_right), alpha=-1)
    if not len(scales):
        return None
    sides = (
        narrow(torch.from_numpy(side)) for side in (left, right.reshape(-1, *change.shape[1:]))
    )
    factors = Factors([round_step(scale * step) for scale in scales], *sides)
    return factors if factors.is_exact else old


def _fit(products: Floats, fixed: Floats, free: Floats, scales: Floats) -> None:
    """Least squares for one side, in place. Each vector makes up for the errors of those before."""
    gram = fixed @ fixed.T
    for index, (vector, overlaps) in enumerate(zip(free, gram, strict=True)):
        if not (energy := overlaps[index]):
            continue
        scales[index], wanted = 0, energy**-0.5
        exact = (products[index] - (overlaps * scales) @ free) / energy
        # Growth in the same direction goes into the scale, and costs nothing.
        scale = (exact @ vector) / (vector @ vector or 1)
        if not 1 / _SLACK < scale / wanted < _SLACK:
            vector[:], scale = np.rint(vector * (scale / wanted)), wanted
        vector[:], scales[index] = sticky_round(exact / scale, vector), scale


def _strong_directions(residual: Tensor, count: int, generator: torch.Generator) -> Floats:
    """Its top right singular vectors, each times its value, by a randomised power iteration."""
    height, width = residual.shape
    rows = torch.randn(count + 2, height, generator=generator, dtype=torch.float32) @ residual
    basis = torch.linalg.qr(residual @ rows.T)[0]
    rows = (basis.T @ residual).double()
    energies, turn = torch.linalg.eigh(rows @ rows.T)
    spread = float(torch.linalg.vector_norm(residual)) / math.sqrt(height * width)
    least = (height + width) * max(_WORTH, _STANDS_OUT * spread) ** 2
    strong: Tensor = (turn.T @ rows)[energies > least]
    return strong.flip(0)[:count].numpy()


def _times(vectors: Floats, matrix: Tensor) -> Floats:
    return (_tensor(vectors) @ matrix).double().numpy()


def _tensor(array: Floats) -> Tensor:
    return torch.from_numpy(array).float()
