"""FedLP: each client uploads each layer with a fixed probability."""

from __future__ import annotations

import numpy as np
import torch

from fedahp_plugins import Broadcast, Layout, Run, Update, hookimpl
from fedahp_plugins.codec.layout import Tensors


def _layers(layout: Layout) -> list[str]:
    return list(dict.fromkeys(s.name.rpartition(".")[0] for s in layout.with_role("trained")))


class FedLP:
    name = "fedlp"

    @hookimpl
    def on_broadcast(self, run: Run, broadcast: Broadcast) -> None:
        broadcast.settings[self.name] = run.config.fedlp_share

    @hookimpl
    def on_client_update(self, update: Update, settings: float) -> None:
        sent = np.random.default_rng(update.seed).random(len(_layers(update.layout))) < settings
        update.notes[self.name] = np.packbits(sent).tobytes()

    @hookimpl
    def on_select(self, layout: Layout, note: bytes) -> Tensors:
        sent = dict(
            zip(_layers(layout), np.unpackbits(np.frombuffer(note, np.uint8)), strict=False)
        )
        return {
            slot.name: torch.zeros(slot.shape, dtype=torch.bool)
            for slot in layout.with_role("trained")
            if not sent[slot.name.rpartition(".")[0]]
        }
