"""Keep ratios: maximise the sum of weights * log p, with cost(p) <= budget and floor <= p <= 1."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_ITERATIONS = 8


def solve_linear(costs: Floats, budget: float, floor: Floats, weights: Floats) -> Floats:
    """The paper's case, cost = costs . p: p = level * weights / costs, clipped to its range.

    The total is piecewise linear in the level, so we interpolate between its corners.
    """
    costs = np.maximum(costs, 1e-12 * costs.max() + 1e-300)
    prices = costs / weights
    corners = np.sort(np.concatenate([floor * prices, prices]))
    totals = np.minimum(np.maximum(corners[:, None] * weights, floor * costs), costs).sum(1)
    ratios: Floats = np.minimum(np.maximum(np.interp(budget, totals, corners) / prices, floor), 1)
    return ratios


@dataclass(frozen=True)
class Shares:
    """How much of each tensor is left: a layer's real cost goes with p_in times p_out."""

    #: (2, tensors, groups): the part of each tensor's two channel dimensions in each group.
    spans: Floats
    #: How much each group's width matters.
    weights: Floats

    def left(self, ratios: Floats) -> Floats:
        first, second = 1 - self.spans @ (1 - ratios)
        left: Floats = first * second
        return left

    def solve(self, costs: Floats, budget: float, floor: Floats) -> Floats:
        """With `costs` for each whole tensor: the paper's solution, at the tangent, repeatedly."""
        ratios = np.ones(self.spans.shape[2])
        if costs.sum() <= budget:
            return ratios
        ratios *= np.maximum(np.sqrt(max(budget, 0) / costs.sum()), floor)
        for iteration in range(_ITERATIONS):
            first, second = 1 - self.spans @ (1 - ratios)
            slopes = (costs * second) @ self.spans[0] + (costs * first) @ self.spans[1]
            allowed = budget - costs @ (first * second) + slopes @ ratios
            solution = solve_linear(slopes, allowed, floor, self.weights)
            # Neighbouring layers overshoot in turn unless we go only half way.
            ratios = solution if iteration == _ITERATIONS - 1 else np.sqrt(ratios * solution)
        return ratios
