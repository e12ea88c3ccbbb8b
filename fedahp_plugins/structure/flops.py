"""Count a forward pass's multiply-accumulates, from the operators that torch dispatches."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fedahp_plugins.structure.copies import copy_model, make_eager
from fedahp_plugins.structure.inputs import brief, run, tensors_in


@dataclass(frozen=True)
class FlopCount:
    """FLOPs for one example in eval mode; a multiply-accumulate is one."""

    total: int | None  # None if the model fails on the example
    #: A module's count includes those of the modules that it calls.
    by_module: dict[str, int] = field(default_factory=dict)
    uncounted: tuple[str, ...] = ()


def count_flops(model: nn.Module, inputs: Any) -> FlopCount:
    # A copy that shares the weights: the user's model keeps its mode, and gets no hooks.
    scratch = make_eager(copy_model(model, share_parameters=True)).eval()
    counter = _Counter(scratch)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[]),
            torch.enable_grad(),  # a forward pass may take gradients itself
            _unfused_attention(),
            counter,
        ):
            run(scratch, inputs)
    except Exception as error:  # the user's forward can raise anything
        return FlopCount(None, uncounted=(f"everything ({brief(error)})",))
    first = next(iter(tensors_in(inputs)), None)
    batch = len(first) if first is not None and first.dim() > 1 else 1
    by_module = {name: round(count / batch) for name, count in counter.by_module.items()}
    return FlopCount(round(counter.total / batch), by_module, tuple(sorted(counter.uncounted)))


@contextmanager
def _unfused_attention() -> Iterator[None]:
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


class _Counter(TorchDispatchMode):
    """Unlike torch's FlopCounterMode, it names what it skips, and sets no global hooks."""

    def __init__(self, model: nn.Module) -> None:
        from torch.utils.flop_counter import flop_registry  # slow, and only servers need it

        super().__init__()
        self.total = 0
        self.by_module: Counter[str] = Counter()
        self.uncounted: set[str] = set()
        self._registry = flop_registry
        for name, module in islice(model.named_modules(), 1, None):
            with suppress(RuntimeError):  # a scripted module takes no hooks
                module.register_forward_pre_hook(partial(self._mark, name, -1))
                module.register_forward_hook(partial(self._mark, name, 1), always_call=True)

    def _mark(self, name: str, sign: int, *_: Any) -> None:
        self.by_module[name] += sign * self.total

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, operator = kwargs or {}, func.overloadpacket
        result = func(*args, **kwargs)
        name = operator.__name__.strip("_")
        if name in _FORMULAS:
            self.total += _FORMULAS[name](*args)
        elif operator in self._registry:
            self.total += self._registry[operator](*args, **kwargs, out_val=result) // 2
        elif not func.is_view and not _is_free(name, args):
            self.uncounted.add(f"{func.namespace}::{name}")
        return result


def _is_free(name: str, args: Sequence[Any]) -> bool:
    takes_floats = any(tensor.is_floating_point() for tensor in tensors_in(args))
    return not takes_floats or name in _FREE or name.startswith("new_") or name.endswith("_like")


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> int:
    return math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _recurrent(steps: Tensor, weights: Sequence[Tensor], *_: Any) -> int:
    return math.prod(steps.shape[:-1]) * sum(w.numel() for w in weights if w.dim() == 2)


def _norm(values: Tensor, weight: Tensor | None, measures: bool = True) -> int:
    """One to shift and scale, three to measure the statistics, and one for a learned scale."""
    return values.numel() * (1 + 3 * measures + (weight is not None))


#: What torch has no formula for, by an operator's name and from its arguments.
_FORMULAS: dict[str, Callable[..., int]] = {
    "mv": lambda *args: args[0].numel(),
    "scaled_dot_product_flash_attention_for_cpu": _attention,
    "cudnn_rnn": _recurrent,
    "mkldnn_rnn_layer": lambda *args: _recurrent(args[0], args[1:3]),
    "native_batch_norm": lambda *args: _norm(args[0], args[1], args[5]),
    "cudnn_batch_norm": lambda *args: _norm(args[0], args[1], args[5]),
    "native_group_norm": lambda *args: _norm(args[0], args[1]),
    "native_layer_norm": lambda *args: _norm(args[0], args[2]),
}
#: These only move or select entries.
_FREE = {
    *("cat", "stack", "clone", "copy", "to_copy", "unsafe_view", "unsafe_split", "repeat"),
    *("constant_pad_nd", "embedding", "index", "index_select", "gather", "relu"),
    *("max_pool2d_with_indices", "local_scalar_dense"),
}
