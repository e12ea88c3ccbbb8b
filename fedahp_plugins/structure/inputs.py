"""Run a model on its example inputs, whatever their form."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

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
