"""Move weights in and out of the user's trainer or aggregator, through its own two methods."""

from __future__ import annotations

import copy
import glob
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from fedml.core import ClientTrainer
from torch import Tensor, nn

import fedahp_plugins as ahp
from fedahp_fedml.replicas import move_replicas
from fedahp_plugins.codec.layout import is_dense
from fedahp_plugins.hosting.local import Entries, local_part
from fedahp_plugins.hosting.optimizers import retarget
from fedahp_plugins.protocol.layouts import pack_selection
from fedahp_plugins.structure.local import Received, follow_prune, write_local


class Weights:
    """`owner` is a `ClientTrainer` or a `ServerAggregator`."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        given, held = owner.get_model_params(), self.model.state_dict()
        if not isinstance(given, Mapping) or not any(map(is_dense, given.values())):
            raise ahp.ModelError(
                f"{type(owner).__name__}.get_model_params gives no mapping of tensors, which is "
                "what FedML's rounds exchange. Return self.model.state_dict(), or a part of it."
            )
        self.names = list(given)
        #: False for tensors under other names, as PEFT gives its adapters. Those are not pruned.
        self.of_model = all(
            name in held and (not is_dense(value) or value.shape == held[name].shape)
            for name, value in given.items()
        )
        self._parameters = self._all_parameters()
        self._layout: ahp.Layout | None = None

    @property
    def model(self) -> nn.Module:
        model: nn.Module = self.owner.model
        return model

    @property
    def withheld(self) -> list[str]:
        """Patterns for `local_keys`: what `get_model_params` leaves out must never travel."""
        if not self.of_model:
            return []
        held = self.model.state_dict(keep_vars=True)
        given = {id(held[name]) for name in self.names}  # a tied weight has several names
        return [glob.escape(name) for name, entry in held.items() if id(entry) not in given]

    def state(self) -> dict[str, Any]:
        """Every entry, withheld ones too."""
        return dict(self.model.state_dict() if self.of_model else self.owner.get_model_params())

    def snapshot(self) -> dict[str, Any]:
        return {
            name: entry.detach().to("cpu", copy=True) if is_dense(entry) else copy.deepcopy(entry)
            for name, entry in self.state().items()
        }

    def load(self, entries: Mapping[str, Any]) -> None:
        """Resize the model first, so that the user's `set_model_params` finds that all fits."""
        held = self.state()
        if resized := {n: e for n, e in entries.items() if _resizes(held.get(n), e)}:
            ahp.load_state_dict(self.model, resized, strict=False)
        if self.of_model and isinstance(entries, Received):
            follow_prune(self.model, entries.local)
        state = self.state() | dict(entries)
        self.owner.set_model_params(OrderedDict((name, state[name]) for name in self.names))

    def load_shared(self, shared: Mapping[str, Tensor], layout: ahp.Layout) -> None:
        """`load`, for a download or the server's model, which a trainer's replicas must fit too."""
        old, self._layout = self._layout or layout.select({}), layout
        if isinstance(self.owner, ClientTrainer) and pack_selection(old) != pack_selection(layout):
            received = shared if isinstance(shared, Received) else Received(shared, {})
            move_replicas(self.owner, old, layout, received)
        self.load(shared)

    def read_local(self, layout: ahp.Layout) -> Entries:
        return local_part(self.model if self.of_model else self.state(), layout)

    def write_local(self, entries: Entries) -> None:
        if entries:
            write_local(self.model, entries) if self.of_model else self.load(entries)

    def renew_optimizers(self) -> None:
        """Any that is an attribute of the owner gets the weights that its models have now."""
        before, self._parameters = self._parameters, self._all_parameters()
        for kept in vars(self.owner).values():
            if isinstance(kept, torch.optim.Optimizer):
                retarget(kept, before, self._parameters)

    def _all_parameters(self) -> dict[str, nn.Parameter]:
        modules = {n: m for n, m in vars(self.owner).items() if isinstance(m, nn.Module)}
        return {
            name: parameter
            for attribute, module in (modules | {"model": self.model}).items()
            for name, parameter in module.named_parameters(attribute)
        }


def _resizes(old: object, new: object) -> bool:
    return isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape != new.shape
