"""Copy a model, which `copy.deepcopy` alone cannot always do."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor, nn

from fedahp_plugins.errors import ModelError
from fedahp_plugins.structure.inputs import brief

#: The wrappers that change how a model runs and not what it computes, and where each keeps it.
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "AbstractGradSampleModule": "_module",
}


def copy_model(model: nn.Module, share_parameters: bool = False) -> nn.Module:
    """A deep copy, also of a model that `copy.deepcopy` refuses for its computed tensors."""
    # `weight_norm` and cached activations leave computed tensors on a module.
    memo: dict[int, Any] = {
        id(value): value.detach()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    memo |= {  # torch can copy a lazy parameter, but no lazy buffer
        id(buffer): nn.UninitializedBuffer(device=buffer.device, dtype=buffer.dtype)  # type: ignore[call-arg]
        for buffer in model.buffers()
        if nn.parameter.is_lazy(buffer)
    }
    if share_parameters:
        memo |= {id(parameter): parameter for parameter in model.parameters()}
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:  # the user's attributes can raise anything
        raise ModelError(
            f"The model cannot be copied ({brief(error)}), and we never change yours. "
            "Keep files, locks and the like outside the module."
        ) from error


def unwrapped(model: nn.Module) -> nn.Module:
    """`model` without the wrappers of torch.compile and the like, at any depth. Pass a copy."""
    if (inner := _inner(model)) is not None:
        return unwrapped(inner)
    for name, child in model._modules.items():
        if child is not None:
            model._modules[name] = unwrapped(child)
    return model


def make_eager(model: nn.Module) -> nn.Module:
    """Let the wrappers in `model` only call what they hold, and keep its keys. Pass a copy."""
    for module in list(model.modules()):
        if (inner := _inner(module)) is not None:
            vars(module)["forward"] = inner.__call__
    return model


def _inner(module: nn.Module) -> nn.Module | None:
    names = (_WRAPPERS.get(kind.__name__) for kind in type(module).__mro__)
    return next((getattr(module, name) for name in names if name), None)
