"""Local norm layers (FedBN) follow a prune, and remember what they lost in case it is undone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedahp_plugins.codec.layout import Selection, Slot, is_dense
from fedahp_plugins.errors import ModelError
from fedahp_plugins.structure.shapes import load_versioned, owners, resize, shapes_of
from fedahp_plugins.structure.untrained import mark_untrained, untrained_keys

#: On each layer that follows prunes: a `_Cut` for each of its tensors, by name.
_CUTS = "_fedahp_local"


class _Cut(NamedTuple):
    #: The present slot, and those in which a user may have stored the tensor earlier.
    slots: tuple[Slot, ...]
    #: The values of all positions, of which only those that are gone are up to date.
    whole: Tensor

    def merged(self, tensor: Tensor) -> Tensor:
        """`whole` with the values of `tensor`, which has the shape of one of the slots."""
        for slot in *self.slots, self.slots[0].unpruned:
            if tensor.shape == slot.shape:
                return slot.move(tensor.detach(), slot.unpruned, self.whole.to(tensor))
        raise ModelError(
            f"The local '{self.slots[0].name}' has shape {tuple(tensor.shape)}, from a prune that "
            "this client no longer knows of. Keep its Client and its local layers together."
        )

    def cropped(self) -> Tensor:
        return self.slots[0].unpruned.move(self.whole, self.slots[0])


class Received(dict[str, Tensor]):
    """A state dict that also says which positions of the local tensors are left, and once were."""

    def __init__(
        self, state: Mapping[str, Tensor], local: Selection, earlier: Sequence[Selection] = ()
    ) -> None:
        super().__init__(state)
        self.local, self.earlier = local, earlier

    def copy(self) -> Received:
        return self | {}

    def __or__(self, other: Any) -> Received:  # type: ignore[override]
        return Received({**self, **other}, self.local, self.earlier)


def follow_prune(model: nn.Module, selection: Selection, earlier: Sequence[Selection] = ()) -> None:
    """Cut the local tensors down to `selection`. Those that it does not name become whole.

    From then on, values of the whole size or of an `earlier` one can be loaded into them.
    """
    untrained, values = untrained_keys(model), {}
    for key, layer, leaf in owners(model):
        tensor, old = getattr(layer, leaf), _cuts(layer).get(leaf)
        masks = [each.get(key, {}) for each in (selection, *earlier)]
        if old is None and not any(masks):
            continue
        if old is None:
            lengths = {dim: len(kept) for each in masks for dim, kept in each.items()}
            shape = tuple(lengths.get(dim, size) for dim, size in enumerate(tensor.shape))
            slots = tuple(Slot(key, shape, tensor.dtype, "exact", kept=kept) for kept in masks)
            old = _Cut(slots, torch.full(shape, float(leaf in ("weight", "running_var"))))
        if _CUTS not in vars(layer):
            layer.register_load_state_dict_pre_hook(_crop_what_is_loaded)
        cut = _Cut(tuple(replace(old.slots[0], kept=kept) for kept in masks), old.merged(tensor))
        vars(layer).setdefault(_CUTS, {})[leaf], values[key] = cut, cut.cropped()
    if values:
        resize(model, shapes_of(values))
        load_versioned(model, values, strict=False)
        mark_untrained(model, untrained)


def following(model: nn.Module) -> set[str]:
    """The keys of the tensors that crop what is loaded into them."""
    return {key for key, layer, leaf in owners(model) if leaf in _cuts(layer)}


def stop_following(model: nn.Module) -> None:
    for layer in model.modules():
        _cuts(layer).clear()


def read_local(model: nn.Module, keys: Iterable[str]) -> dict[str, Any]:
    """Copies of these state-dict entries, at their whole size."""
    state = model.state_dict()
    entries = {key: state[key].clone() if is_dense(state[key]) else state[key] for key in keys}
    for key, layer, leaf in owners(model):
        if key in entries and leaf in _cuts(layer):
            entries[key] = _cuts(layer)[leaf].merged(entries[key])
    return entries


def write_local(model: nn.Module, entries: Mapping[str, Any]) -> None:
    """Load what `read_local` gave, however the model is cut now."""
    cropping = following(model)
    resize(model, {key: shape for key, shape in shapes_of(entries).items() if key not in cropping})
    load_versioned(model, entries, strict=False)


def _cuts(layer: nn.Module) -> dict[str, _Cut]:
    cuts: dict[str, _Cut] = vars(layer).get(_CUTS, {})
    return cuts


def _crop_what_is_loaded(layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    cuts = _cuts(layer)
    for leaf, cut in cuts.items():
        if prefix + leaf in state:
            cuts[leaf] = cut._replace(whole=cut.merged(state[prefix + leaf]))
            state[prefix + leaf] = cuts[leaf].cropped()
