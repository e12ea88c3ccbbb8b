"""A trainer's other copies of the weights, as in FedProx, Ditto and SCAFFOLD, follow a prune."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

import fedahp_plugins as ahp
from fedahp_plugins.codec.layout import Tensors, is_dense
from fedahp_plugins.structure.local import Received


def move_replicas(trainer: Any, old: ahp.Layout, new: ahp.Layout, shared: Received) -> None:
    """Those that are attributes: modules like the model, and dicts of tensors by its names.

    They keep their own values. A channel that returns has the shared ones, or in a dict zeros.
    """
    for kept in vars(trainer).values():
        if isinstance(kept, nn.Module) and not _overlap(kept, trainer.model):
            state = kept.state_dict()
            if _fits(old, state) and all(name in state for name in old):
                moved = Received(_moved(state, old, new, shared), shared.local)
                ahp.load_state_dict(kept, moved, strict=False)
        elif isinstance(kept, dict) and _fits(old, kept) and not _has_parameters(kept):
            kept.update(_moved(kept, old, new, {}))


def _overlap(first: nn.Module, second: nn.Module) -> bool:
    return not set(first.modules()).isdisjoint(second.modules())


def _has_parameters(entries: Mapping[Any, Any]) -> bool:
    return any(isinstance(entry, nn.Parameter) for entry in entries.values())


def _fits(layout: ahp.Layout, tensors: Mapping[Any, Any]) -> bool:
    named = [(layout[name], tensors[name]) for name in layout if name in tensors]
    return bool(named) and all(is_dense(t) and t.shape == slot.shape for slot, t in named)


def _moved(
    tensors: Mapping[str, Tensor], old: ahp.Layout, new: ahp.Layout, fill: Mapping[str, Tensor]
) -> Tensors:
    return {
        name: slot.move(tensor, new[slot.name], fill[name].to(tensor) if fill else None)
        for slot in old.values()
        for name in (slot.name, *slot.aliases)
        if (tensor := tensors.get(name)) is not None
    }
