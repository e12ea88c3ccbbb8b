"""Run a model on its example inputs, whatever their form."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def as_call(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Arguments and keywords. `inputs` is a tuple of arguments, a dict of them, or one."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def run(model: nn.Module, inputs: Any) -> list[Tensor]:
    """Every tensor in the output."""
    arguments, keywords = as_call(inputs)
    return tensors_in(model(*arguments, **keywords))


def blank(inputs: Any) -> Any:
    """Inputs of the same form, with nothing of anyone's data in them."""
    if isinstance(inputs, Tensor):
        if not (inputs.is_floating_point() or inputs.is_complex()):
            return torch.ones_like(inputs)  # a token, or a mask that hides nothing
        return torch.rand(inputs.shape, generator=torch.Generator().manual_seed(0)).to(inputs)
    if isinstance(inputs, Mapping):
        return {key: blank(item) for key, item in inputs.items()}
    if isinstance(inputs, tuple | list):
        return getattr(inputs, "_make", type(inputs))(map(blank, inputs))
    if isinstance(inputs, np.ndarray):
        return np.ones_like(inputs)
    if hasattr(inputs, "__dataclass_fields__"):
        inputs = copy.copy(inputs)
        vars(inputs).update(blank(vars(inputs)))
    return inputs


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif hasattr(value, "__dataclass_fields__"):
        value = list(vars(value).values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def brief(error: BaseException) -> str:
    """An exception on one line, for a report."""
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
