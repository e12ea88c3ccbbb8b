"""FedML's differential privacy. Its own code clips and adds the noise."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable
from typing import Any

import fedahp_plugins as ahp
from fedahp_fedml.rule import Rule
from fedahp_fedml.switches import solution_of
from fedahp_plugins.codec.vector import Vector, read_vector, write_vector
from fedahp_plugins.hosting.vectors import model_after, vector_to
from fedahp_plugins.server.server import Evaluate

_COUNT = struct.Struct("<d")


def with_privacy(config: ahp.Config, args: Any) -> ahp.Config:
    if config.is_summed:
        raise ahp.ConfigError(
            f"privacy is '{config.privacy}', but under FedML that option would mask and noise "
            "nothing. Leave it out, and set enable_dp."
        )
    if solution_of(args) != "cdp":
        return config.replace(privacy="local") if solution_of(args) else config
    # FedML clips weights, and not updates, so it needs every entry of each model.
    return config.replace(privacy="central", aggregation="updates")


def upload_of(client: ahp.Client, weights: Any, size: int) -> bytes:
    return _COUNT.pack(size) + write_vector(client.send_vector(weights, clipping_norm=math.inf))


class CentralServer(ahp.Server):
    """Keeps the uploads apart. The run gets only what the aggregator's noise has been added to."""

    def __init__(
        self, model: Any, inputs: Any, config: Any, plugins: Iterable[object], **rest: Any
    ):
        (self._rule,) = (plugin for plugin in plugins if isinstance(plugin, Rule))
        super().__init__(model, inputs, config, [p for p in plugins if p is not self._rule], **rest)
        self._vectors: dict[ahp.ClientId, tuple[float, Vector]] = {}
        self._upload_bytes = 0

    def receive(self, client_id: ahp.ClientId, upload: bytes, seconds: float | None = None) -> None:
        parts = self.vector_layout
        vector = parts.checked(read_vector(upload[_COUNT.size :], parts.length))
        (size,) = _COUNT.unpack_from(upload)
        if not 0 < size < math.inf:
            raise ahp.MessageError(f"The upload is of {size} examples, and cannot be weighted.")
        self._vectors[client_id], self._upload_bytes = (size, vector), len(upload)

    def end_round(self, evaluate: Evaluate | None = None) -> ahp.RoundReport:
        vectors, self._vectors = self._vectors, {}
        if clients := [client for client in self.run.cohort if client in vectors]:
            models = [(vectors[c][0], model_after(self, vectors[c][1])) for c in clients]
            noised = self._rule.apply(self.run.layout, self.run.weights, models)
            self.receive_mean(clients, vector_to(self, noised), upload_bytes=self._upload_bytes)
        return super().end_round(evaluate)
