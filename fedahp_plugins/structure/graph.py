"""torch-pruning's dependency graph, made to end and to fail one layer at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
import torch_pruning as tp
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torch_pruning._helpers import _HybridIndex
from torch_pruning.dependency import index_mapping, shape_infer

from fedahp_plugins.structure.inputs import run, tensors_in
from fedahp_plugins.structure.layers import kind_of

#: Following one group may move so many indices. A trunk of 4,096 in 100 blocks needs less.
_MAX_WORK = 20_000_000

#: A node of the graph, and whether its outputs are meant. Most have only that side.
Side = tuple[Any, bool]


class Unsupported(Exception):
    """Why a group cannot be cut."""


class Input(nn.PReLU):
    """Stands in the graph for one of the model's inputs."""


class _Opaque(torch.autograd.Function):
    """Makes the first `count` tensors the result of one step on the others."""

    @staticmethod
    def forward(_: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.clone() for tensor in tensors[:count])


def _as_one_step(outputs: Any, sources: list[Tensor], detached: bool) -> Any:
    leaves, shape = tree_flatten(outputs)
    places = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.is_floating_point()]
    given = [leaves[i].detach().requires_grad_() if detached else leaves[i] for i in places]
    for place, tensor in zip(places, _Opaque.apply(len(given), *given, *sources), strict=True):
        leaves[place] = tensor
    return tree_unflatten(leaves, shape)


class _Pruner(tp.pruner.BasePruningFunc):  # type: ignore[misc]
    """Tells the graph a layer's widths. The cutting is ours."""

    def prune_out_channels(self, layer: Any, idxs: Any) -> Any:
        return layer

    prune_in_channels = prune_out_channels

    def get_in_channels(self, layer: Any) -> int | None:
        return _widths(layer)[0]

    def get_out_channels(self, layer: Any) -> int | None:
        return _widths(layer)[1]


def _widths(layer: nn.Module) -> tuple[int | None, int | None]:
    kind = kind_of(layer)
    return (kind and kind.widths(layer)) or (None, None)


class _Built(Exception):
    """Stops torch-pruning before its index mapping, where one odd step would fail them all."""


class Graph(tp.DependencyGraph):  # type: ignore[misc]
    """Tracing changes the model's mode and thaws its weights: pass a copy."""

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        super().__init__()
        self._inputs, self._model = inputs, model
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        # The graph sees only what has gradients and a known width, as a concatenated input must.
        self._sources = {
            id(x): Input(x.shape[1], dtype=x.dtype)
            for x in tensors_in(inputs)
            if _has_channels(x, model)
        }
        everything = nn.ModuleList([model, *self._sources.values()])
        self._layers = [layer for layer in everything.modules() if kind_of(layer)]
        self._widest = max(max(p.shape, default=1) for p in everything.parameters())
        self._results: list[Tensor] = []
        hooks = [layer.register_forward_hook(self._hide_insides) for layer in self._layers]
        try:
            with torch.enable_grad(), torch.random.fork_rng(devices=[]), suppress(_Built):
                pruners = {type(layer): _Pruner() for layer in self._layers}
                self.build_dependency(
                    everything, inputs, self._forward, customized_pruners=pruners, verbose=False
                )
        finally:
            for hook in hooks:
                hook.remove()
        self._map_indices()

    def follow(self, root: nn.Module, size: int) -> dict[Side, dict[int, int]]:
        """Each side that the root's outputs reach: its positions, and the channel at each."""
        start = (self.module2node[root], True)
        reached = {start: {index: index for index in range(size)}}
        pending, work = [(start, [_HybridIndex(index, index) for index in range(size)])], 0
        while pending:
            side, indices = pending.pop()
            for dependency, target in self._neighbours(side):
                moved = indices
                for mapping in filter(None, dependency.index_mapping):
                    spread = 1 if mapping.reverse else getattr(mapping, "_stride", 1)
                    # A wrong mapping on a cycle would make ever larger positions.
                    moved = mapping([i for i in moved if i.idx * spread < self._widest])
                if (work := work + len(moved)) > _MAX_WORK:
                    raise Unsupported("its channels spread too far to be followed")
                known = reached.get(target, {})
                if new := {i.idx: i.root_idx for i in sorted(moved)[::-1] if i.idx not in known}:
                    reached.setdefault(target, known).update(new)
                    pending.append((target, [_HybridIndex(*pair) for pair in new.items()]))
        return reached

    def connected(self, root: nn.Module) -> list[Side]:
        """The sides that the root's outputs reach, whatever is done to them on the way."""
        sides = [(self.module2node[root], True)]
        seen = set(sides)
        for side in sides:
            for _, target in self._neighbours(side):
                if target not in seen:
                    seen.add(target)
                    sides.append(target)
        return sides

    def _neighbours(self, side: Side) -> Iterator[tuple[Any, Side]]:
        node, outward = side
        for index, dependency in enumerate(node.dependencies):
            downstream = index >= len(node.inputs)  # they are listed inputs first
            if downstream == outward or not _mixes(node):
                target = dependency.target
                yield dependency, (target, not (downstream and _mixes(target)))

    def _hide_insides(self, layer: nn.Module, arguments: tuple[Any, ...], outputs: Any) -> Any:
        """A layer is one node, however many steps it takes and results it has."""
        kind = kind_of(layer)
        read = arguments[:1] if kind and kind.recurrent else arguments
        if not (arguments and isinstance(outputs, Tensor | tuple)):
            return None
        outputs = _as_one_step(outputs, tensors_in(read), detached=True)
        self._results += tensors_in(outputs)[:1]
        return outputs

    def _forward(self, *_: object) -> list[Tensor]:
        def join_state(_: nn.Module, arguments: tuple[Any, ...], outputs: Any) -> Any:
            return _as_one_step(outputs, tensors_in(arguments[1:]), detached=False)

        recurrent = [layer for layer in self._layers if (kind := kind_of(layer)) and kind.recurrent]
        hooks = [layer.register_forward_hook(join_state) for layer in recurrent]
        try:
            marked = tree_map_only(
                Tensor, lambda x: self._sources.get(id(x), lambda x: x)(x), self._inputs
            )
            outputs = [output for output in run(self._model, marked) if output.requires_grad]
        finally:
            for hook in hooks:
                hook.remove()
        # A result that no gradient reaches, as a detector's proposals, counts as an output.
        seen: set[object] = set()
        for output in outputs:
            _visit(output.grad_fn, seen)
        for result in reversed(self._results):
            if result.grad_fn is not None and result.grad_fn not in seen:
                outputs.append(result)
                _visit(result.grad_fn, seen)
        self._results = []
        return [output * 1 for output in outputs]

    def _build_dependency(self, module2node: Any) -> None:
        super()._build_dependency(module2node)
        raise _Built

    def _map_indices(self) -> None:
        """A step that torch-pruning trips over keeps its indices. The probe will judge that."""
        kinds = tp.ops.OPTYPE
        mappers = {
            kinds.CONCAT: index_mapping.update_concat_index_mapping,
            kinds.SPLIT: index_mapping.update_split_index_mapping,
            kinds.RESHAPE: index_mapping.update_reshape_index_mapping,
            kinds.SLICE: index_mapping.update_slice_index_mapping,
        }
        for module, node in self.module2node.items():
            with suppress(Exception):
                shape_infer.init_shape_information(SimpleNamespace(module2node={module: node}))
        for node in self.module2node.values():
            if node.type in mappers:
                with suppress(Exception):
                    mappers[node.type](self, node)


def _mixes(node: Any) -> bool:
    kind = kind_of(node.module)
    return kind is not None and kind.mixes(node.module)


def _visit(step: Any, seen: set[object]) -> None:
    pending = [step]
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += [source for source, _ in step.next_functions]


def _has_channels(example: Tensor, model: nn.Module) -> bool:
    # In three dimensions the channels may be second or last, and a convolution tells which.
    widths = {m.in_channels for m in model.modules() if isinstance(m, nn.Conv1d)}
    signal = example.dim() == 3 and example.shape[1] in widths and example.shape[2] not in widths
    return example.is_floating_point() and (signal or example.dim() in (2, 4, 5))
