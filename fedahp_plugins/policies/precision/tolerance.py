"""How much coding error a run bears beside FedAvg's own noise, which comes from sampling clients."""

from __future__ import annotations

from fedahp_plugins import Run
from fedahp_plugins.values import State

#: Where every client is in every round, FedAvg has no such noise to hide ours in.
_WITHOUT_SAMPLING = 0.15
_MEMORY = 0.7


def compression(run: Run) -> float:
    """The user's factor on all budgets, less what the guard has taken back."""
    return run.config.compression / run.progress.caution


def note_visit(state: State, round_number: int, known: bool) -> None:
    if state.get("round") != round_number:
        state.update(round=round_number, before=state.get("newcomers", 0))
    state["pairs"] = state.get("pairs", 0) + state["before"]
    kind = "returns" if known else "newcomers"
    state[kind] = state.get(kind, 0) + 1


def rounds_between_visits(state: State, cohort: int) -> float:
    """The fleet's size is estimated from how many come back (Schnabel's mark and recapture)."""
    fleet: float = state["pairs"] / (state.get("returns", 0) + 1)
    return max(fleet / cohort, 1.0)


def tolerance(state: State, disagreement: float, cohort: int) -> float:
    """Up to 1, by the share of the mean update that another cohort would not have had."""
    earlier = state.get("disagreement", disagreement)
    state["disagreement"] = _MEMORY * earlier + (1 - _MEMORY) * disagreement
    sampled: float = state["disagreement"] * (1 - 1 / rounds_between_visits(state, cohort))
    return round(_WITHOUT_SAMPLING + (1 - _WITHOUT_SAMPLING) * min(sampled, 1) ** 0.5, 2)
