"""Find the channels that must go together, from torch-pruning's dependency graph.

The graph says which positions of which layers a channel reaches. We turn that into positions in
state-dict tensors, so that one cut serves the model, the wire, a host's optimizer and sub-models,
and so that frozen and tied weights survive it (torch-pruning's own surgery thaws and unties them).
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch_pruning as tp
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch_pruning.dependency.index_mapping import update_reshape_index_mapping

from fedahp_plugins.structure.inputs import run, tensors_in
from fedahp_plugins.structure.resize import is_depthwise, is_transposed_linear

Indices = NDArray[np.int64]
_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.PReLU)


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

    @property
    def width(self) -> int:
        """How many channels there are to choose from: those of one part."""
        return self.size // self.parts

    def split(self, parts: int) -> Group:
        """As equal parts that all lose the same offsets, as `chunk` and GroupNorm need."""
        width = self.size // parts
        members = tuple(replace(m, channels=m.channels % width) for m in self.members)
        return Group(self.name, self.size, members, parts)


class _Unsupported(Exception):
    """A group reaches a layer that we cannot resize."""


class _TransposedLinearPruner(tp.pruner.BasePruningFunc):  # type: ignore[misc]
    """Puts transformers' Conv1D in the graph; the two methods only mark a side."""

    def prune_out_channels(self, layer: Any, idxs: Any) -> Any:
        return layer

    def prune_in_channels(self, layer: Any, idxs: Any) -> Any:
        return layer

    def get_out_channels(self, layer: Any) -> int:
        return int(layer.weight.shape[1])

    def get_in_channels(self, layer: Any) -> int:
        return int(layer.weight.shape[0])


class _Input(nn.PReLU):
    """Stands in the graph for one of the model's inputs."""


def _has_channels(example: Tensor, model: nn.Module) -> bool:
    # In three dimensions the channels may be second or last, and a convolution tells which.
    widths = {m.in_channels for m in model.modules() if isinstance(m, nn.Conv1d)}
    signal = example.dim() == 3 and example.shape[1] in widths and example.shape[2] not in widths
    return example.is_floating_point() and (signal or example.dim() in (2, 4, 5))


def trace_groups(model: nn.Module, inputs: Any) -> tuple[list[Group], dict[str, str]]:
    """The candidate groups, in layer order, and for other layers the reason to leave them.

    Tracing changes the model's mode and thaws its weights: pass a copy.
    """
    transposed = {type(m) for m in model.modules() if is_transposed_linear(m)}
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    # The graph sees only what has gradients and a known width, as a concatenated input must.
    sources = {
        id(x): _Input(x.shape[1], dtype=x.dtype)
        for x in tensors_in(inputs)
        if _has_channels(x, model)
    }

    def forward(*_: object) -> list[Tensor]:
        marked = tree_map_only(Tensor, lambda x: sources.get(id(x), lambda x: x)(x), inputs)
        return [output * 1 for output in run(model, marked) if output.requires_grad]

    graph = tp.DependencyGraph()
    with torch.enable_grad(), suppress(ZeroDivisionError):  # its last step: see _skip_shuffles
        graph.build_dependency(
            nn.ModuleList([model, *sources.values()]),
            inputs,
            forward_fn=forward,
            customized_pruners={kind: _TransposedLinearPruner() for kind in transposed},
            verbose=False,
        )
    _skip_shuffles(graph)
    names = {module: name for name, module in model.named_modules()}
    keys = {id(t): key for key, t in reversed(model.state_dict(keep_vars=True).items())}
    groups, whole = [], {}
    taken: set[object] = set()
    roots = (nn.modules.conv._ConvNd, nn.Linear, nn.LSTM, *transposed)
    for root, name in names.items():
        if not isinstance(root, roots) or root in taken or root not in graph.module2node:
            continue
        pruner = graph.get_pruner_of_module(root)
        size = pruner.get_out_channels(root)
        try:
            items = graph.get_pruning_group(root, pruner.prune_out_channels, range(size)).items
            outward = [i for i in items if graph.is_out_channel_pruning_fn(i.dep.handler)]
            taken.update(item.dep.target.module for item in outward)
            members = tuple(member for item in items for member in _members(graph, item, keys))
        except _Unsupported as reason:
            whole[name] = str(reason)
        except Exception:  # torch-pruning trips over reshapes such as a channel shuffle
            whole[name] = "its channels are reshaped in a way that we cannot follow"
        else:
            parts = math.lcm(*(_parts(item.dep.target.module) for item in items))
            groups.append(Group(name, size, members).split(parts if size % parts == 0 else 1))
    return groups, whole


def _skip_shuffles(graph: Any) -> None:
    """torch-pruning divides by zero at a channel shuffle. The probe will refuse groups there."""
    for node in graph.module2node.values():
        if node.type == tp.ops.OPTYPE.RESHAPE:
            try:
                update_reshape_index_mapping(graph, node)
            except ZeroDivisionError:
                node.type = tp.ops.OPTYPE.ELEMENTWISE


def _parts(module: Any) -> int:
    if isinstance(module, nn.GroupNorm):
        return module.num_groups
    if isinstance(module, nn.modules.conv._ConvNd) and not is_depthwise(module):
        return module.groups
    return 1


def _members(graph: Any, item: Any, keys: dict[int, str]) -> Iterator[Member]:
    node = item.dep.target
    if node.type == tp.ops.OPTYPE.OUTPUT:
        raise _Unsupported("it is an output of the model")
    if isinstance(node.module, _Input):
        raise _Unsupported("it has the width of an input of the model")
    if not hasattr(node.module, "state_dict") and not isinstance(node.module, Tensor):
        return
    outward = graph.is_out_channel_pruning_fn(item.dep.handler)
    for tensor, dim, produces in _sliced_tensors(node, outward):
        if id(tensor) not in keys or None in item.root_idxs:
            raise _Unsupported(f"it reaches {node.name}, whose weights are computed, not stored")
        positions, channels = np.array(item.idxs), np.array(item.root_idxs)
        if isinstance(node.module, nn.LSTM) and dim == 0:
            gates = np.arange(4)[:, None] * node.module.hidden_size
            positions, channels = (gates + positions).ravel(), np.tile(channels, 4)
        # A grouped convolution stores only one group's inputs.
        positions, first = np.unique(positions % tensor.shape[dim], return_index=True)
        yield Member(keys[id(tensor)], dim, positions, channels[first], produces)


def _sliced_tensors(node: Any, outward: bool) -> list[tuple[Tensor, int, bool]]:
    """Each (tensor, dimension, holds the filters) that one side of a layer spans."""
    layer = node.module
    if isinstance(layer, Tensor):
        return [(layer, node.pruning_dim, False)]
    if isinstance(layer, _NORMS):
        own = [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
        return [(tensor, 0, False) for tensor in own if tensor.numel() > 1]
    if isinstance(layer, nn.LSTM):
        if layer.num_layers > 1 or layer.bidirectional or layer.proj_size:
            raise _Unsupported("it reaches a stacked, bidirectional or projected LSTM")
        from_input, from_hidden, *biases = layer.parameters()
        if not outward:
            return [(from_input, 1, False)]
        gated = [(t, 0, t.dim() > 1) for t in (from_input, from_hidden, *biases)]
        return [*gated, (from_hidden, 1, False)]
    if isinstance(layer, nn.modules.conv._ConvNd):
        outward |= is_depthwise(layer)
        out_dim = int(layer.transposed and not is_depthwise(layer))
    elif isinstance(layer, nn.Linear) or is_transposed_linear(layer):
        out_dim = int(is_transposed_linear(layer))
    elif isinstance(layer, nn.Module) and any(True for _ in layer.parameters()):
        raise _Unsupported(f"it shares its width with a {type(layer).__name__}")
    else:
        return []
    if not outward:
        return [(layer.weight, 1 - out_dim, False)]
    bias = [] if layer.bias is None else [(layer.bias, 0, False)]
    return [(layer.weight, out_dim, True), *bias]
