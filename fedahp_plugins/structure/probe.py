"""Try a cut on a scratch copy of the model before anything depends on it.

A dependency graph can be wrong, and `forward` can hard-code a width. A right cut computes just
what the whole model computes with those channels zeroed, so that is what we test, layer by layer.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fedahp_plugins.codec import heap
from fedahp_plugins.codec.layout import Layout, Selection
from fedahp_plugins.structure.copies import copy_model
from fedahp_plugins.structure.inputs import brief, run
from fedahp_plugins.structure.modules import layout_of
from fedahp_plugins.structure.resize import is_transposed_linear, load_one_by_one

_TOLERANCE = 1e-3


class Probe:
    """A copy of a model whose weights hide no mistake: none is zero, tiny or constant."""

    def __init__(self, model: nn.Module, inputs: Any, whole: Layout, paddable: bool) -> None:
        heap.trim(whole)
        noise = torch.Generator().manual_seed(0)
        # Half precision would hide small mistakes. A model in double may cast its inputs to that.
        double = any(slot.dtype == torch.float64 for slot in whole.with_role("trained"))
        dtype = torch.float64 if double else torch.float32
        self.model = copy_model(model).to("cpu", dtype).eval()
        load_one_by_one(self.model, whole, lambda _: torch.zeros(()))
        self.inputs = tree_map_only(Tensor, lambda x: _varied(x, dtype, noise), inputs)
        self._layout = layout_of(self.model)
        self._paddable = paddable
        self._weights = self._layout.gather(self.model.state_dict())
        for slot in whole.values():
            self._weights[slot.name] = _stand_in(model, slot.name, slot.full_shape, noise)
        self._load(self._layout, self._layout)
        self._shapes = self._output_shapes(training=False)
        try:
            self._training_shapes = self._output_shapes(training=True)
        except Exception:  # a detector wants targets in train mode: there is nothing to compare
            self._training_shapes = []

    def objection(self, selection: Selection) -> str | None:
        """Why the model cannot be cut down to `selection`, or None if it can."""
        heap.trim(self._layout, cycles=True)  # a tracer's graph would keep replaced weights alive
        cut = self._layout.select(selection)
        try:
            self._load(cut, cut)
            if self._output_shapes(training=False) != self._shapes or (
                self._training_shapes and self._output_shapes(True) != self._training_shapes
            ):
                return "removing channels changes the shape of the model's output"
            small = self._fingerprints()
            self._load(cut, self._layout)
            if not _agree(small, self._fingerprints()):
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
            left = self._layout[name].move(self._weights[name], cut[name])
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
    def _fingerprints(self) -> list[Tensor]:
        """The outputs, and each layer's summed over channels: a deep net can drown a fault."""
        seen: list[Tensor] = []
        hooks = []
        for module in self.model.modules():
            if isinstance(module, nn.modules.conv._ConvNd):
                hooks.append(module.register_forward_hook(lambda *io: seen.append(_mass(io, 1))))
            elif isinstance(module, nn.Linear) or is_transposed_linear(module):
                hooks.append(module.register_forward_hook(lambda *io: seen.append(_mass(io, -1))))
            elif isinstance(module, nn.GroupNorm | nn.LayerNorm) and not self._paddable:
                # Their statistics rightly change with the width, so look past them.
                hooks.append(module.register_forward_hook(lambda _, given, __: given[0].tanh()))
        try:
            with torch.random.fork_rng(devices=[]):
                outputs = run(self.model, self.inputs)
        finally:
            for hook in hooks:
                hook.remove()
        return seen + [output for output in outputs if output.is_floating_point()]

    @torch.enable_grad()
    def _padding_learns(self, cut: Layout) -> bool:
        weights = {n: p for n, p in self.model.named_parameters() if cut[n].kept}
        for weight in weights.values():
            weight.requires_grad_()
        with torch.random.fork_rng(devices=[]):
            outputs = [out for out in run(self.model, self.inputs) if out.requires_grad]
        loss = torch.stack([out.sin().sum() for out in outputs]).sum()
        gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        return any(
            gradient.count_nonzero() > self._layout[name].move(gradient, cut[name]).count_nonzero()
            for name, gradient in zip(weights, gradients, strict=True)
        )


def _stand_in(
    model: nn.Module, name: str, shape: tuple[int, ...], noise: torch.Generator
) -> Tensor:
    """Random weights that keep activations near 1; buffers, which may be masks, stay."""
    owner, _, leaf = name.rpartition(".")
    tensor: Tensor = getattr(model.get_submodule(owner), leaf).detach().cpu()
    learned = leaf in dict(model.get_submodule(owner).named_parameters(recurse=False))
    if not tensor.is_floating_point():
        return tensor
    if not learned and tuple(tensor.shape) == shape and not leaf.startswith("running_"):
        return tensor.float()
    random = torch.empty(shape)
    if random.squeeze().dim() > 1:
        return random.normal_(0, (len(random) / random.numel()) ** 0.5, generator=noise)
    if "bias" in leaf or "mean" in leaf:
        return random.normal_(0.1, 0.2, generator=noise)
    return random.uniform_(0.5, 1.0, generator=noise)


def _varied(example: Tensor, dtype: torch.dtype, noise: torch.Generator) -> Tensor:
    example = example.detach().cpu()
    if not example.is_floating_point():
        return example
    return (example if example.any() else torch.rand(example.shape, generator=noise)).to(dtype)


def _mass(hook_arguments: tuple[Any, ...], channel_dim: int) -> Tensor:
    output: Tensor = hook_arguments[2]
    return output.abs().sum(channel_dim)


def _agree(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(
        a.shape == b.shape and (a - b).nan_to_num().norm() <= _TOLERANCE * a.nan_to_num().norm()
        for a, b in zip(first, second, strict=True)
    )
