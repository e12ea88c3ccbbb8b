"""Give a module's tensors other shapes, and keep its attributes in step."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fedahp_plugins.codec.layout import is_dense
from fedahp_plugins.errors import ModelError
from fedahp_plugins.structure.attention import NarrowAttention, query_of, recount_heads
from fedahp_plugins.structure.layers import kind_of

_REPLACED = "_fedahp_replaced"
_stale_check: list[object] = []


def owners(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """For each parameter and buffer: its key, its layer, and its name there."""
    for path, layer in model.named_modules(remove_duplicate=False):
        for leaf in [*layer._parameters, *layer._buffers]:
            if getattr(layer, leaf) is not None:
                yield f"{path}.{leaf}".removeprefix("."), layer, leaf


def shapes_of(state: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: entry.shape for name, entry in state.items() if is_dense(entry)}


def load_versioned(model: nn.Module, state: Mapping[str, Any], strict: bool) -> Any:
    """Some layers refuse a state dict that does not say which version of them it is from."""
    versioned: Any = OrderedDict(state)
    versioned._metadata = getattr(state, "_metadata", None) or getattr(
        model.state_dict(keep_vars=True), "_metadata", None
    )
    return model.load_state_dict(versioned, strict=strict)


def resize(model: nn.Module, shapes: Mapping[str, tuple[int, ...]]) -> list[nn.Module]:
    """Gives the layers that changed. Their resized tensors hold nothing yet."""
    replacements = {
        id(old): _resized(name, old, shapes[name])
        for name, old in model.state_dict(keep_vars=True).items()
        if name in shapes and isinstance(old, Tensor)
        if nn.parameter.is_lazy(old) or old.shape != shapes[name]
    }
    if not replacements:
        return []
    queries = [(module, query) for module in model.modules() if (query := query_of(module))]
    attentions = [(module, query, _outputs(query)) for module, query in queries]
    changed = []
    for layer in model.modules():
        own = [*layer._parameters.items(), *layer._buffers.items()]
        resized = [(name, old) for name, old in own if id(old) in replacements]
        for name, old in resized:
            setattr(layer, name, replacements[id(old)])
            if isinstance(old, nn.Parameter) and old is not replacements[id(old)]:
                _retire(old)
        if resized:
            changed.append(layer)
            if kind := kind_of(layer):
                kind.describe(layer)
    for module, query, before in attentions:
        if before and before != _outputs(query):
            recount_heads(module, before, _outputs(query))
    _keep_off_nested_tensors(model)
    return changed


def _outputs(layer: Any) -> int:
    kind = kind_of(layer)
    widths = kind and not nn.parameter.is_lazy(layer.weight) and kind.widths(layer)
    return widths[1] if widths else 0


def _keep_off_nested_tensors(model: nn.Module) -> None:
    """Only torch's fused attention takes the nested tensors that its encoder makes."""
    for encoder in model.modules():
        if isinstance(encoder, nn.TransformerEncoder) and any(
            isinstance(layer, NarrowAttention) for layer in encoder.modules()
        ):
            encoder.use_nested_tensor = False


def _resized(name: str, old: Any, shape: tuple[int, ...]) -> Tensor:
    if nn.parameter.is_lazy(old):
        old.materialize(shape)
        materialized: Tensor = old
        return materialized
    # An observer's buffers start as placeholders.
    if len(shape) != old.dim() and (isinstance(old, nn.Parameter) or old.numel() > 1):
        raise ModelError(
            f"'{name}' has shape {tuple(shape)} in the state dict and {tuple(old.shape)} in the "
            "model. Pruning changes only widths, so this is another model: use the same class."
        )
    new: Tensor = old.new_empty(shape)
    if old.dim() == 4 and not old.is_contiguous():
        new = new.contiguous(memory_format=torch.channels_last)
    return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new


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
