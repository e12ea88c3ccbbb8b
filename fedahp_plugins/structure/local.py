"""Local norm layers (FedBN) follow a prune, and remember what they lost in case it is undone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fedahp_plugins.codec.layout import Selection, Slot, Tensors
from fedahp_plugins.errors import ModelError
from fedahp_plugins.structure.shapes import load_versioned, owners, resize, shapes_of
from fedahp_plugins.structure.untrained import mark_untrained, untrained_keys

#: On each layer that was cut: tensor name to its present slot and its whole values at the cut.
_MEMORY = "_fedahp_local"


class Received(dict[str, Tensor]):
    """A state dict that also says which positions of the local tensors are left."""

    def __init__(self, state: Mapping[str, Tensor], local: Selection | None = None) -> None:
        super().__init__(state)
        self.local = local or {}

    def copy(self) -> Received:
        return Received(self, self.local)


def follow_prune(model: nn.Module, selection: Selection) -> None:
    """Cut the local tensors down to `selection`. Those that it does not name become whole."""
    untrained, values = untrained_keys(model), {}
    for key, layer, leaf in owners(model):
        memory = vars(layer).get(_MEMORY, {})
        if key in selection or leaf in memory:
            kept = selection.get(key, {})
            whole = _whole(key, layer, leaf, kept)
            slot = Slot(key, tuple(whole.shape), whole.dtype, "exact", kept=kept)
            values[key] = replace(slot, kept={}).move(whole, slot)
            memory.pop(leaf, None)
            if kept:
                vars(layer).setdefault(_MEMORY, {})[leaf] = slot, whole
    if values:
        _assign(model, values)
        mark_untrained(model, untrained)


def read_local(model: nn.Module, keys: Iterable[str]) -> dict[str, Any]:
    """Copies of these state-dict entries, at their whole size."""
    state = model.state_dict()
    entries = {k: state[k].clone() if isinstance(state[k], Tensor) else state[k] for k in keys}
    for key, layer, leaf in owners(model):
        if key in entries and leaf in vars(layer).get(_MEMORY, {}):
            entries[key] = _whole(key, layer, leaf, {})
    return entries


def write_local(model: nn.Module, entries: Mapping[str, Any]) -> None:
    """Load what `read_local` gave, however the model is cut now."""
    state = dict(entries)
    for key, layer, leaf in owners(model):
        memory = vars(layer).get(_MEMORY, {})
        if key in state and leaf in memory:
            slot, _ = memory[leaf]
            memory[leaf] = slot, state[key]
            state[key] = replace(slot, kept={}).move(state[key], slot)
    resize(model, shapes_of(state))
    load_versioned(model, state, strict=False)


def _whole(key: str, layer: nn.Module, leaf: str, kept: Mapping[int, Any]) -> Tensor:
    """The tensor's present values, among the remembered ones of the positions that it lacks."""
    tensor: Tensor = getattr(layer, leaf).detach().clone()
    slot: Slot
    if leaf in vars(layer).get(_MEMORY, {}):
        slot, whole = vars(layer)[_MEMORY][leaf]
    else:
        shape = tuple(len(kept[d]) if d in kept else n for d, n in enumerate(tensor.shape))
        slot = Slot(key, shape, tensor.dtype, "exact", kept=kept)
        whole = torch.full(shape, float(leaf in ("weight", "running_var")))
    if tensor.shape == slot.full_shape:
        return tensor
    if tensor.shape != slot.shape:
        raise ModelError(
            f"The local '{key}' has shape {tuple(tensor.shape)}, from an earlier prune, and we "
            "cannot tell which channels those are. Keep a site's module from round to round."
        )
    return slot.move(tensor, replace(slot, kept={}), whole.to(tensor))


def _assign(model: nn.Module, values: Tensors) -> None:
    resize(model, shapes_of(values))
    for key, layer, leaf in owners(model):
        if key in values:
            getattr(layer, leaf).detach().copy_(values[key])
