"""What training did to the weights that a client received."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fedahp_plugins.codec import heap
from fedahp_plugins.codec.arrays import Arrays, as_tensors
from fedahp_plugins.codec.layout import Layout, Tensors, as_type, real, require_keys
from fedahp_plugins.codec.lazy import Lazy, peek
from fedahp_plugins.codec.tensors import MAX_VALUE, reach
from fedahp_plugins.errors import MessageError


def changes(
    layout: Layout, arrays: Arrays, received: Tensors, partial: bool
) -> tuple[Tensors, Tensors]:
    """The deltas and the buffers."""
    given = as_tensors(arrays, layout)
    for slot in layout.values() if partial else ():
        if slot.name not in given:
            alias = next((name for name in slot.aliases if name in given), None)
            given[slot.name] = given[alias] if alias else peek(received, slot.name).to(slot.dtype)
    require_keys(layout, given)
    layout.check_shapes(given)

    def trained(name: str) -> Tensor:
        return as_type(given[name], layout[name].work_dtype)

    def start(name: str) -> Tensor:
        """A half-precision model started from rounded weights, and that rounding is no update."""
        weight = as_type(peek(received, name), layout[name].dtype)
        return weight if given[name].is_cpu else weight.to(given[name].device)

    names = [
        slot.name
        for slot in layout.with_role("trained", "frozen")
        if slot.role == "trained" or not torch.equal(trained(slot.name), start(slot.name))
    ]

    def delta(name: str) -> Tensor:
        return (as_type(trained(name), layout[name].sum_dtype) - start(name)).contiguous()

    # A large model's are made again at each read, which trades time for memory.
    deltas = Lazy(names, delta) if heap.is_large(layout) else {n: delta(n) for n in names}
    buffers = {slot.name: trained(slot.name) for slot in layout.with_role("buffer", "exact")}
    if not all(reach(real(given[name])) <= MAX_VALUE for name in names):
        raise MessageError(
            "The trained weights hold NaN or infinity, so training diverged, and nothing was "
            "sent. Lower the learning rate, or check this client's data."
        )
    return deltas, buffers


def norm_of(deltas: Tensors) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(peek(deltas, name))) for name in deltas))
