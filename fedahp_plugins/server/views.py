"""The model as the user holds it: a module, which may be prunable, or plain arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fedahp_plugins.codec.arrays import Arrays, Form, as_tensors, layout_of_arrays
from fedahp_plugins.codec.layout import Layout, Tensors, real
from fedahp_plugins.structure.channels import Channels, Kept
from fedahp_plugins.structure.copies import copy_model
from fedahp_plugins.structure.flops import FlopCount, count_flops
from fedahp_plugins.structure.inputs import blank, run
from fedahp_plugins.structure.late import settled
from fedahp_plugins.structure.local import follow_prune
from fedahp_plugins.structure.modules import layout_of
from fedahp_plugins.structure.resize import load_one_by_one
from fedahp_plugins.structure.untrained import mark_untrained

if TYPE_CHECKING:
    from fedahp_plugins.config import Config
    from fedahp_plugins.structure.groups import Group

Make = Callable[[str], Tensor]


class _Unprunable(Channels):
    def __init__(self, whole: Layout) -> None:
        super().__init__(nn.Module(), None, whole, paddable=False, prune_frozen=False)

    @property
    def groups(self) -> dict[str, Group]:
        return {}

    @property
    def left_whole(self) -> dict[str, str]:
        return {"the model": "pruning needs a module and example inputs"}


class ModuleView:
    form = Form(0)

    def __init__(self, model: nn.Module, inputs: Any, config: Config, paddable: bool) -> None:
        self.model, self.inputs = settled(copy_model(model), inputs, config.seed), inputs
        self.whole = layout_of(self.model, config.local_keys)
        shared = self.whole.with_aliases(dict.fromkeys(self.whole, torch.empty(0)))
        local = [key for key in self.model.state_dict() if key not in shared]
        mark_untrained(self.model, local)
        self.channels = (
            _Unprunable(self.whole)
            if inputs is None
            else Channels(
                self.model, inputs, self.whole, paddable, config.prune_frozen, bool(local)
            )
        )
        layers = dict(self.model.named_modules())
        #: What tells this job's model from another with the same shapes.
        self.architecture = [type(layer).__name__ for layer in layers.values()]
        self.tables = [
            key
            for path, layer in layers.items()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag)
            and (key := f"{path}.weight".removeprefix(".")) in self.whole
        ]
        self._layout = self.whole
        self._flops: tuple[Layout, FlopCount] | None = None

    @property
    def flops(self) -> FlopCount:
        if self.inputs is None:
            return FlopCount(None)
        if self._flops is None or self._flops[0] is not self._layout:
            self._flops = self._layout, count_flops(self.model, self.inputs)
        return self._flops[1]

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def state(self) -> Tensors:
        return self.model.state_dict()

    def show(self, layout: Layout, make: Make, kept: Kept | None = None) -> None:
        if self.channels.follows_local and layout is not self._layout:
            follow_prune(self.model, self.channels.local(kept or {}))
        load_one_by_one(self.model, layout, make)
        self._layout = layout

    def copy(self) -> nn.Module:
        """For `evaluate`, which may do to it what it likes."""
        return copy_model(self.model).eval()

    def outputs(self) -> Tensor | None:
        """On the example inputs, each less its mean, which a softmax would ignore."""
        noise = torch.Generator().manual_seed(0)

        def telling(example: Tensor) -> Tensor:
            if example.any() or not example.is_floating_point():
                return example
            return torch.randn(example.shape, generator=noise).to(example)

        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                scratch = copy_model(self.model, share_parameters=True).eval()
                outputs = run(scratch, tree_map_only(Tensor, telling, self.inputs))
            parts = [torch.atleast_1d(real(out).double().cpu()) for out in outputs]
            centred = [p - p.mean(-1, keepdim=True) if p.shape[-1] > 1 else p for p in parts]
            return torch.cat([part.flatten() for part in centred])
        except Exception:  # the user's forward can raise anything, and there may be no inputs
            return None


class ArraysView:
    inputs = None
    flops = FlopCount(None)

    def __init__(self, arrays: Arrays, config: Config) -> None:
        tensors = as_tensors(arrays)
        self.form, self.whole = Form.of(arrays), layout_of_arrays(tensors, config.local_keys)
        self.channels = _Unprunable(self.whole)
        self.architecture: list[str] = []
        self.tables: list[str] = []
        self.parameters = sum(slot.size for slot in self.whole.values())
        self._make: Make = tensors.__getitem__

    @property
    def model(self) -> Any:
        return self.copy()

    def state(self) -> Tensors:
        return {name: self._make(name).to(slot.dtype) for name, slot in self.whole.items()}

    def show(self, layout: Layout, make: Make, kept: Kept | None = None) -> None:
        self._make = make

    def copy(self) -> Any:
        return self.form.dress(self.whole.state_dict(self.state()))

    def outputs(self) -> None:
        return None


View = ModuleView | ArraysView


def view_of(model: nn.Module | Arrays, inputs: Any, config: Config, paddable: bool) -> View:
    if isinstance(model, nn.Module):
        # They may be a client's, and they steer the start's rounding and the prunes.
        inputs = blank(inputs) if config.privacy == "central" else inputs
        return ModuleView(model, inputs, config, paddable)
    return ArraysView(model, config)
