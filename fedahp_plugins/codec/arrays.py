"""Named or listed arrays of any framework, as named tensors and back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from enum import IntFlag
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fedahp_plugins.codec.layout import Layout, Role, Tensors, is_dense, lay_out, real
from fedahp_plugins.errors import ModelError

Arrays = Mapping[str, Any] | Sequence[Any]


class Form(IntFlag):
    """How the user holds the weights. With no flag set, they are a module's state dict."""

    #: Nothing says which of them are weights, and which running statistics.
    UNLABELLED = 1
    LIST = 2
    NUMPY = 4

    @classmethod
    def of(cls, arrays: Arrays) -> Form:
        named = isinstance(arrays, Mapping)
        entries = arrays.values() if isinstance(arrays, Mapping) else arrays
        in_torch = any(isinstance(entry, Tensor) for entry in entries)
        return cls(cls.UNLABELLED | cls.LIST * (not named) | cls.NUMPY * (not in_torch))

    def dress(self, tensors: Tensors) -> Any:
        """The tensors in this form. They share their memory with it."""
        named = {n: _as_numpy(t) for n, t in tensors.items()} if self & Form.NUMPY else tensors
        return list(named.values()) if self & Form.LIST else named


def as_tensors(arrays: Arrays, names: Iterable[str] | None = None) -> Tensors:
    """The numeric entries. A list's go by `names`, or else by their positions."""
    if isinstance(arrays, Mapping):
        for name, entry in arrays.items():
            if not isinstance(name, str) or (_is_tree(entry) and "extra_state" not in name):
                raise ModelError(
                    f"The entry {name!r} is nested, or its key is no text, so it would not be "
                    "trained. Give a flat mapping from names to arrays, or a list of arrays."
                )
        return {n: t for n, entry in arrays.items() if (t := _as_tensor(entry)) is not None}
    if not isinstance(arrays, list | tuple):
        raise ModelError(
            f"The weights are a {type(arrays).__name__}. Pass a torch.nn.Module, or a mapping or "
            "list of arrays."
        )
    keys = list(map(str, range(len(arrays))) if names is None else names)
    tensors = [tensor for entry in arrays if (tensor := _as_tensor(entry)) is not None]
    if not len(keys) == len(tensors) == len(arrays):
        raise ModelError(
            f"The list has {len(tensors)} numeric arrays in place of {len(keys)}, so we cannot "
            "tell which is which. Give all the shared arrays in their order, and nothing else."
        )
    return dict(zip(keys, tensors, strict=True))


def layout_of_arrays(tensors: Tensors, local_keys: Sequence[str]) -> Layout:
    """What has no negative entry may be a variance, and a vector of its shape may be the mean.

    Both travel as buffers, whose error is relative to each entry.
    """
    floats = {name: t for name, t in tensors.items() if t.is_floating_point() or t.is_complex()}
    variances = {name for name, tensor in floats.items() if is_positive(tensor)}
    shapes = {floats[name].shape for name in variances if floats[name].squeeze().dim() == 1}

    def role(name: str, tensor: Tensor) -> Role:
        if name not in floats or not tensor.isfinite().all():
            return "exact"
        return "buffer" if name in variances or tensor.shape in shapes else "trained"

    return lay_out(tensors, role, local_keys)


def is_positive(tensor: Tensor) -> bool:
    """Whether some entry is above zero, and none below."""
    flat = real(tensor).reshape(-1)
    return bool(len(flat) and flat[:256].min() >= 0 and flat.min() >= 0 and flat.max() > 0)


def _is_tree(entry: object) -> bool:
    return isinstance(entry, Mapping) and any(
        hasattr(leaf, "shape") or _is_tree(leaf) for leaf in entry.values()
    )


def _as_tensor(entry: Any) -> Tensor | None:
    if isinstance(entry, Tensor):
        return entry.detach() if is_dense(entry) and not is_lazy(entry) else None
    if not (hasattr(entry, "__array__") or isinstance(entry, int | float)):
        return None
    array = np.require(entry, requirements=["C", "W"])
    if array.dtype.name == "bfloat16":  # JAX adds this type to numpy, and torch does not know it
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array) if array.dtype.kind in "biufc" else None


def _as_numpy(tensor: Tensor) -> Any:
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy()
    return tensor.view(torch.int16).numpy().view("bfloat16")
