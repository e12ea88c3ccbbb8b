"""Masks over a model's layers, for the lottery-ticket baselines. Biases are never masked."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from fedahp_plugins import Layout, Run
from fedahp_plugins.codec.layout import Tensors

_RATE = 0.2


def keep_initial_weights(run: Run, name: str) -> None:
    """As `run.companions[name]`, unless a checkpoint has brought them."""
    trained = {slot.name: run.weights[slot.name] for slot in run.layout.with_role("trained")}
    run.companions.setdefault(name, trained)


def full(layout: Layout) -> Tensors:
    layers = [slot for slot in layout.with_role("trained") if len(slot.shape) > 1]
    return {slot.name: torch.ones(slot.shape, dtype=torch.bool) for slot in layers}


def shrink(masks: Tensors, weights: Tensors, least: float) -> Tensors:
    """Drop the smallest fifth of each layer's surviving weights, but leave the share `least`."""
    smaller = {}
    for name, mask in masks.items():
        keep = math.ceil(max(int(mask.sum()) * (1 - _RATE), mask.numel() * least) - 1e-9)
        sizes = torch.where(mask, weights[name].abs(), -1).flatten()
        best = sizes.argsort(descending=True, stable=True)[:keep]
        smaller[name] = torch.zeros_like(mask).flatten().index_fill(0, best, True).view(mask.shape)
    return smaller


def pack(masks: Tensors) -> bytes:
    return b"".join(np.packbits(mask.numpy()).tobytes() for mask in masks.values())


def unpack(data: bytes, layout: Layout) -> Tensors:
    masks, start = full(layout), 0
    for name, mask in masks.items():
        part = np.frombuffer(data, np.uint8, -(-mask.numel() // 8), start)
        masks[name] = torch.from_numpy(np.unpackbits(part, count=mask.numel()) > 0).view(mask.shape)
        start += len(part)
    return masks


def surviving(weights: Tensors, masks: Tensors, layout: Layout) -> list[Tensor]:
    """Only the values under the masks, to travel."""
    names = [slot.name for slot in layout.with_role("trained")]
    return [weights[name][masks[name]] if name in masks else weights[name] for name in names]


def spread(values: list[Tensor], masks: Tensors, layout: Layout) -> Tensors:
    """Undo `surviving`, with zeros elsewhere."""
    return {
        slot.name: part.new_zeros(slot.shape).masked_scatter(masks[slot.name], part)
        if slot.name in masks
        else part
        for slot, part in zip(layout.with_role("trained"), values, strict=True)
    }
