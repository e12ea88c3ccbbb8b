"""Tensors whose rows or columns are features, of which most are rare: tokens, users, categories.

No average tells what a rare one needs, and no other client or round evens out its error. So these
are rounded entry by entry, finely enough for the faint ones.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from fedahp_plugins.codec.tensors import Quantised, narrow, reach, round_step

_MIN_LINES = 64
_COARSEST = 1.0
#: Sparse: fewer than this share of the lines moved at all, or the second share took all the energy.
_FEW_MOVED, _FEW_STRONG = 1 / 3, 0.02


def sparse_dimension(delta: Tensor) -> int | None:
    for dim in (0, 1) if delta.dim() > 1 else ():
        if delta.shape[dim] >= _MIN_LINES:
            energies = _line_energies(delta, dim)
            moved, total = np.count_nonzero(energies), energies.sum()
            strong = total**2 / np.square(energies).sum() if moved else np.inf
            if 0 < moved < _FEW_MOVED * len(energies) or strong < _FEW_STRONG * len(energies):
                return dim
    return None


def faint_size(tensor: Tensor, dim: int) -> float:
    """The RMS of the lower quartile among the lines that are not zero."""
    energies = _line_energies(tensor, dim)
    return float(np.quantile(energies[energies > 0], 0.25)) ** 0.5 if energies.any() else 0.0


def round_at_random(tensor: Tensor, dim: int, noise: float, seed: int) -> Quantised:
    """Without bias, adding at most about `noise` times a faint line's energy. Zeros stay zero."""
    step = min(math.sqrt(6 * noise), _COARSEST) * faint_size(tensor, dim)
    step = round_step(max(step, 2**-12 * reach(tensor), 1e-37))
    flat = tensor.detach().cpu().reshape(-1).numpy()
    places, integers = np.flatnonzero(flat), np.zeros(len(flat), np.int16)
    chance = (np.random.PCG64(seed).random_raw(len(places)) >> np.uint64(40)) / 2**24
    integers[places] = np.floor(flat[places] / step + chance)
    return Quantised(step, narrow(torch.from_numpy(integers).view(tensor.shape)))


def _line_energies(tensor: Tensor, dim: int) -> np.ndarray:
    """The mean square of each row or column."""
    others = [other for other in range(tensor.dim()) if other != dim]
    norms = torch.linalg.vector_norm(tensor, dim=others).double().cpu().numpy()
    return np.square(norms) * (tensor.shape[dim] / tensor.numel())  # type: ignore[no-any-return]
