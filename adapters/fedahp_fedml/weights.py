"""Move weights in and out of the user's trainer or aggregator, through its own two methods."""

from __future__ import annotations

import glob
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import fedahp_plugins as ahp


class Weights:
    """`owner` is a `ClientTrainer` or a `ServerAggregator`."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        given, held = owner.get_model_params(), self.model.state_dict()
        if not isinstance(given, Mapping) or not all(
            isinstance(value, Tensor) and name in held and value.shape == held[name].shape
            for name, value in given.items()
        ):
            raise ahp.ModelError(
                f"{type(owner).__name__}.get_model_params gives something other than tensors of "
                "its model under their own names, so we cannot tell what to prune. Return "
                "self.model.state_dict(), or a part of it."
            )
        self._names = list(given)
        self._parameters = dict(self.model.named_parameters())

    @property
    def model(self) -> nn.Module:
        model: nn.Module = self.owner.model
        return model

    @property
    def withheld(self) -> list[str]:
        """Patterns for `local_keys`: what `get_model_params` leaves out must never travel."""
        held = self.model.state_dict(keep_vars=True)
        given = {id(held[name]) for name in self._names}  # a tied weight has several names
        return [glob.escape(name) for name, tensor in held.items() if id(tensor) not in given]

    def load(self, shared: Mapping[str, Tensor]) -> None:
        """Resize the model first, so that the user's `set_model_params` finds that all fits."""
        held = self.model.state_dict()
        resized = {n: t for n, t in shared.items() if n in held and held[n].shape != t.shape}
        if resized:
            ahp.load_state_dict(self.model, resized, strict=False)
        # Since our last load, as the simulator's aggregator may have resized the same model.
        before, self._parameters = self._parameters, dict(self.model.named_parameters())
        self._follow({before[n]: p for n, p in self._parameters.items() if n in before})
        state = {**held, **shared}
        self.owner.set_model_params(OrderedDict((name, state[name]) for name in self._names))

    def _follow(self, successors: dict[nn.Parameter, nn.Parameter]) -> None:
        """An optimizer that the trainer keeps gets the resized weights, without their momentum."""
        for kept in vars(self.owner).values():
            for group in kept.param_groups if isinstance(kept, torch.optim.Optimizer) else ():
                for index, old in enumerate(group["params"]):
                    if successors.get(old, old) is not old:
                        group["params"][index] = successors[old]
                        kept.state.pop(old, None)
