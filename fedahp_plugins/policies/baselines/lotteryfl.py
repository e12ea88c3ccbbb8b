"""LotteryFL ("Personalized and Communication-Efficient Federated Learning with Lottery Ticket
Hypothesis on Non-IID Datasets").

Each client has a mask. Whenever its accuracy passes a threshold, it drops the smallest fifth of
each layer's surviving weights, down to half, and resets the rest to their initial values. Only
masked weights travel, either way; a mask travels up with them.
"""

from __future__ import annotations

import math
from typing import Any

from fedahp_plugins import Broadcast, Download, Layout, Run, Update, hookimpl
from fedahp_plugins.codec.layout import Tensors
from fedahp_plugins.policies.baselines import masks
from fedahp_plugins.values import State

_TARGET = 0.5


class LotteryFL:
    name = "lotteryfl"

    @hookimpl
    def on_start(self, run: Run) -> None:
        masks.keep_initial_weights(run, self.name)

    @hookimpl
    def on_broadcast(self, run: Run, broadcast: Broadcast, state: State) -> None:
        bits = state.get("masks", {}).get(str(broadcast.client_id))
        settings: dict[str, Any] = {"threshold": run.config.lottery_accuracy}
        if broadcast.held_version is None or bits is None:
            # In the first round, the weights that travel anyway are the initial ones.
            settings["initial"] = run.companions[self.name] if run.version else None
        else:
            broadcast.send_weights = False
            settings["values"] = masks.surviving(
                run.weights, masks.unpack(bits, run.layout), run.layout
            )
        broadcast.settings[self.name] = settings

    @hookimpl
    def on_client_receive(self, download: Download, settings: Any, state: State) -> None:
        layout, trained = download.layout, [s.name for s in download.layout.with_role("trained")]
        if "initial" in settings:
            state["initial"] = settings["initial"] or {n: download.weights[n] for n in trained}
            whole = masks.pack(masks.full(layout))
            if len(state.get("sent", b"")) != len(whole):
                state["sent"] = whole
        own, start = masks.unpack(state["sent"], layout), download.weights
        if "values" in settings:
            download.weights.update(masks.spread(settings["values"], own, layout))
        if download.purpose == "train" and state.get("accuracy", -1) > settings["threshold"]:
            smaller = masks.shrink(own, start, _TARGET)
            if masks.pack(smaller) != state["sent"]:
                own, start = smaller, state["initial"]
        state["mask"] = masks.pack(own)
        download.train_from.update({name: start[name] * own.get(name, True) for name in trained})

    @hookimpl
    def on_client_update(self, update: Update, state: State) -> None:
        # Without an accuracy, the mean probability of the right class stands in.
        stand_in = 0.0 if update.loss is None else math.exp(-max(update.loss, 0))
        state["accuracy"] = update.metrics.get("accuracy", stand_in)
        update.notes[self.name] = state["sent"] = state["mask"]

    @hookimpl
    def on_select(self, layout: Layout, note: bytes) -> Tensors:
        return masks.unpack(note, layout)

    @hookimpl
    def on_round_end(self, run: Run, state: State) -> None:
        for receipt in run.receipts:
            state.setdefault("masks", {})[str(receipt.client_id)] = receipt.notes.get(self.name)

    @hookimpl
    def on_prune(self, state: State) -> None:
        state["masks"] = {}
