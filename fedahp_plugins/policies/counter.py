"""Counter aggregation (FedAHP eqs. 9-11): average each weight over the clients that sent it.

With whole uploads it is FedAvg. It serves prefixes, sub-models and dropped layers alike.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedahp_plugins import Aggregation, Run, Update, hookimpl
from fedahp_plugins.codec import heap
from fedahp_plugins.codec.layout import Slot
from fedahp_plugins.codec.lazy import peek
from fedahp_plugins.codec.subspace import Subspace

#: Coding noise is sized for the whole cohort. A place that few sent must not get theirs in full.
_MIN_SHARE_WITH_CODEC = 0.25
#: This many masks, at a bit for each entry, take the room of a float32 count.
_MAX_MASKS = 32


class _Count:
    """Count for one tensor. A cohort has few distinct masks, so it is added up only when read."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._total: Tensor | float = 0.0
        self._masks: dict[bytes, bytes] = {}
        self._pending: list[tuple[bytes | None, float]] = []

    def add(self, mask: Tensor | None, share: float) -> None:
        bits = None
        if mask is not None:
            bits = np.packbits(mask.bool().expand_as(self._like).numpy()).tobytes()
            bits = self._masks.setdefault(bits, bits)
        self._pending.append((bits, share))
        if len(self._masks) >= _MAX_MASKS or isinstance(self._total, Tensor):
            self.total()

    def total(self) -> Tensor | float:
        for bits, share in self._pending:
            if bits is None:
                self._total += share
                continue
            if not isinstance(self._total, Tensor):
                self._total = torch.full_like(self._like, self._total)
            mask = np.unpackbits(np.frombuffer(bits, np.uint8), count=self._like.numel())
            self._total.add_(torch.from_numpy(mask).view_as(self._like), alpha=share)
        self._masks, self._pending = {}, []
        return self._total


class _Mean:
    """Sum and Count for one tensor, with sample counts scaled to add up to one."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        dtype = (
            torch.promote_types(slot.dtype, torch.float64)
            if slot.role == "exact"
            else slot.sum_dtype
        )
        self._sum = torch.zeros(slot.shape, dtype=dtype)
        self._count = _Count(self._sum.real)

    def add(self, sent: Slot, values: Tensor, mask: Tensor | None, share: float) -> None:
        if sent.shape != self._slot.shape:
            mask = sent.move(
                torch.ones(sent.shape, dtype=torch.bool) if mask is None else mask, self._slot
            )
            values = sent.move(values, self._slot)
        self._sum.add_(values, alpha=share)
        self._count.add(mask, share)

    def result(self, min_share: float = 0.0) -> Tensor:
        """Where nobody sent anything, Sum is zero, and the paper's tiny constant keeps it so."""
        count = torch.as_tensor(self._count.total(), dtype=self._sum.real.dtype)
        return self._sum.div_(count.clamp_(min=max(min_share, 1e-30)))

    def result_or(self, old: Tensor) -> Tensor:
        return torch.where(torch.as_tensor(self._count.total()) > 0, self.result(), old)


class _Deltas:
    """The mean of one tensor's deltas. Those in one subspace are summed there, and spread once."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._dense: _Mean | None = None
        self._projected: dict[Subspace, tuple[Tensor, float]] = {}

    def add(self, update: Update, share: float) -> float:
        """Gives the delta's squared norm."""
        name, sent = self._slot.name, update.layout[self._slot.name]
        if sent.shape == self._slot.shape and (projection := update.projection(name)):
            subspace, values = projection
            total, shares = self._projected.get(subspace, (0, 0.0))
            self._projected[subspace] = total + share * values, shares + share
        else:
            values = peek(update.deltas, name)
            self._dense = self._dense or _Mean(self._slot)
            self._dense.add(sent, values, update.masks.get(name), share)
        return float(torch.linalg.vector_norm(values)) ** 2

    @property
    def projection(self) -> tuple[Subspace, Tensor] | None:
        if self._dense or len(self._projected) != 1:
            return None
        ((subspace, (coordinates, _)),) = self._projected.items()
        return subspace, coordinates

    def result(self, min_share: float) -> Tensor:
        if projection := self.projection:
            return self._slot.from_real(projection[0].spread(projection[1]))
        mean = self._dense or _Mean(self._slot)
        for subspace, (total, share) in self._projected.items():
            mean.add(self._slot, self._slot.from_real(subspace.spread(total / share)), None, share)
        # A frozen tensor travels only if it changed, so a client that left it out has a say too.
        return mean.result(1.0 if self._slot.role == "frozen" else min_share)


class CounterAggregation:
    name = "counter"
    needs = "nothing"

    @hookimpl
    def on_aggregate(self, run: Run, aggregation: Aggregation) -> None:
        layout, old, new = run.layout, aggregation.previous, aggregation.weights
        total = sum(receipt.num_examples for receipt in aggregation.receipts)
        deltas: dict[str, _Deltas] = {}
        extras: dict[tuple[str, str], _Mean] = {}
        buffers = _Buffers(aggregation)
        for index, update in enumerate(aggregation.updates()):
            share = update.num_examples / total
            for name in update.deltas if index else heap.trimming(update.deltas, layout):
                energy = deltas.setdefault(name, _Deltas(layout[name])).add(update, share)
                aggregation.energies.setdefault(name, {})[index] = energy
            buffers.add(update, share)
            for group, tensors in update.tensors.items():
                for name, tensor in tensors.items():
                    if (group, name) not in extras:
                        extras[group, name] = _Mean(layout[name])
                    extras[group, name].add(update.layout[name], tensor, None, share)

        min_share = _MIN_SHARE_WITH_CODEC if run.config.codec else 0.0
        for name in heap.trimming(list(deltas), layout):
            mean = deltas.pop(name)
            if projection := mean.projection:
                aggregation.projections[name] = projection[0], projection[1] * run.config.eta
            new[name] = mean.result(min_share).mul_(run.config.eta).add_(old[name])
        new.update(buffers.changed())
        for (group, name), extra in extras.items():
            aggregation.tensors.setdefault(group, {})[name] = extra.result()
        aggregation.mean = dict(new)


class _Buffers:
    def __init__(self, aggregation: Aggregation) -> None:
        self._layout, self._old = aggregation.layout, aggregation.previous
        self._means = {s.name: _Mean(s) for s in self._layout.with_role("buffer", "exact")}
        self._changed: set[str] = set()
        self._any_whole = not all(receipt.kept for receipt in aggregation.receipts)

    def add(self, update: Update, share: float) -> None:
        # From its first narrower layer on, a sub-model's statistics would not fit the whole.
        for name, sent in update.layout.items():
            if self._any_whole and sent.shape != self._layout[name].shape:
                break
            if name not in update.buffers:
                continue
            value, before = update.buffers[name], self._layout[name].move(self._old[name], sent)
            if not torch.equal(value, before):
                self._changed.add(name)
            if _counts(value):
                value = (value.long() - before.long()).double()  # a float cannot hold 2**53 + 1
            self._means[name].add(sent, value, None, share)

    def changed(self) -> Iterator[tuple[str, Tensor]]:
        for name in self._changed:
            old, mean = self._old[name], self._means[name]
            new = old.long() + mean.result().round().long() if _counts(old) else mean.result_or(old)
            yield name, new.to(old.dtype)


def _counts(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())
