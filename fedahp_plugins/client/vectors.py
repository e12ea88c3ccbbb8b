"""A client's update as the vector that its download asks for."""

from __future__ import annotations

import logging

import numpy as np
import torch
from torch import Tensor

from fedahp_plugins.client.changes import changes
from fedahp_plugins.codec.arrays import Arrays
from fedahp_plugins.codec.layout import Layout, Tensors
from fedahp_plugins.codec.lazy import Lazy, peek
from fedahp_plugins.codec.vector import Vector, VectorLayout, is_usable
from fedahp_plugins.errors import MessageError, ModelError

logger = logging.getLogger("fedahp")


def vector_of(
    layout: Layout, parts: VectorLayout, trained: Arrays, received: Tensors, partial: bool
) -> Vector:
    """Zeros if training diverged: an error would tell the server that about this client."""
    try:
        deltas, buffers = changes(layout, trained, received, partial)
    except MessageError:
        return _nothing(parts)
    if thawed := [name for name in deltas if layout[name].role == "frozen"]:
        raise ModelError(
            f"'{thawed[0]}' has changed, but it is frozen in the server's model, so a sum has no "
            "place for it. Let it require gradients there, or leave it unchanged here."
        )

    def change(name: str) -> Tensor:
        if name in deltas:
            return peek(deltas, name)
        new, old = buffers[name].cpu(), peek(received, name).to(layout[name].dtype)
        wide = torch.promote_types(new.dtype, torch.float64)
        return torch.where(new == old, 0, new.to(wide) - old.to(wide))  # a mask may hold infinity

    vector = parts.pack(Lazy(layout, change))
    return vector if is_usable(vector) else _nothing(parts)


def _nothing(parts: VectorLayout) -> Vector:
    logger.warning("training diverged, so this client's update is zero; lower the learning rate")
    return np.zeros(parts.length)
