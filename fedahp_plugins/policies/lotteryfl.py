"""LotteryFL ("Personalized and Communication-Efficient Federated Learning with Lottery Ticket
Hypothesis on Non-IID Datasets").

Each client has a mask. Whenever its accuracy passes a threshold, it drops the smallest fifth of
each layer's surviving weights, down to half, and resets the rest to their initial values. Only
masked weights travel, either way; a mask travels up with them.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedahp_plugins import Broadcast, Download, Layout, Run, Update, hookimpl
from fedahp_plugins.structure.layout import Tensors
from fedahp_plugins.values import State

_RATE, _TARGET = 0.2, 0.5


class LotteryFL:
    name = "lotteryfl"

    @hookimpl
    def on_broadcast(self, run: Run, broadcast: Broadcast, state: State) -> None:
        trained = [slot.name for slot in run.layout.with_role("trained")]
        initial = run.companions.setdefault(self.name, {n: run.weights[n] for n in trained})
        bits = state.get("masks", {}).get(str(broadcast.client_id))
        settings: dict[str, Any] = {"threshold": run.config.lottery_accuracy}
        if broadcast.held_version is None or bits is None:
            settings["initial"] = initial if run.version else None  # at first, the weights are
        else:
            masks = _unpack(bits, run.layout)
            broadcast.send_weights = False
            settings["values"] = [run.weights[n][masks.get(n, ...)].reshape(-1) for n in trained]
        broadcast.settings[self.name] = settings

    @hookimpl
    def on_client_receive(self, download: Download, settings: Any, state: State) -> None:
        layout, trained = download.layout, download.layout.with_role("trained")
        if "initial" in settings:
            state["initial"] = settings["initial"] or {
                s.name: download.weights[s.name] for s in trained
            }
            if len(state.get("sent", b"")) != len(_pack(_full(layout))):
                state["sent"] = _pack(_full(layout))
        masks = _unpack(state["sent"], layout)
        for slot, values in zip(trained, settings.get("values", ()), strict=False):
            mask = masks.get(slot.name, torch.ones(slot.shape, dtype=torch.bool))
            download.weights[slot.name] = values.new_zeros(slot.shape).masked_scatter(mask, values)
        start = download.weights
        if download.purpose == "train" and state.get("accuracy", -1) > settings["threshold"]:
            smaller = {name: _shrink(mask, start[name]) for name, mask in masks.items()}
            if _pack(smaller) != state["sent"]:
                masks, start = smaller, state["initial"]
        state["mask"] = _pack(masks)
        for slot in trained:
            download.train_from[slot.name] = start[slot.name] * masks.get(slot.name, True)

    @hookimpl
    def on_client_update(self, update: Update, state: State) -> None:
        # Without an accuracy, the mean probability of the right class stands in.
        stand_in = 0.0 if update.loss is None else math.exp(-max(update.loss, 0))
        state["accuracy"] = update.metrics.get("accuracy", stand_in)
        update.notes[self.name] = state["sent"] = state["mask"]

    @hookimpl
    def on_select(self, layout: Layout, note: bytes) -> Tensors:
        return _unpack(note, layout)

    @hookimpl
    def on_round_end(self, run: Run, state: State) -> None:
        for receipt in run.receipts:
            state.setdefault("masks", {})[str(receipt.client_id)] = receipt.notes.get(self.name)

    @hookimpl
    def on_prune(self, state: State) -> None:
        state["masks"] = {}


def _full(layout: Layout) -> Tensors:
    layers = [slot for slot in layout.with_role("trained") if len(slot.shape) > 1]
    return {slot.name: torch.ones(slot.shape, dtype=torch.bool) for slot in layers}


def _shrink(mask: Tensor, weight: Tensor) -> Tensor:
    alive = int(mask.sum())
    keep = max(math.ceil(alive * (1 - _RATE) - 1e-9), math.ceil(mask.numel() * _TARGET))
    order = torch.where(mask, weight.abs(), -1).flatten().argsort(descending=True, stable=True)
    return torch.zeros_like(mask).flatten().index_fill(0, order[:keep], True).view(mask.shape)


def _pack(masks: Tensors) -> bytes:
    return b"".join(np.packbits(mask.numpy()).tobytes() for mask in masks.values())


def _unpack(data: bytes, layout: Layout) -> Tensors:
    masks, start = _full(layout), 0
    for name, mask in masks.items():
        part = np.frombuffer(data, np.uint8, -(-mask.numel() // 8), start)
        masks[name] = torch.from_numpy(np.unpackbits(part, count=mask.numel()) > 0).view(mask.shape)
        start += len(part)
    return masks
