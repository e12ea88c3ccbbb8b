"""The app's strategy aggregates, on what our server has decoded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as current
from torch import Tensor

import fedahp_plugins as ahp
from fedahp_plugins.codec.arrays import is_positive

#: "mean": we sum the uploads. "optimizer": it gets that mean. "other": it gets each node's model.
Kind = Literal["mean", "optimizer", "other"]
_NEEDS = {"mean": "nothing", "optimizer": "mean", "other": "updates"}

_MEANS = (
    current.FedAvg.aggregate_train,
    legacy.FedAvg.aggregate_fit,
    legacy.FaultTolerantFedAvg.aggregate_fit,
)
_OPTIMIZERS = [
    getattr(getattr(module, name), method)
    for module, method in ((current, "aggregate_train"), (legacy, "aggregate_fit"))
    for name in ("FedAvgM", "FedAdagrad", "FedAdam", "FedYogi")
]


def kind_of(strategy: Any) -> Kind:
    """By the method that aggregates, so a subclass that leaves it alone is as its base."""
    is_current = isinstance(strategy, current.Strategy)
    method = strategy.aggregate_train if is_current else strategy.aggregate_fit
    function = getattr(method, "__func__", None)
    if function in _OPTIMIZERS:
        return "optimizer" if getattr(strategy, "server_opt", True) else "mean"
    return "mean" if function in _MEANS else "other"


def nested(strategy: object) -> list[Any]:
    """The strategy, and all those that it wraps."""
    found = [strategy]
    for outer in found:
        for inner in (item for value in vars(outer).values() for item in _items(value)):
            if isinstance(inner, current.Strategy | legacy.Strategy) and inner not in found:
                found.append(inner)
    return found


def _items(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else [value]


@contextmanager
def shadowed(strategy: object, **attributes: Any) -> Iterator[None]:
    """For a while, the strategy finds these in place of its own."""
    own = {name: vars(strategy)[name] for name in attributes if name in vars(strategy)}
    vars(strategy).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            delattr(strategy, name)
        vars(strategy).update(own)


class Rule:
    """The plugin through which the strategy's result becomes the next weights."""

    name = "flower-strategy"

    def __init__(self, strategy: object, has_model: bool, is_noised: Callable[[], bool]) -> None:
        self.kind, self._has_model = kind_of(strategy), has_model
        self._needs, self._is_noised = _NEEDS[self.kind], is_noised
        self._apply: Callable[[ahp.Aggregation], dict[str, Tensor]] | None = None
        self._error: Exception | None = None

    @property
    def needs(self) -> str:
        """Under local privacy an update is mostly noise, which coarse coding would multiply."""
        return "mean" if self._needs == "nothing" and self._is_noised() else self._needs

    def aggregate(
        self, server: ahp.Server, apply: Callable[[ahp.Aggregation], dict[str, Tensor]]
    ) -> None:
        """`apply` gives the strategy's result. What it raises reaches the app as it is."""
        self._apply, self._error = apply, None
        try:
            server.aggregate()
        except ahp.PluginError as error:
            raise self._error or error from None
        finally:
            self._apply = None

    @ahp.hookimpl(trylast=True)
    def on_aggregate(self, run: ahp.Run, aggregation: ahp.Aggregation) -> None:
        try:
            result = self._apply(aggregation) if self._apply else {}
        except Exception as error:
            self._error = error
            raise
        if self.kind == "other" and run.config.aggregation == "mean":
            # On the user's word it reads only the mean. If it also returns that, it costs no more.
            plain = self._needs != "mean" and _is_the_mean(result, aggregation)
            self._needs = "nothing" if plain else "mean"
        for name, new in result.items() if self._needs != "nothing" else ():
            if name in run.layout and self._takes(run.layout[name].role):
                old, mean = aggregation.previous[name], aggregation.weights[name]
                # A step of the server's own can carry a variance below zero.
                is_buffer = run.layout[name].role == "buffer"
                is_variance = is_buffer and is_positive(old) and is_positive(mean)
                if not is_variance or is_positive(new):
                    aggregation.weights[name] = _like(new, old)

    def _takes(self, role: str) -> bool:
        """An optimizer's step is for what has a gradient. Without a model, a buffer may have."""
        if self.kind == "other" or role in ("trained", "frozen"):
            return True
        return role == "buffer" and not self._has_model


def _is_the_mean(result: dict[str, Tensor], aggregation: ahp.Aggregation) -> bool:
    """Up to the rounding of Flower's sum, which is far below any step of the rule's own."""
    return all(
        name in result and torch.allclose(result[name].to(mean.dtype), mean, rtol=1e-5, atol=1e-7)
        for name, mean in aggregation.mean.items()
        if aggregation.layout[name].role != "exact"
    )


def _like(new: Tensor, old: Tensor) -> Tensor:
    """Flower's rules turn integers into float64, which cannot hold the largest."""
    if old.is_floating_point() or old.is_complex() or not new.is_floating_point():
        return new.to(old.dtype)
    return torch.where(new == old.to(new.dtype), old, new.round().to(old.dtype))
