"""What an app shares: its initial arrays say which tensors, and where training starts."""

from __future__ import annotations

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any

from flwr.app import ArrayRecord
from torch import Tensor, nn

import fedahp_plugins as ahp
from fedahp_flower.arrays import Naming, is_positional


@dataclass(frozen=True)
class Shared:
    #: What our server is built from: the model with the initial arrays, or else those alone.
    start: Any
    naming: Naming
    #: The user's `local_keys`, and the model's tensors that the app does not send.
    local_keys: tuple[str, ...]


def share(arrays: ArrayRecord, model: nn.Module | None, local_keys: Sequence[str]) -> Shared:
    if model is None or _adapter_keys(arrays, model):
        # PEFT's frozen base leaves nothing to prune, and may be too large to copy.
        naming = Naming(list(arrays), is_positional(arrays))
        return Shared(naming.state(arrays), naming, tuple(local_keys))
    naming = _naming(arrays, model, local_keys)
    state = model.state_dict(keep_vars=True)
    sent = {id(state[name]) for name in naming.names}
    unsent = [n for n, t in state.items() if isinstance(t, Tensor) and id(t) not in sent]
    start = loaded(model, arrays, local_keys)
    return Shared(start, naming, (*local_keys, *map(glob.escape, unsent)))


def loaded(model: nn.Module, arrays: ArrayRecord, local_keys: Sequence[str]) -> nn.Module:
    """A copy of `model` with the app's arrays."""
    copy = ahp.copy_model(model)
    if keys := _adapter_keys(arrays, model):
        state = Naming(keys, is_positional(arrays)).state(arrays)
        import_module("peft").set_peft_model_state_dict(copy, state)
    else:
        copy.load_state_dict(_naming(arrays, model, local_keys).state(arrays), strict=False)
    return copy


def holds_weights(arrays: ArrayRecord) -> bool:
    """Whether these are numbers, some of which can learn, and not trees or other bytes."""
    try:
        tensors = arrays.to_torch_state_dict().values()
    except TypeError:
        return False
    return any(t.numel() and (t.is_floating_point() or t.is_complex()) for t in tensors)


def _adapter_keys(arrays: ArrayRecord, model: nn.Module) -> list[str]:
    """The keys of `get_peft_model_state_dict`, if the arrays are its tensors."""
    if not hasattr(model, "peft_config"):
        return []
    keys = list(import_module("peft").get_peft_model_state_dict(model))
    matches = len(arrays) == len(keys) if is_positional(arrays) else {*arrays} <= {*keys}
    return keys if matches else []


def _naming(arrays: ArrayRecord, model: nn.Module, local_keys: Sequence[str]) -> Naming:
    state = {name: t for name, t in model.state_dict().items() if isinstance(t, Tensor)}
    given = list(arrays.to_torch_state_dict().values())
    for names in _choices(arrays, model, state, local_keys):
        if [array.shape for array in given] == [state[name].shape for name in names]:
            dtypes = {
                name: str(array.dtype).removeprefix("torch.")
                for name, array in zip(names, given, strict=True)
                if array.dtype != state[name].dtype
            }
            return Naming(names, is_positional(arrays), dtypes)
    raise ahp.ModelError(
        f"The {len(given)} initial arrays do not have the shapes of the model's tensors, so we "
        "cannot tell which is which. Give FedAHPStrategy the model that they are from, or no "
        "model. If they are a list that leaves tensors out, name just those in fedahp-local-keys."
    )


def _choices(
    arrays: ArrayRecord, model: nn.Module, state: Mapping[str, Tensor], local_keys: Sequence[str]
) -> list[list[str]]:
    """Which of the model's tensors the arrays may be."""
    if is_positional(arrays):
        parameters = dict(model.named_parameters())
        trained = [name for name, parameter in parameters.items() if parameter.requires_grad]
        whole = [list(state), list(parameters), trained]
        local = {name for name in state for key in local_keys if fnmatchcase(name, key)}
        return [[name for name in names if name not in local] for names in whole]
    if unknown := [name for name in arrays if name not in state]:
        raise ahp.ModelError(
            f"The initial arrays have keys that the model lacks, such as {unknown[:3]}; its "
            f"own look like {list(state)[:3]}. Give FedAHPStrategy the model that they are "
            "from, without a prefix from torch.compile or DataParallel on one side only."
        )
    return [list(arrays)]
