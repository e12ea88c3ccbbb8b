"""Between a round's vectors and whole models, for a host whose clipping and noise need those."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fedahp_plugins.codec.layout import Tensors
from fedahp_plugins.codec.vector import Vector

if TYPE_CHECKING:
    from fedahp_plugins.server.server import Server


def model_after(server: Server, vector: Vector) -> Tensors:
    """The server's exact weights, moved by this vector."""
    model = dict(server.run.weights)
    for part, values in server.vector_layout.split(vector):
        model[part.slot.name] = model[part.slot.name] + part.change(values)
    return model


def vector_to(server: Server, model: Mapping[str, Tensor]) -> Vector:
    """Undo `model_after`, in a round without subspaces. What has no place in it is dropped."""
    parts, old = server.vector_layout, server.run.weights
    new = {part.slot.name: model[part.slot.name].cpu() for part in parts.parts}
    return parts.pack({n: torch.where(t == old[n], 0, t - old[n]) for n, t in new.items()})
