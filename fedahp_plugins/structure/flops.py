"""Count a forward pass's multiply-accumulates with fvcore."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fedahp_plugins.structure.copies import copy_model, make_eager
from fedahp_plugins.structure.inputs import brief, run, tensors_in


@dataclass(frozen=True)
class FlopCount:
    """FLOPs for one example in eval mode; as in fvcore, a multiply-accumulate is one."""

    total: int | None  # None if the model cannot be traced
    by_module: dict[str, int] = field(default_factory=dict)
    uncounted: tuple[str, ...] = ()


class _Applied(nn.Module):
    """Gives the tracer tensors in and tensors out, whatever the model's own signature."""

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        super().__init__()
        self.model = model
        self.call = lambda: run(model, inputs)

    def forward(self, *_: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.call())


def count_flops(model: nn.Module, inputs: Any) -> FlopCount:
    with warnings.catch_warnings(action="ignore"):  # it uses the deprecated TorchScript
        from fvcore.nn import FlopCountAnalysis  # slow, and only servers need it

    tensors = tuple(tensors_in(inputs))
    # A copy that shares the weights: the user's model keeps its mode, and gets no hooks.
    scratch = make_eager(copy_model(model, share_parameters=True)).eval()
    analysis = FlopCountAnalysis(_Applied(scratch, inputs), tensors)
    analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    analysis.set_op_handle("aten::scaled_dot_product_attention", _attention)
    for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        analysis.set_op_handle(f"aten::{kind}", _recurrent)
    try:
        # Gradients keep torch's attention layers off their fused path, which fvcore cannot see.
        with warnings.catch_warnings(), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            counts = analysis.by_module()
    except Exception as error:  # the user's forward can raise anything
        return FlopCount(None, uncounted=(f"everything ({brief(error)})",))
    batch = len(tensors[0]) if tensors and tensors[0].dim() > 1 else 1
    by_module = {
        name.removeprefix("model."): round(count / batch)
        for name, count in counts.items()
        if name.startswith("model.")
    }
    return FlopCount(
        round(counts[""] / batch), by_module, tuple(sorted(analysis.unsupported_ops()))
    )


def _shape(value: Any) -> list[int]:
    return list(value.type().sizes())


def _attention(inputs: list[Any], outputs: list[Any]) -> int:
    query, key, value = map(_shape, inputs[:3])
    return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _recurrent(inputs: list[Any], outputs: list[Any]) -> int:
    packed = inputs[3].node().kind() == "prim::ListConstruct"
    weights = map(_shape, inputs[3 if packed else 2].node().inputs())
    return math.prod(_shape(inputs[0])[:-1]) * sum(math.prod(w) for w in weights if len(w) == 2)
