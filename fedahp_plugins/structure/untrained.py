"""Tell the server's copy of local layers, which nobody trains, from a site's."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fedahp_plugins.codec.layout import is_dense

#: On each layer, so that it survives copying and wrapping: tensor name to digest.
_MARK = "_fedahp_untrained"


def mark_untrained(model: nn.Module, keys: Iterable[str]) -> None:
    """Remember what these entries hold now. Those that training would not change are skipped."""
    layers = dict(model.named_modules(remove_duplicate=False))
    for key in keys:
        path, _, leaf = key.rpartition(".")
        layer = layers.get(path)
        tensor = getattr(layer, leaf, None)
        if is_dense(tensor) and (tensor.requires_grad or leaf.startswith("running_")):
            vars(layer).setdefault(_MARK, {})[leaf] = _digest(tensor)


def untrained_keys(model: nn.Module) -> list[str]:
    """The marked keys, unless one has changed: a site need not use all its local layers."""
    keys = []
    weights_changed: list[bool] = []
    statistics_changed: list[bool] = []
    for path, layer in model.named_modules(remove_duplicate=False):
        for leaf, digest in vars(layer).get(_MARK, {}).items():
            tensor = getattr(layer, leaf, None)
            changed = statistics_changed if leaf.startswith("running_") else weights_changed
            changed.append(not is_dense(tensor) or _digest(tensor) != digest)
            keys.append(f"{path}.{leaf}".removeprefix("."))
    # A mere forward pass in train mode moves the statistics.
    return [] if any(weights_changed or statistics_changed) else keys


def _digest(tensor: Tensor) -> str:
    exact = tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float64))
    return hashlib.sha256(exact.numpy().tobytes()).hexdigest()
