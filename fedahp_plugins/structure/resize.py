"""Load a state dict into a model of another width."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedahp_plugins.codec import heap
from fedahp_plugins.codec.layout import Layout, is_dense, require_keys
from fedahp_plugins.errors import ModelError
from fedahp_plugins.structure.local import Received, follow_prune, following, stop_following
from fedahp_plugins.structure.pretrained import note_resize
from fedahp_plugins.structure.shapes import load_versioned, resize, shapes_of


@dataclass
class Unpadding:
    layout: Layout
    #: Whether `load_state_dict` was called, and so the model really shrank.
    used: bool = False


_unpadding: ContextVar[Unpadding | None] = ContextVar("unpadding", default=None)


@contextmanager
def unpadding(layout: Layout) -> Iterator[Unpadding]:
    """For an adapter that hands padded weights to users: our loader crops them meanwhile."""
    notice = Unpadding(layout)
    token = _unpadding.set(notice)
    try:
        yield notice
    finally:
        _unpadding.reset(token)


def load_state_dict(model: nn.Module, state: Mapping[str, Tensor], strict: bool = True) -> Any:
    """As `model.load_state_dict`, but first resizes layers in place, larger or smaller.

    Types, devices, frozen and tied weights are kept. A resized weight is a new `Parameter`, so
    an optimizer made earlier raises at its next step, and must be made again. Entries
    that never travel, such as a layer's extra state, stay as they are if `state` lacks them.
    """
    received = state if isinstance(state, Received) else None
    if notice := _unpadding.get():
        state, notice.used = notice.layout.crop(state), True
    current = model.state_dict(keep_vars=True)
    if strict or not current.keys() & state.keys():
        require_keys({name: t for name, t in current.items() if is_dense(t)}, state)
    if strict and (extra := [name for name in state if name not in current]):
        raise ModelError(
            f"The model has no place for {len(extra)} keys, such as {extra[:3]}. "
            "Use the same model class on both sides, or pass strict=False."
        )
    complete: Any = OrderedDict(
        {name: x for name, x in current.items() if not is_dense(x) and strict}
    )
    complete.update({name: _as_stored(entry, current.get(name)) for name, entry in state.items()})
    complete._metadata = getattr(state, "_metadata", None)
    if received is not None:
        follow_prune(model, received.local, received.earlier)
    cropping = following(model)
    shapes = {name: shape for name, shape in shapes_of(complete).items() if name not in cropping}
    changed = resize(model, shapes)
    if changed and received is None and cropping & complete.keys():  # a whole other model
        stop_following(model)
        resize(model, shapes_of(complete))
    note_resize(model, changed, None)
    return load_versioned(model, complete, strict)


def load_one_by_one(model: nn.Module, layout: Layout, make: Callable[[str], Tensor]) -> None:
    """Load `make(name)` for each tensor of `layout`, with no second model in memory."""
    note_resize(model, resize(model, {name: slot.shape for name, slot in layout.items()}), layout)
    heap.trim(layout)
    own = model.state_dict()
    filled = {name: own[name].copy_(make(name)) for name in layout}
    load_versioned(model, layout.with_aliases(filled), strict=False)  # for the model's own hooks


def _as_stored(entry: Any, own: Any) -> Any:
    """An export holds complex numbers in double precision as pairs."""
    if is_dense(own) and own.dtype == torch.cdouble and entry.shape == (*own.shape, 2):
        return torch.view_as_complex(entry)
    return entry
