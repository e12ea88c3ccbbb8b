"""What a client hands to the user's `train`, and takes back from it: a module, or arrays."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

import fedahp_plugins as ahp
from fedahp_plugins.hosting.local import Entries, copies, local_part, with_local
from fedahp_plugins.hosting.optimizers import KeptOptimizers, watching_optimizers
from fedahp_plugins.structure.local import write_local

Train = Callable[[ahp.ClientId, Any], tuple[Any, ...]]


@dataclass(frozen=True)
class Trained:
    state: Any
    local: Entries
    #: For `Client.send`.
    facts: dict[str, Any]


class ModuleSites:
    """Each turn has a new module, so that nothing passes from one client to the next."""

    def __init__(self, template: nn.Module) -> None:
        self._template = template.train()
        self.start: Mapping[str, Any] = self._template.state_dict()
        self._optimizers = KeptOptimizers()

    def build(self, shared: Any, local: Entries) -> nn.Module:
        model = ahp.copy_model(self._template)
        ahp.load_state_dict(model, shared, strict=False)
        write_local(model, local)
        return model

    def with_local(self, shared: nn.Module, local: Entries) -> nn.Module:
        return with_local(shared, local)

    def train(
        self, train: Train, client_id: ahp.ClientId, model: Any, layout: ahp.Layout
    ) -> Trained:
        with self._optimizers.following(str(client_id), model):
            facts = _facts(train(client_id, model))
        return Trained(model.state_dict(), local_part(model, layout), facts)


class ArraySites:
    def __init__(self, arrays: Any) -> None:
        self.start = copies(_named(arrays))
        self._is_list = not isinstance(arrays, Mapping)

    def build(self, shared: Any, local: Entries) -> Any:
        if self._is_list:
            shared = dict(zip((n for n in self.start if n not in local), shared, strict=True))
        entries = shared | copies(local)
        ordered = {name: entries[name] for name in self.start}
        return list(ordered.values()) if self._is_list else ordered

    def with_local(self, shared: Any, local: Entries) -> Any:
        return self.build(shared, local)  # the server makes `shared` anew each time

    def train(
        self, train: Train, client_id: ahp.ClientId, arrays: Any, layout: ahp.Layout
    ) -> Trained:
        with watching_optimizers(a for a in _named(arrays).values() if isinstance(a, Tensor)):
            result = train(client_id, arrays)
        if isinstance(result, tuple | list) and result and _is_container(result[0]):
            arrays, result = result[0], result[1:]
        facts, state = _facts(result), _named(arrays)
        if self._is_list and len(state) != len(self.start):
            raise ahp.UsageError(
                f"train gave {len(state)} arrays for {len(self.start)}, so we cannot tell which is "
                "which. Give all of them, in their order."
            )
        return Trained(state, local_part(state, layout), facts)


def _is_container(value: object) -> bool:
    return isinstance(value, Mapping | list | tuple)


def _named(arrays: Any) -> dict[str, Any]:
    if not _is_container(arrays):
        raise ahp.ModelError(
            f"The model is a {type(arrays).__name__}. Pass a torch.nn.Module, or a mapping or list "
            "of arrays."
        )
    pairs = arrays.items() if isinstance(arrays, Mapping) else enumerate(arrays)
    return {str(name): array for name, array in pairs}


def _facts(result: object) -> dict[str, Any]:
    if not isinstance(result, tuple | list) or len(result) not in (2, 3):
        raise ahp.UsageError(
            f"train returned {reprlib.repr(result)}, so its update cannot be weighted. "
            "Return (num_examples, loss); the loss may be None."
        )
    return dict(zip(("num_examples", "loss", "metrics"), result, strict=False))
