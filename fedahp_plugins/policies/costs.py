"""What a model costs at other widths, for sub-models and prunes alike."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedahp_plugins import Run

Floats = NDArray[np.float64]

#: Each step reads and writes every weight, which in small batches takes as long as so many FLOPs.
FLOPS_PER_WEIGHT = 2
#: In a sub-model, a trunk's width is worth this many times a branch's.
TRUNK_WEIGHT = 30.0


@dataclass(frozen=True)
class Shares:
    """How much of each tensor is left: a layer's real cost goes with p_in times p_out."""

    #: (2, tensors, groups): the part of each tensor's two channel dimensions in each group.
    spans: Floats
    #: How much each group's width matters.
    weights: Floats

    def left(self, ratios: Floats) -> Floats:
        first, second = 1 - self.spans @ (1 - ratios)
        left: Floats = first * second
        return left

    def slopes(self, costs: Floats, ratios: Floats) -> Floats:
        """How fast the total falls with each group's ratio, given `costs` for whole tensors."""
        first, second = 1 - self.spans @ (1 - ratios)
        slopes: Floats = (costs * second) @ self.spans[0] + (costs * first) @ self.spans[1]
        return slopes


@dataclass(frozen=True)
class Costs:
    """Of each of the current model's tensors. Groups are in the order of `run.kept`."""

    shares: Shares
    flops: Floats
    parameters: Floats
    trained: Floats

    @property
    def work(self) -> Floats:
        """What training time goes with."""
        return self.flops + FLOPS_PER_WEIGHT * self.trained


def costs_of(run: Run) -> Costs:
    slots = run.layout.with_role("trained", "frozen")
    row_of = {slot.name: row for row, slot in enumerate(slots)}
    spans = np.zeros((2, len(slots), len(run.kept)))
    for column, (name, alive) in enumerate(run.kept.items()):
        for member in run.channels.groups[name].members:
            if member.key in row_of:
                present = np.isin(member.channels, alive).sum()
                length = run.layout[member.key].shape[member.dim]
                spans[min(member.dim, 1), row_of[member.key], column] += present / length
    owners = [slot.name.rpartition(".")[0] if len(slot.shape) > 1 else None for slot in slots]
    flops = np.array([run.flops.by_module.get(o, 0) / owners.count(o) if o else 0 for o in owners])
    sizes = np.array([slot.size for slot in slots], dtype=float)
    weights = np.array([TRUNK_WEIGHT if name in run.channels.trunks else 1 for name in run.kept])
    return Costs(
        Shares(spans, weights),
        flops / (flops.sum() or 1) * (run.flops.total or 0),
        sizes,
        sizes * [slot.role == "trained" for slot in slots],
    )
