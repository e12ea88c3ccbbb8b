"""Turn what `evaluate` or the clients report into metrics, and those into one score."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fedahp_plugins.errors import UsageError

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
    name = config.metric or ("accuracy" if "accuracy" in metrics else "loss")
    if not math.isfinite(metrics.get(name, math.nan)):
        return None
    goal = config.metric_goal or ("min" if name == "loss" else "max")
    return metrics[name] if goal == "max" else -metrics[name]


def plausible_range(values: Sequence[float], spread: float) -> tuple[float, float]:
    """The values' range, cut to `spread` median deviations, so that no one client sets it."""
    if len(values) < 3:
        return min(values), max(values)
    middle = float(np.median(values))
    reach = spread * float(np.median(np.abs(np.subtract(values, middle))))
    return max(min(values), middle - reach), min(max(values), middle + reach)


def pooled(scores: Sequence[tuple[int, Mapping[str, float]]]) -> dict[str, float]:
    """Each metric's mean over (example count, metrics) pairs, with absurd values held back."""
    means = {}
    for name in sorted({name for _, metrics in scores for name in metrics}):
        given = [(n, m[name]) for n, m in scores if math.isfinite(m.get(name, math.nan))]
        if given:
            counts, values = zip(*given, strict=True)
            low, high = plausible_range(values, spread=10)
            # Honest clients often tie, which leaves no spread: allow a few times the median too.
            slack = 2 * abs(float(np.median(values)))
            means[name] = float(
                np.average(np.clip(values, low - slack, high + slack), None, counts)
            )
    return means
