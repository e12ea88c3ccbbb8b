"""Load a state dict into a model of another width."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fedahp_plugins.codec import heap
from fedahp_plugins.codec.layout import Layout, require_keys
from fedahp_plugins.errors import ModelError

_REPLACED = "_fedahp_replaced"
_stale_check: list[object] = []


@dataclass
class Unpadding:
    layout: Layout
    #: Whether `load_state_dict` was called, and so the model really shrank.
    used: bool = False


_unpadding: ContextVar[Unpadding | None] = ContextVar("unpadding", default=None)


@contextmanager
def unpadding(layout: Layout) -> Iterator[Unpadding]:
    """For an adapter that hands padded weights to users: our loader crops them meanwhile."""
    notice = Unpadding(layout)
    token = _unpadding.set(notice)
    try:
        yield notice
    finally:
        _unpadding.reset(token)


def load_state_dict(model: nn.Module, state: Mapping[str, Tensor], strict: bool = True) -> Any:
    """As `model.load_state_dict`, but first resizes layers in place, larger or smaller.

    Types, devices, frozen and tied weights are kept. A resized weight is a new `Parameter`, so
    an optimizer made earlier raises at its next step, and must be made again.
    """
    if notice := _unpadding.get():
        state, notice.used = notice.layout.crop(state), True
    current = model.state_dict(keep_vars=True)
    if strict or not current.keys() & state.keys():
        require_keys(current, state)
    if strict and (extra := [name for name in state if name not in current]):
        raise ModelError(
            f"The model has no place for {len(extra)} keys, such as {extra[:3]}. "
            "Use the same model class on both sides, or pass strict=False."
        )
    tensors = [n for n, old in current.items() if n in state and isinstance(old, Tensor)]
    _resize(model, {name: state[name].shape for name in tensors})
    return model.load_state_dict(state, strict=strict)


def load_one_by_one(model: nn.Module, layout: Layout, make: Callable[[str], Tensor]) -> None:
    """Load `make(name)` for each tensor of `layout`, with no second model in memory."""
    _resize(model, {name: slot.shape for name, slot in layout.items()})
    heap.trim(layout)
    own = model.state_dict()
    filled = {name: own[name].copy_(make(name)) for name in layout}
    model.load_state_dict(layout.with_aliases(filled), strict=False)  # for the model's own hooks


def _resize(model: nn.Module, shapes: Mapping[str, tuple[int, ...]]) -> None:
    replacements = {
        id(old): _resized(name, old, shapes[name])
        for name, old in model.state_dict(keep_vars=True).items()
        if name in shapes and old.shape != shapes[name]
    }
    for module in model.modules() if replacements else ():
        own = [*module._parameters.items(), *module._buffers.items()]
        resized = [(name, old) for name, old in own if id(old) in replacements]
        for name, old in resized:
            setattr(module, name, replacements[id(old)])
            if isinstance(old, nn.Parameter):
                _retire(old)
        if resized:
            _update_widths(module)


def _resized(name: str, old: Tensor, shape: tuple[int, ...]) -> Tensor:
    if len(shape) != old.dim():
        raise ModelError(
            f"'{name}' has shape {tuple(shape)} in the state dict and {tuple(old.shape)} in the "
            "model. Pruning changes only widths, so this is another model: use the same class."
        )
    new = old.new_empty(shape)
    if old.dim() == 4 and not old.is_contiguous():
        new = new.contiguous(memory_format=torch.channels_last)
    return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new


def is_transposed_linear(module: nn.Module) -> bool:
    """Whether this is transformers' `Conv1D`: a linear layer whose weight is (in, out)."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_depthwise(conv: Any) -> bool:
    return bool(1 < conv.groups == conv.in_channels == conv.out_channels)


def _update_widths(module: Any) -> None:
    """Bring the attributes that describe a layer in line with its tensors."""
    if isinstance(module, nn.modules.conv._ConvNd):
        first, second = module.weight.shape[:2]
        if is_depthwise(module):
            module.groups = first
        widths = (first, second * module.groups)
        module.in_channels, module.out_channels = widths if module.transposed else widths[::-1]
    elif isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, nn.modules.batchnorm._NormBase):
        sized: Any = module.weight if module.affine else module.running_mean
        module.num_features = len(sized)
    elif isinstance(module, nn.GroupNorm):
        module.num_channels = len(module.weight)
    elif isinstance(module, nn.LayerNorm):
        module.normalized_shape = tuple(module.weight.shape)
    elif isinstance(module, nn.PReLU):
        module.num_parameters = len(module.weight)
    elif isinstance(module, nn.Embedding):
        module.num_embeddings, module.embedding_dim = module.weight.shape
    elif isinstance(module, nn.LSTM):
        gates, module.input_size = module.get_parameter("weight_ih_l0").shape
        module.hidden_size = gates // 4
    elif is_transposed_linear(module):
        module.nx, module.nf = module.weight.shape


def _retire(parameter: nn.Parameter) -> None:
    setattr(parameter, _REPLACED, True)
    if not _stale_check:
        _stale_check.append(register_optimizer_step_pre_hook(_refuse_stale_optimizer))


def _refuse_stale_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if any(hasattr(p, _REPLACED) for group in optimizer.param_groups for p in group["params"]):
        raise ModelError(
            "This optimizer was made before the model was resized, so it would train weights "
            "that the model no longer has. Rebuild the optimizer after load_state_dict."
        )
