"""A federation's clients, and what a checkpoint must hold of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import fedahp_plugins as ahp
from fedahp_plugins.codec.packing import DTYPES, dtype_name


class Clients:
    def __init__(self, plugins: list[object]) -> None:
        self._plugins = plugins
        self._clients: dict[str, ahp.Client] = {}
        self.local_states: dict[str, dict[str, Tensor]] = {}

    def __getitem__(self, client_id: ahp.ClientId) -> ahp.Client:
        key = str(client_id)
        if key not in self._clients:
            self._clients[key] = ahp.Client(client_id, self._plugins)
        return self._clients[key]

    def dump(self) -> dict[str, Any]:
        """A client that has only the model is left out: its next download replaces that."""
        return {
            "clients": {key: c.to_bytes() for key, c in self._clients.items() if c.has_state},
            "local_states": {
                key: {name: value for name, value in state.items() if _storable(value)}
                for key, state in self.local_states.items()
            },
        }

    def load(self, data: Mapping[str, Any]) -> None:
        self._clients, self.local_states = (
            {key: ahp.Client.from_bytes(c, self._plugins) for key, c in data["clients"].items()},
            {key: dict(state) for key, state in data["local_states"].items()},
        )


def _storable(value: object) -> bool:
    """`local_keys` also takes what our formats cannot hold, such as complex tensors."""
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and dtype_name(value.dtype) in DTYPES
    )
