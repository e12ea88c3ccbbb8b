"""Counter aggregation (FedAHP eqs. 9-11): average each weight over the clients that sent it.

With whole uploads it is FedAvg. It serves prefixes, sub-models and dropped layers alike.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from fedahp_plugins import Aggregation, Run, hookimpl
from fedahp_plugins.codec.layout import Slot
from fedahp_plugins.codec.lazy import peek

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
        self._sum = torch.zeros(slot.shape, dtype=_sum_dtype(slot))
        self._count = _Count(self._sum)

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
        count = torch.as_tensor(self._count.total(), dtype=self._sum.dtype)
        return self._sum.div_(count.clamp_(min=max(min_share, 1e-30)))

    def result_or(self, old: Tensor) -> Tensor:
        return torch.where(torch.as_tensor(self._count.total()) > 0, self.result(), old)


class CounterAggregation:
    name = "counter"

    @hookimpl
    def on_aggregate(self, run: Run, aggregation: Aggregation) -> None:
        old, new = aggregation.previous, aggregation.weights
        total = sum(receipt.num_examples for receipt in aggregation.receipts)
        means = {s.name: _Mean(s) for s in run.layout.with_role("trained", "buffer", "exact")}
        changed = set()
        any_whole = not all(receipt.kept for receipt in aggregation.receipts)
        for update in aggregation.updates():
            share = update.num_examples / total
            for name in update.deltas:
                delta = peek(update.deltas, name)
                means[name].add(update.layout[name], delta, update.masks.get(name), share)
            # From its first narrower layer on, a sub-model's statistics would not fit the whole.
            for name, sent in update.layout.items():
                if any_whole and sent.shape != run.layout[name].shape:
                    break
                if name not in update.buffers:
                    continue
                value = update.buffers[name]
                before = run.layout[name].move(old[name], sent)
                if not torch.equal(value, before):
                    changed.add(name)
                if sent.role == "exact" and not value.is_floating_point():
                    value = (value.long() - before.long()).double()  # a float cannot hold 2**53 + 1
                means[name].add(sent, value, None, share)

        min_share = _MIN_SHARE_WITH_CODEC if run.config.codec else 0.0
        for slot in run.layout.with_role("trained"):
            step = means.pop(slot.name).result(min_share)
            new[slot.name] = step.mul_(run.config.eta).add_(old[slot.name])
        for name in changed:
            if old[name].is_floating_point():
                new[name] = means[name].result_or(old[name]).to(old[name].dtype)
            else:
                change = means[name].result().round().long()
                new[name] = (old[name].long() + change).to(old[name].dtype)


def _sum_dtype(slot: Slot) -> torch.dtype:
    return torch.float64 if slot.role == "exact" else slot.work_dtype
