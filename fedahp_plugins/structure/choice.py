"""Which channels a prune keeps."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedahp_plugins.codec.layout import Layout, Tensors
from fedahp_plugins.errors import UsageError
from fedahp_plugins.structure.channels import Channels, Kept

if TYPE_CHECKING:
    from fedahp_plugins.config import Config

Importance = NDArray[np.float64]


def widths_after(kept: Kept, ratio: float) -> dict[str, int]:
    if isinstance(ratio, bool) or not isinstance(ratio, int | float) or not 0 <= ratio < 1:
        raise UsageError(
            f"The prune ratio cannot be {ratio!r}: it is the share of channels to remove. "
            "Give a number from 0 to just under 1, such as 0.3."
        )
    # The small excess keeps 10 * (1 - 0.9) from flooring to 0.
    return {name: math.floor(len(alive) * (1 - ratio) + 1e-9) for name, alive in kept.items()}


def rank_channels(
    channels: Channels,
    kept: Kept,
    config: Config,
    layout: Layout,
    weights: Tensors,
    learned: Tensors,
) -> dict[str, Importance]:
    """How much each of the `kept` channels matters to its group."""
    learned = {key: change for key, change in learned.items() if change.dim() > 1}
    activity = channels.activity(layout) if config.importance == "group" else {}

    def importance(name: str) -> Importance:
        rate = partial(channels.importance, channels.groups[name], layout)
        if config.importance == "filter":
            return rate(weights, whole_group=False)
        # Over the whole group, what a channel has learned counts too: much of a norm is chance.
        both: Importance = np.hypot(
            rate(weights, whole_group=True), rate(learned, whole_group=True)
        )
        return both * activity[name] if name in activity else both

    return {name: importance(name)[alive] for name, alive in kept.items()}


def choose_channels(
    channels: Channels,
    current: Kept,
    widths: Mapping[str, int],
    importance: Mapping[str, Importance],
) -> tuple[Kept, dict[str, str]]:
    """The most important channels at these widths, and why any group could not be cut."""
    wanted: Kept = {}
    for name, group in channels.groups.items():
        alive = current.get(name, list(range(group.width)))
        width = max(widths.get(name, len(alive)), group.least)
        if width < len(alive):
            best = np.argsort(-importance[name], kind="stable")[:width]
            wanted[name] = sorted(alive[index] for index in best)
    return channels.workable(current, wanted) if wanted else (current, {})
