"""A round of which the server has only the mean vector. Plugins see it as every client's update."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedahp_plugins.codec.arrays import is_positive
from fedahp_plugins.codec.layout import Tensors
from fedahp_plugins.codec.lazy import Lazy, peek
from fedahp_plugins.codec.model import QuantisedModel
from fedahp_plugins.codec.vector import SUMMED, Part, Vector, VectorLayout
from fedahp_plugins.values import ClientId, Receipt, Update

#: So far below zero, noise alone can carry a variance: in its standard deviations, and at least.
_NOISE_REACH, _ROUNDING_REACH = 6, 1e-3


@dataclass(frozen=True)
class Mean:
    client_ids: list[ClientId]
    parts: VectorLayout
    vector: Vector
    #: The standard deviation of the privacy noise in each entry.
    noise: float

    @property
    def receipts(self) -> list[Receipt]:
        """All alike: no count, loss or time of any one client is there to steer by."""
        notes = {SUMMED: self.noise}
        return [Receipt(c, 1, None, None, {}, notes, 0.0, 0.0, 0, 0, {}) for c in self.client_ids]

    def updates(self, model: QuantisedModel, round_number: int) -> Iterator[Update]:
        pieces = {part.slot.name: (part, values) for part, values in self.parts.split(self.vector)}
        trained = [slot.name for slot in model.layout.with_role("trained")]
        projections = {n: (p.subspace, values) for n, (p, values) in pieces.items() if p.subspace}
        buffers: Tensors = {}
        for slot in model.layout.with_role("buffer", "exact"):
            old = peek(model.weights, slot.name)
            buffers[slot.name] = (
                self._moved(old, *pieces[slot.name]) if slot.name in pieces else old
            )
        for client_id in self.client_ids:
            yield Update(
                client_id,
                round_number,
                model.layout,
                num_examples=1,
                loss=None,
                grad_norm=None,
                seconds=0.0,
                metrics={},
                deltas=Lazy(trained, lambda name: pieces[name][0].change(pieces[name][1])),
                buffers=buffers,
                projection=projections.get,
            )

    def _moved(self, old: Tensor, part: Part, values: Tensor) -> Tensor:
        change = part.change(values)
        if not (old.is_floating_point() or old.is_complex()):
            return (old.long() + change.round().long()).to(old.dtype)
        new = (old + change).to(old.dtype)
        if old.is_complex() or not is_positive(old):
            return new
        # It may be a variance, which noise of a known or an unknown size must not make negative.
        noise = self.noise or (math.inf if self.parts.noised else 0)
        reach = max(_NOISE_REACH * noise, _ROUNDING_REACH)
        return torch.where((new < 0) & (new > -reach), old, new)
