"""Find the channels that must go together, from the dependency graph.

The graph says which positions of which layers a channel reaches. We turn that into positions in
state-dict tensors, so that one cut serves the model, the wire, a host's optimizer and sub-models,
and so that frozen and tied weights survive it (torch-pruning's own surgery thaws and unties them).
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch_pruning as tp
from numpy.typing import NDArray
from torch import Tensor, nn

from fedahp_plugins.structure.attention import can_narrow, head_count, query_of
from fedahp_plugins.structure.graph import Graph, Input, Side, Unsupported
from fedahp_plugins.structure.layers import Axis, kind_of

Indices = NDArray[np.int64]
#: A group that is chunked works only if its equal parts lose the same offsets.
_SPLITS_TO_TRY = (2, 3, 4)


@dataclass(frozen=True, eq=False)
class Member:
    """Where a group lies in one tensor: `positions[i]` along `dim` belongs to `channels[i]`."""

    key: str
    dim: int
    positions: Indices
    channels: Indices
    produces: bool  # these are the channels' own filters, not a later layer's use of them


@dataclass(frozen=True, eq=False)
class Group:
    """Channels that can only be removed from all their members at once."""

    name: str
    size: int
    members: tuple[Member, ...]
    parts: int = 1
    #: Its channels are attention heads, each of `parts` features.
    heads: bool = False

    @property
    def width(self) -> int:
        """How many channels there are to choose from: those of one part."""
        return self.size // self.parts

    @property
    def least(self) -> int:
        """One channel would broadcast silently, and hide that a convolution was depthwise."""
        return 1 if self.heads else 2

    def split(self, parts: int) -> Group:
        """As equal parts that all lose the same offsets, as `chunk` and GroupNorm need."""
        width = self.size // parts
        members = tuple(replace(m, channels=m.channels % width) for m in self.members)
        return Group(self.name, self.size, members, parts)


def trace_groups(model: nn.Module, inputs: Any) -> tuple[list[list[Group]], dict[str, str]]:
    """The candidate groups in layer order, and for other layers the reason to leave them.

    Each group comes in the forms that it may have, the likeliest first. Pass a copy of the model.
    """
    graph = Graph(model, inputs)
    keys = {id(t): key for key, t in reversed(model.state_dict(keep_vars=True).items())}
    attentions = {query: module for module in model.modules() if (query := query_of(module))}
    groups: list[list[Group]] = []
    whole: dict[str, str] = {}
    taken: set[object] = set()
    for name, root in model.named_modules():
        kind = kind_of(root)
        if kind is None or root not in graph.module2node:
            continue
        try:
            if can_narrow(root):
                groups.append([_heads_of_torch(name, root, keys)])
            elif kind.channel_dim is not None and root not in taken:
                sides = graph.connected(root)
                owners = [
                    attentions[n.module] for n, out in sides if out and n.module in attentions
                ]
                if owners:
                    taken.update(node.module for node, outward in sides if outward)
                    groups.append(_heads(name, owners[0], sides, keys))
                else:
                    groups.append(_channels(name, root, graph, keys, taken))
        except Unsupported as reason:
            whole[name] = str(reason)
        except Exception:  # torch-pruning trips over reshapes such as a channel shuffle
            whole[name] = "its channels are reshaped in a way that we cannot follow"
    return groups, whole


def _channels(
    name: str, root: nn.Module, graph: Graph, keys: dict[int, str], taken: set[object]
) -> list[Group]:
    size = graph.get_out_channels(root)
    reached = graph.follow(root, size)
    taken.update(node.module for node, outward in reached if outward)
    members, parts = [], 1
    for side, channel_at in reached.items():
        positions, channels = np.array(sorted(channel_at.items())).T
        layer, kind = side[0].module, kind_of(side[0].module)
        for axis in _axes(side, keys):
            length, at, of = axis.tensor.shape[axis.dim], positions, channels
            if kind and kind.recurrent and side[1]:  # each gate and direction has every unit
                starts = np.arange(0, length, layer.hidden_size)[:, None]
                at, of = (starts + at % layer.hidden_size).ravel(), np.tile(of, len(starts))
            # A grouped convolution stores only one group's inputs.
            at, first = np.unique(at % length, return_index=True)
            members.append(Member(keys[id(axis.tensor)], axis.dim, at, of[first], axis.produces))
        if kind and (side[1] or not kind.recurrent):
            parts = math.lcm(parts, kind.parts(layer))
    group = Group(name, size, tuple(members)).split(parts if size % parts == 0 else 1)
    splits = [n for n in _SPLITS_TO_TRY if group.width % n == 0 and group.width // n > group.least]
    return [group, *(group.split(group.parts * count) for count in splits)]


def _heads(name: str, attention: nn.Module, sides: list[Side], keys: dict[int, str]) -> list[Group]:
    """Query heads that share a key and a value go together."""
    axes = [(axis, side[1]) for side in sides for axis in _axes(side, keys)]
    lengths = [axis.tensor.shape[axis.dim] for axis, _ in axes]
    width = max(n for n, (_, outward) in zip(lengths, axes, strict=True) if not outward)
    if not (heads := head_count(attention, width)):
        raise Unsupported("it is an attention whose number of heads we cannot tell")
    size = width // heads
    # What is narrower than a head, such as a norm of the queries, serves them all.
    spans = [axis for (axis, _), n in zip(axes, lengths, strict=True) if n > size or heads == 1]
    count = math.gcd(heads, *(axis.tensor.shape[axis.dim] // size for axis in spans))
    # One projection for query, key and value has them one after the other, or head by head.
    forms = [
        tuple(_by_head(axis, count, width if stacked else None, keys) for axis in spans)
        for stacked in (True, False)
    ]
    return [Group(name, width, members, width // count, heads=True) for members in forms]


def _heads_of_torch(name: str, layer: Any, keys: dict[int, str]) -> Group:
    axes = [Axis(layer.in_proj_weight, 0, True), Axis(layer.out_proj.weight, 1)]
    axes += [] if layer.in_proj_bias is None else [Axis(layer.in_proj_bias, 0)]
    members = tuple(_by_head(axis, layer.num_heads, layer.embed_dim, keys) for axis in axes)
    return Group(name, layer.embed_dim, members, layer.head_dim, heads=True)


def _by_head(axis: Axis, count: int, period: int | None, keys: dict[int, str]) -> Member:
    positions = np.arange(axis.tensor.shape[axis.dim])
    period = min(period or len(positions), len(positions))
    heads = positions % period * count // period
    return Member(keys[id(axis.tensor)], axis.dim, positions, heads, axis.produces)


def _axes(side: Side, keys: dict[int, str]) -> Iterator[Axis]:
    node, outward = side
    layer, kind = node.module, kind_of(node.module)
    if node.type == tp.ops.OPTYPE.OUTPUT:
        raise Unsupported("it is an output of the model")
    if isinstance(layer, Input):
        raise Unsupported("it has the width of an input of the model")
    axes = [Axis(layer, node.pruning_dim)] if isinstance(layer, Tensor) else []
    if kind is not None:
        axes = kind.outputs(layer) if outward else kind.inputs(layer)
        if not axes and kind.widths(layer):
            raise Unsupported(f"it shares its width with a layer of type {type(layer).__name__}")
    for axis in axes:
        if id(axis.tensor) not in keys:
            raise Unsupported(f"it reaches {node.name}, whose weights are computed, not stored")
        yield axis
