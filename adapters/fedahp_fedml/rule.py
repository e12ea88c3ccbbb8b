"""Run the user's own aggregation, or one of FedML's defences, on the decoded models."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from fedml.core import Context, ServerAggregator
from torch import Tensor, nn

import fedahp_plugins as ahp
from fedahp_fedml.job import Job
from fedahp_fedml.switches import solution_of
from fedahp_fedml.weights import Weights
from fedahp_plugins.codec.layout import Tensors, is_dense
from fedahp_plugins.structure.local import Received

#: Each with its number of examples.
Models = list[tuple[float, Tensors]]


def switches_on_a_rule(args: Any) -> bool:
    switches = "enable_defense", "enable_attack"
    return solution_of(args) == "cdp" or any(getattr(args, name, False) for name in switches)


def rules_of(job: Job, aggregator: Any) -> list[Rule]:
    """The plugin for this aggregator, or none if it takes FedML's plain mean."""

    def overrides(step: str) -> bool:
        method = getattr(getattr(aggregator, step), "__func__", None)
        return method is not getattr(ServerAggregator, step)

    if switches_on_a_rule(job.args) or overrides("on_before_aggregation") or overrides("aggregate"):
        return [Rule(job, aggregator, "updates")]
    return [Rule(job, aggregator, "mean")] if overrides("on_after_aggregation") else []


class Rule:
    """The aggregator sees the original shapes, with zeros for pruned channels. So whatever it
    keeps between rounds, such as momentum, still fits after a prune."""

    name = "fedml-aggregator"

    def __init__(self, job: Job, aggregator: Any, needs: str) -> None:
        self.needs = needs
        self._aggregator, self._device = aggregator, job.device
        self._weights = Weights(aggregator)
        self._unpruned: nn.Module | None = None
        #: The model as the aggregator last made it.
        self._result = self._weights.snapshot()

    @ahp.hookimpl(trylast=True)
    def on_aggregate(self, run: ahp.Run, aggregation: ahp.Aggregation) -> None:
        given: Models | Tensors = aggregation.weights
        if self.needs != "mean":  # in FedML's order
            arrived = {str(r.client_id): (r.num_examples, s) for r, s in aggregation.models()}
            given = [arrived.pop(key) for key in map(str, run.cohort) if key in arrived]
        weights = self.apply(run.layout, aggregation.previous, given)
        for name, slot in run.layout.items():
            # A mean of equal numbers can differ from them in the last digit, which is no training.
            if slot.role != "frozen" or not _equal(
                aggregation.mean[name], aggregation.previous[name]
            ):
                aggregation.weights[name] = weights[name]

    def apply(self, layout: ahp.Layout, before: Tensors, given: Models | Tensors) -> Tensors:
        """FedML's steps on the clients' models, which leave the list; or the last on the mean."""
        with self._on_unpruned_model(layout):
            previous = self._shown(layout, before)
            self._update_copies(previous)
            self._weights.load(Received(previous, {}))  # local layers become whole too
            self._weights.renew_optimizers()
            if isinstance(given, list):
                result = self._aggregate(layout, given)
            else:
                result = self._shown(layout, given)
            self._weights.load(self._aggregator.on_after_aggregation(result))
            self._result = self._weights.snapshot()
        return layout.gather(layout.crop(self._result))

    def _aggregate(self, layout: ahp.Layout, given: Models) -> Any:
        models = []
        while given:  # so that the cohort is not in memory twice
            size, state = given.pop(0)
            models.append((size, self._shown(layout, state)))
        models, _ = self._aggregator.on_before_aggregation(models)
        Context().add(Context.KEY_CLIENT_MODEL_LIST, models)
        result = self._aggregator.aggregate(models)
        if not isinstance(result, Mapping) or result.keys().isdisjoint(self._weights.names):
            raise ahp.UsageError(
                f"{type(self._aggregator).__name__}.aggregate gave no state dict, and all clients "
                "share one model. Return one, and name personal layers in the option local_keys."
            )
        return result

    def _shown(self, layout: ahp.Layout, tensors: Tensors) -> OrderedDict[str, Any]:
        """A state dict like the aggregator's own. It may edit it, as FedML's mean does."""
        state = self._result | layout.pad(layout.with_aliases(tensors))
        return OrderedDict(
            (name, state[name].to(self._device, self._result[name].dtype, copy=True))
            for name in self._weights.names
            if is_dense(state[name])
        )

    @contextmanager
    def _on_unpruned_model(self, layout: ahp.Layout) -> Iterator[None]:
        """From the first prune on, the aggregator has a model for this and another for tests."""
        compact = self._aggregator.model
        if self._unpruned is None and any(slot.kept for slot in layout.values()):
            self._unpruned = ahp.copy_model(compact)
        self._aggregator.model = compact if self._unpruned is None else self._unpruned
        try:
            yield
        finally:
            self._aggregator.model = compact

    @torch.no_grad()
    def _update_copies(self, previous: Mapping[str, Tensor]) -> None:
        """An aggregator may measure updates from its own copy of its last result. Rounding, a
        prune or a checkpoint lies between that and what clients got, and is no update."""
        for kept in vars(self._aggregator).values():
            tensors = kept.state_dict() if isinstance(kept, nn.Module) else kept
            if isinstance(tensors, Mapping) and all(
                name in previous and _equal(tensor, self._result[name])
                for name, tensor in tensors.items()
            ):
                for name, tensor in tensors.items():
                    tensor.copy_(previous[name])


def _equal(first: object, second: Tensor) -> bool:
    return is_dense(first) and torch.equal(first.to(second), second)
