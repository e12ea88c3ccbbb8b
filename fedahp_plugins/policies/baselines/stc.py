"""STC ("Robust and Communication-Efficient Federated Learning from Non-IID Data").

Both ways, only the largest share of each tensor's entries travels, as signs times their mean size.
What is left out is added to the next update. A client that missed rounds gets what it missed.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fedahp_plugins import (
    Aggregation,
    Broadcast,
    Download,
    Quantised,
    Run,
    Update,
    hookimpl,
    round_step,
)
from fedahp_plugins.codec.batches import read_quantised, write_quantised
from fedahp_plugins.codec.entropy import Reader, Writer
from fedahp_plugins.codec.layout import Tensors
from fedahp_plugins.values import State


def ternarise(tensor: Tensor, share: float) -> Quantised:
    flat = tensor.reshape(-1)
    sizes, places = flat.abs().topk(math.ceil(share * len(flat) - 1e-4), sorted=False)
    signs = torch.zeros_like(flat, dtype=torch.int8)
    signs[places] = flat[places].sign().to(torch.int8)
    return Quantised(round_step(float(sizes.mean().nan_to_num())), signs.view(tensor.shape))


def _with_feedback(deltas: Tensors, residuals: Tensors, share: float) -> dict[str, Quantised]:
    sent = {}
    for name, delta in deltas.items():
        owed = residuals.get(name)
        total = delta if owed is None or owed.shape != delta.shape else delta + owed.to(delta)
        sent[name] = ternarise(total, share)
        residuals[name] = total - sent[name].values(total.dtype)
    return sent


class SparseTernaryCompression:
    name = "stc"

    @hookimpl
    def on_broadcast(self, run: Run, broadcast: Broadcast, state: State) -> None:
        patches, held = state.get("patches", {}), broadcast.held_version
        missed = None if held is None else [patches.get(v) for v in range(held, run.version)]
        if missed is not None and None in missed:  # too far behind, or across a prune
            missed = None
        broadcast.send_weights = missed is None
        broadcast.settings[self.name] = [run.config.stc_share, missed]

    @hookimpl
    def on_client_receive(self, download: Download, settings: list[Any], state: State) -> None:
        trained, missed = download.layout.with_role("trained"), settings[1]
        if missed is None:
            state["weights"] = {slot.name: download.weights[slot.name] for slot in trained}
        elif state["applied"] != [download.round, download.purpose]:  # not a repeated download
            for patch in missed:
                reader = Reader(patch)
                for slot in trained:
                    change = read_quantised(reader, [slot.shape])[0].values(slot.work_dtype)
                    state["weights"][slot.name] = state["weights"][slot.name] + change
        state["applied"] = [download.round, download.purpose]
        download.weights.update(state["weights"])

    @hookimpl
    def on_client_update(self, update: Update, settings: list[Any], state: State) -> None:
        residuals = state.setdefault("residuals", {})
        update.quantised.update(_with_feedback(update.deltas, residuals, settings[0]))

    @hookimpl(trylast=True)
    def on_aggregate(self, run: Run, aggregation: Aggregation, state: State) -> None:
        old, trained = aggregation.previous, run.layout.with_role("trained")
        means = {slot.name: aggregation.weights[slot.name] - old[slot.name] for slot in trained}
        residuals, writer = run.companions.setdefault(self.name, {}), Writer()
        for name, change in _with_feedback(means, residuals, run.config.stc_share).items():
            aggregation.weights[name] = old[name] + change.values(old[name].dtype)
            write_quantised(writer, [change])
        patches = state.setdefault("patches", {})
        patches[run.version] = writer.finish()
        while sum(map(len, patches.values())) > 4 * sum(slot.size for slot in trained):
            del patches[min(patches)]  # the whole model is cheaper from there
