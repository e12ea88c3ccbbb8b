"""Measure gradient norms during training code that we do not control."""

from __future__ import annotations

import math
import threading

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

#: A norm reads every gradient, so a large model is measured only every few steps.
_ENTRIES_PER_STEP = 2_000_000
_MAX_STRIDE = 8


class GradientMeter:
    """Within `with GradientMeter() as meter:`, watches this thread's torch optimizer steps."""

    def __init__(self) -> None:
        self._norms: list[float] = []
        self._steps = 0

    @property
    def mean(self) -> float | None:
        """FedAHP's G (eq. 3), or None if no optimizer stepped."""
        return sum(self._norms) / len(self._norms) if self._norms else None

    def __enter__(self) -> GradientMeter:
        self._thread = threading.get_ident()
        self._hook = register_optimizer_step_pre_hook(self._measure)
        return self

    def __exit__(self, *_: object) -> None:
        self._hook.remove()

    def _measure(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if threading.get_ident() != self._thread:
            return
        gradients = [
            p.grad.coalesce().values() if p.grad.is_sparse else p.grad
            for group in optimizer.param_groups
            for p in group["params"]
            if p.grad is not None
        ]
        stride = min(1 + sum(g.numel() for g in gradients) // _ENTRIES_PER_STEP, _MAX_STRIDE)
        if gradients and self._steps % stride == 0:
            norm = float(torch.nn.utils.get_total_norm(gradients))
            if math.isfinite(norm):  # mixed precision overflows now and then, and skips that step
                self._norms.append(norm)
        self._steps += 1
