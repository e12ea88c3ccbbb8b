"""The adaptive prefix upload (FedAHP eqs. 1-8).

A client with more to say, by its loss and gradient norm, sends more of its update. It sends the
places where the weights that it received are largest. The server knows those, so no index travels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fedahp_plugins import Broadcast, Layout, Run, Update, hookimpl
from fedahp_plugins.codec.layout import Tensors
from fedahp_plugins.codec.lazy import peek
from fedahp_plugins.codec.tensors import sample
from fedahp_plugins.scoring import plausible_range
from fedahp_plugins.values import State

_MU = 1e-12
_SMALL_TENSOR = 1024
_FULL_UPLOAD_EVERY = 4
Bounds = Sequence[float] | None


def training_state(
    loss: float | None, grad_norm: float, loss_bounds: Bounds, norm_bounds: Bounds, alpha: float
) -> float:
    """Eqs. 4 and 5. Without a loss the norm decides; where clients do not differ, it is 1."""
    norm = _scaled(grad_norm, norm_bounds)
    if loss is None or loss_bounds is None:
        return norm
    return alpha * _scaled(loss, loss_bounds) + (1 - alpha) * norm


def _scaled(value: float, bounds: Bounds) -> float:
    if bounds is None or bounds[0] >= bounds[1]:
        return 1.0
    return min(max((value - bounds[0]) / (bounds[1] - bounds[0] + _MU), 0.0), 1.0)


class PaperPrefixUpload:
    """One ranking over all trainable weights, and exactly k of them."""

    name = "paper-prefix"

    @hookimpl
    def on_broadcast(self, run: Run, broadcast: Broadcast, state: State) -> None:
        bounds = self._bounds(run.previews) if run.previews else state.get("bounds")
        broadcast.wants_grad_norm |= broadcast.purpose == "train" and run.config.rho_max > 0
        # With no bounds yet, everything is sent.
        if broadcast.purpose == "train" and bounds and run.config.rho_max:
            config, caution = run.config, run.progress.caution
            ratios = [config.rho_min / caution, config.rho_max / caution]
            broadcast.settings[self.name] = [*ratios, config.alpha, *bounds]

    @hookimpl
    def on_client_update(self, update: Update, settings: list[Any]) -> None:
        rho_min, rho_max, alpha, loss_bounds, norm_bounds = settings
        xi = training_state(update.loss, update.grad_norm or 0.0, loss_bounds, norm_bounds, alpha)
        note = self._note(update, rho_max - (rho_max - rho_min) * xi)  # eq. 6
        if note is not None:
            update.notes[self.name] = note

    @hookimpl
    def on_select(self, layout: Layout, received: Tensors, note: int) -> Tensors:
        slots = layout.with_role("trained")
        sizes = np.concatenate([peek(received, slot.name).abs().numpy().ravel() for slot in slots])
        chosen = torch.from_numpy(_largest(sizes, note)).split([slot.size for slot in slots])
        return {slot.name: mask.view(slot.shape) for slot, mask in zip(slots, chosen, strict=True)}

    @hookimpl
    def on_round_end(self, run: Run, state: State) -> None:
        if run.receipts and run.config.rho_max:
            state["bounds"] = self._bounds([(r.loss, r.grad_norm) for r in run.receipts])

    def _bounds(self, statistics: Sequence[tuple[float | None, float | None]]) -> list[Bounds]:
        losses = [loss for loss, _ in statistics if loss is not None]
        return [
            self._range(losses) if losses else None,
            self._range([g or 0.0 for _, g in statistics]),
        ]

    def _range(self, values: Sequence[float]) -> Bounds:
        return [min(values), max(values)]

    def _note(self, update: Update, rho: float) -> int | None:
        size = sum(slot.size for slot in update.layout.with_role("trained"))
        # Eq. 7. The options travel in single precision, where 0.3 is a hair above itself.
        return math.floor(size * (1 - round(rho, 7)) + 1e-9)


def _largest(sizes: Any, count: int) -> Any:
    """Eqs. 1 and 2 without a sort. Ties at the threshold are taken evenly along the model."""
    if not 0 < count < len(sizes):
        return np.full(len(sizes), count > 0)
    threshold = np.partition(sizes, len(sizes) - count)[len(sizes) - count]
    chosen = sizes > threshold
    ties, wanted = np.flatnonzero(sizes == threshold), count - np.count_nonzero(chosen)
    chosen[ties[(2 * np.arange(wanted) + 1) * len(ties) // (2 * wanted)]] = True
    return chosen


class PrefixUpload(PaperPrefixUpload):
    """The same, made safe: every weight can learn, and no one client sets the bounds."""

    name = "prefix"

    @hookimpl
    def on_select(self, layout: Layout, received: Tensors, note: int) -> Tensors:
        """Each tensor is ranked alone, since layers differ in scale. All ties are kept."""
        masks = {}
        for slot in layout.with_role("trained"):
            if len(slot.shape) > 1 and slot.size >= _SMALL_TENSOR:
                weight = peek(received, slot.name)
                sizes = sample(weight).abs().numpy()
                rank = len(sizes) * note // 100
                threshold = np.partition(sizes, rank)[rank]
                if threshold > sizes.min():
                    masks[slot.name] = weight.abs() >= float(threshold)
        return masks

    def _range(self, values: Sequence[float]) -> Bounds:
        return list(plausible_range(values, spread=3))

    def _note(self, update: Update, rho: float) -> int | None:
        if update.round % _FULL_UPLOAD_EVERY == 0:
            return None
        return min(round(100 * rho), 99) or None
