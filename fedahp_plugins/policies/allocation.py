"""Share a cut among the groups: the channels that are worth least for their cost go first.

A group's harm is one over the share of its importance that is left. AdaPruneFL's gentler log would
starve one side of a layer, whose cost is a product, and such a model learns slowly.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import numpy as np

from fedahp_plugins import Run
from fedahp_plugins.codec.bits import Ints
from fedahp_plugins.policies.costs import costs_of

#: Wide layers keep a multiple of this many channels, which vector units and GPUs run best.
_ALIGNMENT, _ALIGN_FROM = 8, 64
_STEPS_PER_GROUP = 32
_TINY = 1e-300
#: What a Hugging Face config cannot say is saved padded, so it goes only when the rest is thin.
_UNSAID_WEIGHT = 16.0
#: Several layers write a trunk, and all later ones read it.
_TRUNK_WEIGHT = 3.0


def least_widths(run: Run, ratio: float) -> dict[str, int]:
    """Each group's width when it has lost at most this share of its channels."""
    groups = run.channels.groups
    return {n: max(g.width - int(g.width * ratio + 1e-9), g.least) for n, g in groups.items()}


def widths_that_save(
    run: Run, amount: float, of: Literal["work", "flops", "parameters"], least: Mapping[str, int]
) -> dict[str, int]:
    """The best widths that save `amount`, or as much of it as `least` allows."""
    costs = costs_of(run)
    shares, counted = costs.shares, getattr(costs, of)
    prices = costs.work if of == "flops" else counted  # of equal FLOPs, those that save more time
    names, fields = list(run.kept), run.channels.fields
    start = np.array([len(alive) for alive in run.kept.values()])
    ranked = [np.sort(importance**2)[::-1] for importance in run.importance().values()]
    had = start / [run.channels.groups[name].width for name in names]
    worth = [
        -(energy.sum() + _TINY) / (np.cumsum(energy) + _TINY) / share
        for energy, share in zip(ranked, had, strict=True)
    ]
    weights = [
        (_TRUNK_WEIGHT if name in run.channels.trunks else 1)
        * (_UNSAID_WEIGHT if fields and name not in fields else 1)
        for name in names
    ]
    together: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        together.setdefault(fields.get(name, name), []).append(index)

    def cut(tied: list[int]) -> tuple[Ints, float]:
        """The channels that these groups lose next, and what those are worth."""
        floor = max(least[names[index]] for index in tied)
        after = np.minimum(widths[tied], max(_next_width(int(widths[tied].max())), floor))
        pairs = zip(tied, after, strict=True)
        lost = sum(weights[i] * (worth[i][widths[i] - 1] - worth[i][w - 1]) for i, w in pairs)
        return widths[tied] - after, lost

    widths = start.copy()
    cuts = {field: cut(tied) for field, tied in together.items()}
    while (missing := amount - counted @ (1 - shares.left(widths / start))) > 0:
        slopes = np.array(
            [shares.slopes(each, widths / start) / start for each in (prices, counted)]
        )
        bargains = {}
        for field, (fewer, lost) in cuts.items():
            price, saved = slopes[:, together[field]] @ fewer
            if saved > 0:  # what a cut saves beyond the goal is of no use
                bargains[field] = lost / (price * min(missing / saved, 1))
        if not bargains:
            break
        best = min(bargains, key=bargains.__getitem__)
        widths[together[best]] -= cuts[best][0]
        cuts[best] = cut(together[best])
    return dict(zip(names, widths.tolist(), strict=True))


def _next_width(width: int) -> int:
    wanted = width - max(width // _STEPS_PER_GROUP, 1)
    return wanted // _ALIGNMENT * _ALIGNMENT if wanted >= _ALIGN_FROM else wanted
