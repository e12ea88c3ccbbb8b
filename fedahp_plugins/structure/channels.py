"""A model's prunable channels: which there are, how much each matters, and which cuts work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedahp_plugins.codec.layout import Layout, Selection, Tensors
from fedahp_plugins.structure.inputs import brief

if TYPE_CHECKING:
    from fedahp_plugins.structure.groups import Group
    from fedahp_plugins.structure.probe import Probe

#: For each group that lost channels: those that are left, by their numbers in the whole model.
Kept = dict[str, list[int]]

#: One channel would broadcast silently, and hide that a convolution was depthwise.
MIN_WIDTH = 2
_SPLITS_TO_TRY = (2, 3, 4)


class Channels:
    """The channel groups of the unpruned model. It is traced on first use."""

    def __init__(
        self, model: nn.Module, inputs: Any, whole: Layout, paddable: bool, prune_frozen: bool
    ) -> None:
        self._model, self._inputs, self._whole = model, inputs, whole
        self._paddable, self._prune_frozen = paddable, prune_frozen

    @property
    def groups(self) -> dict[str, Group]:
        """The groups that can shrink, each named after its first layer."""
        return self._survey[0]

    @property
    def left_whole(self) -> dict[str, str]:
        """The layers that cannot shrink, each with the reason."""
        return self._survey[1]

    @cached_property
    def trunks(self) -> set[str]:
        """The groups that several layers add to, as along residual paths, unless all are such.

        All later layers read a trunk, so a cut there costs more accuracy than one in a branch.
        """

        def writers(group: Group) -> int:
            shapes = [self._whole[m.key].full_shape for m in group.members if m.produces]
            return sum(len(shape) > 1 and shape[1] > 1 for shape in shapes)  # not depthwise

        trunks = {name for name, group in self.groups.items() if writers(group) > 1}
        return trunks if len(trunks) < len(self.groups) else set()

    def layout(self, kept: Mapping[str, Sequence[int]]) -> Layout:
        """The layout of the model that has only the `kept` channels."""
        return self._whole.select(self._selection([(self.groups[g], kept[g]) for g in kept]))

    def importance(
        self, group: Group, layout: Layout, weights: Tensors, whole_group: bool
    ) -> NDArray[np.float64]:
        """A score for each of the group's original channels; removed ones score zero.

        It is the L2 norm of the channel's filters (FedAHP eq. 15). With `whole_group`, each
        weight that scales or reads the channel has an equal say too.
        """
        score = np.zeros(group.width)
        for member in group.members:
            slot = layout[member.key]
            scales_or_reads = slot.role in ("trained", "frozen") and "bias" not in member.key
            counts = member.produces or (whole_group and scales_or_reads)
            if not counts or member.key not in weights:
                continue
            rows = weights[member.key].movedim(member.dim, 0)
            energy = np.zeros(slot.full_shape[member.dim])
            present = slot.kept.get(member.dim, slice(None))
            energy[present] = rows.reshape(len(rows), -1).float().square().sum(1).cpu().numpy()
            share = np.bincount(member.channels, energy[member.positions], group.width)
            score += share / (share.sum() or 1) if whole_group else share
        return np.sqrt(score)

    def workable(self, current: Kept, wanted: Kept) -> tuple[Kept, dict[str, str]]:
        """`current` with as much of `wanted` as passes the probe, and why the rest did not."""
        cuts: dict[str, tuple[Group, Sequence[int]]] = {
            n: (self.groups[n], k) for n, k in current.items()
        }
        changes = [(self.groups[name], kept) for name, kept in wanted.items()]
        refused = self._accept(self._probe(), cuts, changes)
        return {name: list(kept) for name, (_, kept) in cuts.items()}, refused

    def _probe(self) -> Probe:
        from fedahp_plugins.structure.probe import Probe

        return Probe(self._model, self._inputs, self._whole, self._paddable)

    @cached_property
    def _survey(self) -> tuple[dict[str, Group], dict[str, str]]:
        from fedahp_plugins.structure.groups import trace_groups  # slow, and only servers need it

        try:
            probe = self._probe()
            traced, whole = trace_groups(probe.model, probe.inputs)
        except Exception as error:  # the user's forward can raise anything
            return {}, {"the model": f"it cannot be traced on the example inputs ({brief(error)})"}
        whole |= {group.name: why for group in traced if (why := self._off_limits(group))}
        candidates = [group for group in traced if group.name not in whole]
        cuts: dict[str, tuple[Group, Sequence[int]]] = {}
        refused = self._accept(probe, cuts, [_trial(group) for group in candidates])
        for count in _SPLITS_TO_TRY:
            retry = [
                _trial(group.split(group.parts * count))
                for group in candidates
                if group.name not in cuts
                and group.width % count == 0
                and group.width // count > MIN_WIDTH
            ]
            self._accept(probe, cuts, retry)
        whole |= {name: why for name, why in refused.items() if name not in cuts}
        return {g.name: cuts[g.name][0] for g in candidates if g.name in cuts}, whole

    def _off_limits(self, group: Group) -> str | None:
        for member in group.members:
            if member.key not in self._whole:
                return f"it reaches '{member.key}', which stays on the clients"
            if self._whole[member.key].role == "frozen" and not self._prune_frozen:
                return f"it reaches the frozen '{member.key}' (prune_frozen allows that)"
        return f"it is only {group.width} wide" if group.width <= MIN_WIDTH else None

    def _accept(
        self,
        probe: Probe,
        cuts: dict[str, tuple[Group, Sequence[int]]],
        changes: Sequence[tuple[Group, Sequence[int]]],
    ) -> dict[str, str]:
        """Add to `cuts` the changes that work with it, halving the list to find the others."""
        if not changes:
            return {}
        proposal = cuts | {group.name: (group, kept) for group, kept in changes}
        objection = probe.objection(self._selection(list(proposal.values())))
        if objection is None:
            cuts.update(proposal)
            return {}
        if len(changes) == 1:
            return {changes[0][0].name: objection}
        half = len(changes) // 2
        return self._accept(probe, cuts, changes[:half]) | self._accept(probe, cuts, changes[half:])

    def _selection(self, cuts: Sequence[tuple[Group, Sequence[int]]]) -> Selection:
        selection: Selection = {}
        for group, kept in cuts:
            for member in group.members:
                size = self._whole[member.key].full_shape[member.dim]
                dims = selection.setdefault(member.key, {})
                mask = dims.setdefault(member.dim, np.ones(size, dtype=bool))
                mask[member.positions[~np.isin(member.channels, kept)]] = False
        return selection


def _trial(group: Group) -> tuple[Group, list[int]]:
    """A scattered cut by an odd count, so that no reshape fits it by luck."""
    removed = min(group.width // 4 | 1, group.width - MIN_WIDTH)
    return group, sorted(np.random.default_rng(0).permutation(group.width)[removed:].tolist())
