"""Trace a model with torch.export, leaving free every size of input that the model does."""

from __future__ import annotations

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fedahp_plugins.structure.copies import copy_model, unwrapped
from fedahp_plugins.structure.inputs import as_call, tensors_in
from fedahp_plugins.structure.pretrained import is_pretrained


def trace_program(model: nn.Module, inputs: Any) -> torch.export.ExportedProgram:
    plain = unwrapped(copy_model(model)).cpu().eval()
    for parameter in plain.parameters():  # the archive cannot hold channels_last
        parameter.data = parameter.data.contiguous()
    for module in filter(is_pretrained, plain.modules()):
        if getattr(getattr(module, "config", None), "use_cache", False):
            vars(module.config)["use_cache"] = False  # a program cannot return the cache object
    # Copies, since the tracer takes one tensor that is given twice for one input.
    given = tree_map_only(Tensor, lambda x: x.detach().cpu().clone(), as_call(inputs))
    fixed = _trace(plain, given, 0)  # first, since it is much the quickest to fail
    several = tree_map_only(Tensor, _batch_of_several, given)
    for free_dims in None, 1:  # every size; failing that, the batch's alone
        with suppress(Exception):  # the user's forward can raise anything
            return _trace(plain, several, free_dims)
    return fixed


def _trace(model: nn.Module, call: Any, free_dims: int | None) -> torch.export.ExportedProgram:
    shapes = torch.export.ShapesCollection()
    for tensor in tensors_in(call):
        shapes[tensor] = dict.fromkeys(range(tensor.dim())[:free_dims], torch.export.Dim.AUTO)
    with _quietly():
        program = torch.export.export(model, *call, dynamic_shapes=shapes, strict=False)
    # The examples may be someone's data, but the loaded program needs some to check its inputs.
    # torch 2.6 has no setter.
    program._example_inputs = tree_map_only(Tensor, torch.zeros_like, call)
    return program


@contextmanager
def _quietly() -> Iterator[None]:
    """The tracer logs each size that turns out fixed, and prints the whole graph on failure."""
    log = logging.getLogger("torch._export.non_strict_utils")
    disabled, log.disabled = log.disabled, True
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        log.disabled = disabled


def _batch_of_several(example: Tensor) -> Tensor:
    """torch.export takes a size of one for a constant."""
    return torch.cat([example, example]) if example.shape[:1] == (1,) else example
