"""Keep ratios: maximise the sum of weights * log p, with cost(p) <= budget and floor <= p <= 1."""

from __future__ import annotations

import numpy as np

from fedahp_plugins.policies.costs import Floats, Shares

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


def solve(shares: Shares, costs: Floats, budget: float, floor: Floats) -> Floats:
    """With `costs` for each whole tensor: the paper's solution, at the tangent, repeatedly."""
    ratios = np.ones(shares.spans.shape[2])
    if costs.sum() <= budget:
        return ratios
    ratios *= np.maximum(np.sqrt(max(budget, 0) / costs.sum()), floor)
    for iteration in range(_ITERATIONS):
        slopes = shares.slopes(costs, ratios)
        allowed = float(budget - costs @ shares.left(ratios) + slopes @ ratios)
        solution = solve_linear(slopes, allowed, floor, shares.weights)
        # Neighbouring layers overshoot in turn unless we go only half way.
        ratios = solution if iteration == _ITERATIONS - 1 else np.sqrt(ratios * solution)
    return ratios
