"""Lazy layers and quantisation observers get their shapes only from a forward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fedahp_plugins.errors import ModelError
from fedahp_plugins.structure.copies import copy_model
from fedahp_plugins.structure.inputs import brief, run


def settled(model: nn.Module, inputs: Any, seed: int) -> nn.Module:
    """`model`, which must be our own copy, with the shapes that training will give it."""
    if inputs is None or not any(map(_is_late, model.state_dict(keep_vars=True).values())):
        return model
    scratch = copy_model(model)
    modes = [layer.training for layer in scratch.modules()]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            run(scratch.eval(), inputs)
    except Exception as error:  # the user's forward can raise anything
        if not any(map(nn.parameter.is_lazy, model.parameters())):
            return model
        raise ModelError(
            f"The model has lazy layers, and fails on the example inputs ({brief(error)}). "
            "Correct those, or run the model once to initialise it."
        ) from error
    for layer, training in zip(scratch.modules(), modes, strict=False):
        layer.training = training
    return scratch


def _is_late(entry: object) -> bool:
    """Observers start empty, or with an infinite range."""
    if not isinstance(entry, Tensor):
        return False
    if nn.parameter.is_lazy(entry) or not entry.numel():
        return True
    return entry.dim() == 0 and entry.is_floating_point() and bool(entry.isinf())
