"""Let a pruned Hugging Face model go through `save_pretrained` and `from_pretrained`.

Its config gets the new widths where it has a field for them. What it cannot say, such as fewer
heads in BERT or a lower rank in one adapter, is saved with zeros in the pruned places.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fedahp_plugins.codec.layout import Layout, Slot
from fedahp_plugins.errors import ModelError
from fedahp_plugins.structure.shapes import owners

#: On each layer that the server cut: tensor name to slot, which says where the zeros go.
_SLOTS = "_fedahp_slots"
#: Config fields that set a width in every block. Those in one tuple change together.
_FIELDS = (
    *[(name,) for name in ("intermediate_size", "hidden_dim", "n_inner", "d_ff", "ffn_dim")],
    ("encoder_ffn_dim",),
    ("decoder_ffn_dim",),
    ("num_attention_heads", "num_key_value_heads"),
    ("num_heads",),
)

Dimension = tuple[str, int]


def is_pretrained(module: nn.Module) -> bool:
    return _is_a(module, "PreTrainedModel") or _is_a(module, "PeftModel")


def _is_a(module: nn.Module, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(module).__mro__)


def note_resize(model: nn.Module, changed: Sequence[nn.Module], layout: Layout | None) -> None:
    """After a resize, to `layout` if that is known."""
    holders = [module for module in model.modules() if is_pretrained(module)]
    for layer in changed if holders else ():
        vars(layer).pop(_SLOTS, None)
    if holders and layout is not None:
        slots = {name: slot for slot in layout.values() for name in (slot.name, *slot.aliases)}
        for key, layer, leaf in owners(model):
            if key in slots and (slots[key].kept or _SLOTS in vars(layer)):
                vars(layer).setdefault(_SLOTS, {})[leaf] = slots[key]
    for holder in holders if changed else ():
        vars(holder)["save_pretrained"] = _Save(holder)


def config_dimensions(model: nn.Module) -> dict[str, set[Dimension]]:
    """For each field of the configs in `model`, the dimensions of tensors whose length it sets."""
    if _is_a(model, "PreTrainedModel"):
        return {names[0]: dimensions for names, dimensions in _fields(model).items()}
    return {
        f"{name}.{field}": {(f"{name}.{key}", dim) for key, dim in dimensions}
        for name, child in model.named_children()
        for field, dimensions in config_dimensions(child).items()
    }


class _Save:
    """Stands in for the model's own method."""

    def __init__(self, model: nn.Module) -> None:
        # It shares the layers. The model itself would make a cycle, and keep each copy alive.
        self._model: Any = object.__new__(type(model))
        vars(self._model).update({k: v for k, v in vars(model).items() if k != "save_pretrained"})

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        model = copy.copy(self._model)
        state = options.pop("state_dict", None) or model.state_dict()
        if _is_a(model, "PeftModel"):
            _refuse_a_pruned_base(model)
            shapes = _whole_shapes(model)
        else:
            model.config = _config_for(model, state)
            shapes = _shapes(model, model.config) or _whole_shapes(model)
        return model.save_pretrained(
            *arguments, state_dict=_padded(model, state, shapes), **options
        )


def _slots(model: nn.Module) -> dict[str, Slot]:
    found = {key: vars(layer).get(_SLOTS, {}).get(leaf) for key, layer, leaf in owners(model)}
    return {key: slot for key, slot in found.items() if slot}


def _whole_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {key: slot.full_shape for key, slot in _slots(model).items()}


def _refuse_a_pruned_base(model: nn.Module) -> None:
    for key, slot in _slots(model).items():
        if slot.role == "frozen" and slot.kept:
            raise ModelError(
                f"The frozen '{key}' was pruned, so these adapters no longer fit the original "
                "model. Save model.merge_and_unload() instead."
            )


def _padded(
    model: nn.Module, state: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Tensor]:
    padded, slots = dict(state), _slots(model)
    for key in state.keys() & shapes.keys():
        if state[key].shape != shapes[key]:
            slot = slots.get(key)
            kept = {d: k for d, k in slot.kept.items() if k.sum() == shapes[key][d]} if slot else {}
            if not slot or replace(slot, kept=kept).shape != shapes[key]:
                raise ModelError(
                    f"The config has no field for the shape of '{key}', and only the server's "
                    "model knows where to pad it. Save the model that finish() returns."
                )
            padded[key] = slot.move(state[key], replace(slot, kept=kept))
    return padded


def _config_for(model: Any, state: Mapping[str, Tensor]) -> Any:
    """The config with each field lowered whose tensors were all cut alike."""
    config, whole = model.config, _shapes(model, model.config)
    for names, dimensions in _fields(model).items():
        lengths = [(state[key].shape[d], whole[key][d]) for key, d in dimensions if key in state]
        if lengths:
            lowered = _scaled(config, names, *lengths[0])
            shapes = _shapes(model, lowered)
            if shapes and all(
                shapes[k][d] == state[k].shape[d] for k, d in dimensions if k in state
            ):
                config = lowered
    return config


def _fields(model: Any) -> dict[tuple[str, ...], set[Dimension]]:
    """We build the model with each field halved, and see what changes."""
    whole, fields = _shapes(model, model.config), {}
    for names in _FIELDS:
        if hasattr(model.config, names[0]):
            halved = _shapes(model, _scaled(model.config, names, 1, 2))
            fields[names] = {
                (key, dim)
                for key in whole.keys() & halved.keys()
                for dim, (old, new) in enumerate(zip(whole[key], halved[key], strict=False))
                if new < old
            }
    return {names: dimensions for names, dimensions in fields.items() if dimensions}


def _scaled(config: Any, names: tuple[str, ...], new: int, old: int) -> Any:
    scaled = copy.deepcopy(config)
    for name in names:
        value = getattr(config, name, None)
        if value is None and name == "n_inner":  # GPT-2's default
            value = 4 * config.hidden_size
        if type(value) is int:
            setattr(scaled, name, value * new // old)
    return scaled


def _shapes(model: nn.Module, config: Any) -> dict[str, tuple[int, ...]]:
    """Those of the model that `from_pretrained` would build; none if it would refuse."""
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            built = type(model)(type(config).from_dict(config.to_dict()))
    except Exception:  # each model checks its config in its own way
        return {}
    return {key: tuple(tensor.shape) for key, tensor in built.state_dict().items()}
