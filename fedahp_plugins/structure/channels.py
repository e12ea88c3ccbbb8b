"""A model's prunable channels: which there are, how much each matters, and which cuts work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedahp_plugins.codec.layout import Layout, Selection, Slot, Tensors
from fedahp_plugins.structure.activity import activity
from fedahp_plugins.structure.copies import copy_model
from fedahp_plugins.structure.inputs import brief
from fedahp_plugins.structure.layers import is_norm
from fedahp_plugins.structure.local import follow_prune
from fedahp_plugins.structure.pretrained import config_dimensions, is_pretrained
from fedahp_plugins.structure.resize import load_one_by_one
from fedahp_plugins.structure.shapes import owners

if TYPE_CHECKING:
    from fedahp_plugins.structure.groups import Group
    from fedahp_plugins.structure.probe import Probe

#: For each group that lost channels: those that are left, by their numbers in the whole model.
Kept = dict[str, list[int]]


class Channels:
    """The channel groups of the unpruned model. It is traced on first use."""

    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        whole: Layout,
        paddable: bool,
        prune_frozen: bool,
        follow_local: bool = False,
    ) -> None:
        self._model, self._inputs, self._whole = model, inputs, whole
        self._prune_frozen = prune_frozen
        # Padding does not reach a local layer, whose bias would bring the channel back to life.
        self.follows_local = follow_local and not paddable
        self._paddable = paddable or any(map(is_pretrained, model.modules()))
        #: The shared tensors and the local ones, unpruned; known once the model is traced.
        self._everything = whole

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
            slots = [self._whole[m.key] for m in group.members if m.produces]
            dense = [s for s in slots if len(s.full_shape) > 1 and s.full_shape[1] > 1]
            return 0 if group.heads else len({slot.name.rpartition(".")[0] for slot in dense})

        trunks = {name for name, group in self.groups.items() if writers(group) > 1}
        return trunks if len(trunks) < len(self.groups) else set()

    def layout(self, kept: Mapping[str, Sequence[int]]) -> Layout:
        """The layout of the model that has only the `kept` channels."""
        return self._whole.select(self._selection([(self.groups[g], kept[g]) for g in kept]))

    def local(self, kept: Mapping[str, Sequence[int]]) -> Selection:
        """What that model has left of the tensors that stay on clients."""
        selection = self._selection([(self.groups[g], kept[g]) for g in kept])
        return {key: dims for key, dims in selection.items() if key not in self._whole}

    def resized(self, model: nn.Module, layout: Layout, kept: Kept) -> nn.Module:
        """A copy of `model`, which has `layout`, with the `kept` channels; new ones are zeros."""
        copy, state, target = copy_model(model), model.state_dict(), self.layout(kept)
        load_one_by_one(copy, target, lambda name: layout[name].move(state[name], target[name]))
        follow_prune(copy, self.local(kept))
        return copy

    def readers(self, had: Kept, has: Kept) -> Tensors:
        """In the model that `had` channels: masks of the weights that read those not in `has`."""
        layout, masks = self.layout(had), Tensors()
        for name, alive in has.items():
            for member in self.groups[name].members:
                slot = layout.get(member.key)
                if slot and len(slot.shape) > 1 and not member.produces:
                    gone = np.zeros(slot.full_shape[member.dim], dtype=bool)
                    gone[member.positions[~np.isin(member.channels, alive)]] = True
                    mask = torch.from_numpy(gone[slot.kept.get(member.dim, slice(None))])
                    mask = mask.view(-1, *[1] * (len(slot.shape) - 1 - member.dim))
                    masks[slot.name] = masks.get(slot.name, mask) | mask
        return masks

    @cached_property
    def fields(self) -> dict[str, str]:
        """For a Hugging Face model: the groups whose width its config can say, and in what field.

        Groups in one field must keep one width, or they are saved padded, as all others are.
        """
        spans = {
            name: {(m.key.replace(".base_layer", ""), m.dim) for m in group.members}  # LoRA's
            for name, group in self.groups.items()
        }
        prunable = set().union(*spans.values())
        return {
            name: field
            for field, dimensions in config_dimensions(self._model).items()
            for name, span in spans.items()
            if dimensions <= prunable and span & dimensions
        }

    def importance(
        self, group: Group, layout: Layout, weights: Tensors, whole_group: bool
    ) -> NDArray[np.float64]:
        """A score for each of the group's original channels; removed ones score zero.

        It is the L2 norm of the channel's filters (FedAHP eq. 15). With `whole_group`, each
        weight that scales or reads the channel has an equal say too.
        """
        score = np.zeros(group.width)
        for member in group.members:
            if member.key not in weights:
                continue
            slot = layout[member.key]
            scales_or_reads = slot.role in ("trained", "frozen") and "bias" not in member.key
            if not (member.produces or (whole_group and scales_or_reads)):
                continue
            rows = weights[member.key].movedim(member.dim, 0)
            squares = rows.reshape(len(rows), -1).abs().float().square().sum(1)
            energy = _at_original_places(squares, slot, member.dim)
            share = np.bincount(member.channels, energy[member.positions], group.width)
            score += share / (share.sum() or 1) if whole_group else share
        return np.sqrt(score)

    def activity(self, layout: Layout) -> dict[str, NDArray[np.float64]]:
        """For the feed-forward blocks in `fields`: how strongly each original channel fires.

        In a pretrained transformer, the norms alone choose no better than chance.
        """
        readers = {
            name: member
            for name in self.fields
            for member in self.groups[name].members
            if not (self.groups[name].heads or member.produces)
            and len(layout[member.key].shape) == 2
        }
        keys = [member.key for member in readers.values()]
        found, strengths = activity(self._model, self._inputs, keys) if keys else {}, {}
        for name, member in readers.items():
            if member.key in found:
                squares = _at_original_places(found[member.key], layout[member.key], member.dim)
                strengths[name] = np.sqrt(np.bincount(member.channels, squares[member.positions]))
        return strengths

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
        self._everything = probe.layout
        norms = {key for key, layer, _ in owners(self._model) if is_norm(layer)}
        whole |= {g.name: why for g, *_ in traced if (why := self._off_limits(g, norms))}
        candidates = {forms[0].name: forms for forms in traced if forms[0].name not in whole}
        cuts: dict[str, tuple[Group, Sequence[int]]] = {}
        refused: dict[str, str] = {}
        for attempt in zip_longest(*candidates.values()):
            trials = [_trial(group) for group in attempt if group and group.name not in cuts]
            refused = self._accept(probe, cuts, trials) | refused
        whole |= {name: why for name, why in refused.items() if name not in cuts}
        return {name: cuts[name][0] for name in candidates if name in cuts}, whole

    def _off_limits(self, group: Group, norms: set[str]) -> str | None:
        for member in group.members:
            if member.key not in self._whole:
                if not (self.follows_local and member.key in norms):
                    return f"it reaches '{member.key}', which stays on the clients"
            elif self._whole[member.key].role == "frozen" and not self._prune_frozen:
                return f"it reaches the frozen '{member.key}' (prune_frozen allows that)"
        return f"it is only {group.width} wide" if group.width <= group.least else None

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
                size = self._everything[member.key].full_shape[member.dim]
                dims = selection.setdefault(member.key, {})
                mask = dims.setdefault(member.dim, np.ones(size, dtype=bool))
                mask[member.positions[~np.isin(member.channels, kept)]] = False
        return selection


def _at_original_places(values: torch.Tensor, slot: Slot, dim: int) -> NDArray[np.float64]:
    whole = np.zeros(slot.full_shape[dim])
    whole[slot.kept.get(dim, slice(None))] = values.cpu().numpy()
    return whole


def _trial(group: Group) -> tuple[Group, list[int]]:
    """A scattered cut by an odd count, so that no reshape fits it by luck."""
    removed = min(group.width // 4 | 1, group.width - group.least)
    return group, sorted(np.random.default_rng(0).permutation(group.width)[removed:].tolist())
