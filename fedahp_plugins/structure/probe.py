"""Try a cut on a scratch copy of the model before anything depends on it.

A dependency graph can be wrong, and `forward` can hard-code a width. A right cut computes just
what the whole model computes with those channels zeroed, so that is what we test, layer by layer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fedahp_plugins.codec import heap
from fedahp_plugins.codec.layout import Layout, Selection, Slot
from fedahp_plugins.structure.copies import copy_model, make_eager
from fedahp_plugins.structure.inputs import brief, run, tensors_in
from fedahp_plugins.structure.layers import kind_of
from fedahp_plugins.structure.local import follow_prune, stop_following
from fedahp_plugins.structure.modules import layout_of
from fedahp_plugins.structure.resize import load_one_by_one

_TOLERANCE = 1e-3
_STATE = ("buffer", "exact")
_OUT_PROJ = nn.modules.linear.NonDynamicallyQuantizableLinear


class Probe:
    """A copy of a model whose weights hide no mistake: none is zero, tiny or constant."""

    def __init__(self, model: nn.Module, inputs: Any, whole: Layout, paddable: bool) -> None:
        heap.trim(whole)
        noise = torch.Generator().manual_seed(0)
        # Half precision would hide small mistakes. A model in double may cast its inputs to that.
        double = any(slot.dtype == torch.float64 for slot in whole.with_role("trained"))
        dtype = torch.float64 if double else torch.float32
        self.model = make_eager(copy_model(model)).cpu().eval()
        self.model._apply(lambda t: t.to(dtype) if t.is_floating_point() else t)
        follow_prune(self.model, {})
        stop_following(self.model)
        now = model.state_dict()
        load_one_by_one(
            self.model,
            whole,
            lambda n: now[n] if now[n].shape == whole[n].shape else torch.ones(()),
        )
        self.inputs = tree_map_only(Tensor, lambda x: _varied(x, dtype, noise), inputs)
        #: The local tensors are in it too.
        self.layout = layout_of(self.model)
        self._paddable = paddable
        state = self.model.state_dict()
        self._weights = {n: _stand_in(s, state[n], noise) for n, s in self.layout.items()}
        del state
        self._load(self.layout, self.layout)
        self._output_shapes(training=False)
        try:
            self._training_shapes = self._output_shapes(training=True)
        except Exception:  # a detector wants targets in train mode: there is nothing to compare
            self._training_shapes = []

    def objection(self, selection: Selection) -> str | None:
        """Why the model cannot be cut down to `selection`, or None if it can."""
        heap.trim(self.layout, cycles=True)  # a tracer's graph would keep replaced weights alive
        cut = self.layout.select(selection)
        try:
            self._load(cut, cut)
            layers: list[Tensor] = []
            shapes, small = self._fingerprints(lambda output: layers.append(output.clone()))
            trains = not self._training_shapes or self._output_shapes(True) == self._training_shapes
            self._load(cut, self.layout)
            # Not the whole model's shapes: how much a detector finds depends on its weights.
            padded_shapes, padded = self._fingerprints(partial(_round_alike, iter(layers)))
            if shapes != padded_shapes or not trains:
                return "removing channels changes the shape of the model's output"
            if not _agree(small, padded):
                if self._paddable:
                    return "padded with zeros, it would compute something else"
                return "its channels are mixed or reordered in a way that a cut would change"
            if self._paddable and self._padding_learns(cut):
                return "padded with zeros, its removed channels would train"
        except Exception as error:  # the user's forward can raise anything
            return f"forward fails with fewer channels, so it fixes this width ({brief(error)})"
        return None

    def _load(self, cut: Layout, shape: Layout) -> None:
        """The weights that `cut` leaves, padded with zeros to `shape`."""

        def weight(name: str) -> Tensor:
            left = self.layout[name].move(self._weights[name], cut[name])
            return cut[name].move(left, shape[name])

        load_one_by_one(self.model, shape, weight)

    @torch.no_grad()
    def _output_shapes(self, training: bool) -> list[torch.Size]:
        self.model.train(training)
        for module in self.model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()  # one example has no batch statistics
        try:
            with torch.random.fork_rng(devices=[]):
                return [output.shape for output in run(self.model, self.inputs)]
        finally:
            self.model.eval()

    @torch.no_grad()
    def _fingerprints(
        self, after_layer: Callable[[Tensor], None]
    ) -> tuple[list[torch.Size], list[Tensor]]:
        """The outputs' shapes; their values, and each layer's: a deep net can drown a fault."""
        seen: list[Tensor] = []

        def add_mass(dim: int, _: nn.Module, __: Any, output: Any) -> None:
            for tensor in tensors_in(output)[:1]:
                seen.append(tensor.abs().sum(dim))
                after_layer(tensor)

        hooks = []
        for module in self.model.modules():
            kind = kind_of(module)
            # torch's attention calls its output projection only once it has lost heads.
            if kind and kind.channel_dim is not None and not isinstance(module, _OUT_PROJ):
                hooks.append(module.register_forward_hook(partial(add_mass, kind.channel_dim)))
            elif kind and kind.pools_channels and not self._paddable:
                # Their statistics rightly change with the width, so look past them.
                hooks.append(module.register_forward_hook(lambda _, given, __: given[0].tanh()))
        try:
            with torch.random.fork_rng(devices=[]):
                outputs = run(self.model, self.inputs)
        finally:
            for hook in hooks:
                hook.remove()
        values = [x for x in outputs if x.is_floating_point() or x.is_complex()]
        return [output.shape for output in outputs], seen + values

    @torch.enable_grad()
    def _padding_learns(self, cut: Layout) -> bool:
        weights = {n: p for n, p in self.model.named_parameters() if cut[n].kept}
        for weight in weights.values():
            weight.requires_grad_()
        with torch.random.fork_rng(devices=[]):
            outputs = [out for out in run(self.model, self.inputs) if out.requires_grad]
        loss = torch.stack([out.sin().sum().real for out in outputs]).sum()
        gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        return any(
            gradient.count_nonzero() > self.layout[name].move(gradient, cut[name]).count_nonzero()
            for name, gradient in zip(weights, gradients, strict=True)
        )


def _stand_in(slot: Slot, tensor: Tensor, noise: torch.Generator) -> Tensor:
    """Random weights that keep activations near 1; buffers, which may be masks, stay."""
    leaf = slot.name.rpartition(".")[2]
    if not tensor.is_floating_point() or (slot.role in _STATE and not leaf.startswith("running_")):
        return tensor.clone()
    random = torch.empty(slot.shape, dtype=torch.float32)
    if random.squeeze().dim() > 1:
        return random.normal_(0, (len(random) / (random.numel() or 1)) ** 0.5, generator=noise)
    if "bias" in leaf or "mean" in leaf:
        return random.normal_(0.1, 0.2, generator=noise)
    return random.uniform_(0.5, 1.0, generator=noise)


def _varied(example: Tensor, dtype: torch.dtype, noise: torch.Generator) -> Tensor:
    example = example.detach().cpu()
    if not example.is_floating_point():
        return example
    return (example if example.any() else torch.rand(example.shape, generator=noise)).to(dtype)


def _round_alike(earlier: Iterator[Tensor], output: Tensor) -> None:
    """Take on the other pass's rounding, which would flip near ties in a later sort or top-k."""
    other = next(earlier, None)
    # An equal output may be an expanded view of a table, which cannot be written to.
    if other is not None and not torch.equal(other, output) and _agree([other], [output]):
        output.copy_(other)


def _agree(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(
        a.shape == b.shape and (a - b).nan_to_num().norm() <= _TOLERANCE * a.nan_to_num().norm()
        for a, b in zip(first, second, strict=True)
    )
