"""The one scale of all budgets: how far a client's own training moves the model in a round.

Repairs cost loss at the same rate as any other movement gains it. The mean update is no good
measure of that, since it shrinks as the cohort grows and as clients disagree.
"""

from __future__ import annotations

from collections.abc import Sequence

from fedahp_plugins import Run
from fedahp_plugins.policies.precision.measure import Change
from fedahp_plugins.values import State

#: Repairs may take this share of a client's update, and at most about one whole mean update.
_OF_A_CLIENT = 0.06
_MEMORY = 0.7


def compression(run: Run) -> float:
    """The user's factor on all budgets, less what the guard has taken back."""
    return run.config.compression / run.progress.caution


def tolerance(state: State, changes: Sequence[Change], cohort: int) -> float:
    """As a share of the mean update."""
    spread = sum(c.slot.size * cohort * c.cohort.leverage / c.cohort.signal for c in changes)
    spread /= sum(change.slot.size for change in changes)
    state["spread"] = _MEMORY * state.get("spread", spread) + (1 - _MEMORY) * spread
    return _for_spread(state["spread"])


def unmeasured(cohort: int) -> float:
    """As if a cohort of n were worth root n clients."""
    return _for_spread(cohort**0.5)


def _for_spread(spread: float) -> float:
    return round(min(_OF_A_CLIENT * max(spread, 1), 1), 2)
