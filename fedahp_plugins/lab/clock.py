"""A clock that counts work in place of measuring it, so that a run on a fleet can be repeated.

The rates are those of ResNet-18 on one server core. A small model thus gets the proportions of a
large one, without Python's overheads.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import fedahp_plugins as ahp

#: Seconds for each FLOP of an example's forward pass, and for each weight in each step.
_FLOP, _WEIGHT = 9e-11, 3e-9
#: Seconds for each weight of an exchange, on each side. With or without the codec, it is near this.
_EXCHANGE = 2e-8


class CountedClock:
    """A client's, on a device of slowdown 1."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._flops: dict[tuple[torch.Size, ...], int] = {}

    def train(self, model: nn.Module, example: Tensor, steps: float, examples: float) -> None:
        shapes = tuple(parameter.shape for parameter in model.parameters())
        if shapes not in self._flops:
            with torch.no_grad(), FlopCounterMode(display=False) as counter:
                model.eval()(example)
            self._flops[shapes] = counter.get_total_flops() // len(example)
        weights = sum(shape.numel() for shape in shapes)
        self.seconds += _FLOP * self._flops[shapes] * examples + _WEIGHT * weights * steps

    def exchange(self, layout: ahp.Layout) -> None:
        self.seconds += _EXCHANGE * layout.parameters


class CountedServer:
    """The plugin that puts the server's counted time in each report."""

    name = "counted-clock"

    @ahp.hookimpl(tryfirst=True)
    def on_round_end(self, run: ahp.Run) -> None:
        layouts = [
            run.channels.layout(run.kept | r.kept) if r.kept else run.layout for r in run.receipts
        ]
        weights = sum(layout.parameters for layout in layouts)
        run.traffic.server_seconds = _EXCHANGE * weights
