"""FedLTH, without its privacy noise.

Every few rounds the server drops the smallest weights and rewinds the rest to their initial
values. At the target it turns the mask into whole channels, removes them, and training goes on.
"""

from __future__ import annotations

import math
from typing import Any

from fedahp_plugins import Aggregation, Broadcast, Download, Layout, Run, Update, hookimpl
from fedahp_plugins.codec.layout import Tensors
from fedahp_plugins.policies.baselines import masks
from fedahp_plugins.values import State


class FedLTH:
    name = "fedlth"
    #: A client keeps only the mask of the model that it holds.
    personal_state = False

    @hookimpl
    def on_start(self, run: Run) -> None:
        masks.keep_initial_weights(run, self.name)

    @hookimpl
    def on_broadcast(self, run: Run, broadcast: Broadcast, state: State) -> None:
        if "mask" in state:
            has_mask = (broadcast.held_version or 0) >= state["since"]
            values = masks.surviving(
                run.weights, masks.unpack(state["mask"], run.layout), run.layout
            )
            broadcast.send_weights = False
            broadcast.settings[self.name] = [None if has_mask else state["mask"], values]

    @hookimpl
    def on_client_receive(self, download: Download, settings: Any, state: State) -> None:
        state["mask"] = settings[0] or state["mask"]
        own = masks.unpack(state["mask"], download.layout)
        download.weights.update(masks.spread(settings[1], own, download.layout))

    @hookimpl
    def on_client_update(self, update: Update) -> None:
        update.notes[self.name] = None

    @hookimpl
    def on_select(self, layout: Layout, state: State) -> Tensors:
        return masks.unpack(state["mask"], layout)

    @hookimpl(trylast=True)
    def on_aggregate(self, run: Run, aggregation: Aggregation, state: State) -> None:
        if state.get("done") or run.round % run.config.lth_every:
            return
        old = masks.unpack(state["mask"], run.layout) if "mask" in state else masks.full(run.layout)
        new = masks.shrink(old, aggregation.weights, 1 - run.config.rho_total)
        if masks.pack(new) == masks.pack(old):
            state["done"] = True
            return
        state.update(mask=masks.pack(new), since=run.version + 1)
        for name, initial in run.companions[self.name].items():
            aggregation.weights[name] = initial * new.get(name, True)

    @hookimpl
    def on_round_end(self, run: Run, state: State) -> None:
        if state.get("done") and state.pop("mask", None) and not run.config.has_target:
            # A layer loses rows and columns, so each side takes the root of the sparsity.
            run.prune(1 - math.sqrt(1 - run.config.rho_total))

    @hookimpl
    def on_prune(self, state: State) -> None:
        state.pop("mask", None)
