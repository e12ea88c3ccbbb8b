"""Turn what `evaluate` or the clients report into metrics, and those into one score."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fedahp_plugins.errors import UsageError
from fedahp_plugins.metrics import best_known, goal_of

if TYPE_CHECKING:
    from fedahp_plugins.config import Config


def as_metrics(result: Any) -> dict[str, float]:
    """A number is an accuracy. Of a mapping, the entries that are numbers count."""
    if result is None:
        return {}
    if isinstance(result, Mapping):
        return {str(name): float(value) for name, value in result.items() if _is_number(value)}
    if not _is_number(result):
        raise UsageError(
            f"The evaluation gave a {type(result).__name__}, and we cannot tell the score in it. "
            "Return an accuracy, or a mapping such as {'accuracy': 0.9, 'loss': 0.3}."
        )
    return {"accuracy": float(result)}


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1


def score_of(metrics: Mapping[str, float], config: Config) -> float | None:
    """The metric that counts, negated if lower is better; None if it is absent or not finite."""
    name = config.metric or best_known(metrics) or ""
    if not math.isfinite(metrics.get(name, math.nan)):
        return None
    goal = config.metric_goal or goal_of(name)
    return metrics[name] if goal == "max" else -metrics[name]


def plausible_range(values: Sequence[float], spread: float) -> tuple[float, float]:
    """The values' range, cut to `spread` median deviations, so that no one client sets it."""
    if len(values) < 3:
        return min(values), max(values)
    middle = float(np.median(values))
    reach = spread * float(np.median(np.abs(np.subtract(values, middle))))
    return max(min(values), middle - reach), min(max(values), middle + reach)


def pooled(
    scores: Sequence[tuple[float, Mapping[str, float]]], robust: bool = False
) -> dict[str, float]:
    """Each metric's weighted mean over (example count, metrics) pairs.

    A `robust` one holds absurd values back, and is for steering alone.
    """
    means = {}
    for name in sorted({name for _, metrics in scores for name in metrics}):
        given = [(n, metrics[name]) for n, metrics in scores if name in metrics]
        if robust:
            given = _held_back([(n, value) for n, value in given if math.isfinite(value)])
        if given:
            means[name] = sum(n * value for n, value in given) / sum(n for n, _ in given)
    return means


def _held_back(given: list[tuple[float, float]]) -> list[tuple[float, float]]:
    if not (values := [value for _, value in given]):
        return []
    low, high = plausible_range(values, spread=10)
    # Honest clients often tie, which leaves no spread: allow a few times the median too.
    slack = 2 * abs(float(np.median(values)))
    return [(n, min(max(value, low - slack), high + slack)) for n, value in given]
