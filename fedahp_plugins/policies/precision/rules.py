"""What the run's aggregation rule must get accurately: "nothing", the "mean", or all "updates"."""

from __future__ import annotations

from fedahp_plugins import Aggregation, Run
from fedahp_plugins.values import State

_NEEDS = ("nothing", "mean", "updates")


def needs(run: Run, state: State) -> str:
    """For a rule that does not say, it is everything, until a round has shown less."""
    seen = state.get("seen", "updates")
    declared = [str(getattr(rule, "needs", seen)) for rule in run.plugins_with("on_aggregate")]
    if run.config.privacy == "local" or state.get("wanders"):  # our noise would multiply theirs
        declared.append("mean")
    most, ordered = max(declared, key=_NEEDS.index), run.config.aggregation
    if ordered == "mean":
        return min(most, ordered, key=_NEEDS.index)
    return most if ordered == "auto" else ordered


def note_use(aggregation: Aggregation, state: State) -> None:
    replaced = any(aggregation.weights[name] is not mean for name, mean in aggregation.mean.items())
    now = "updates" if aggregation.passes > 1 else "mean" if replaced else "nothing"
    state["seen"] = max(now, state.get("seen", now), key=_NEEDS.index)


def sums_alone(run: Run, state: State) -> bool:
    """Whether the model just follows the sum of whole updates, which a subspace needs."""
    plain = needs(run, state) == state.get("seen") == "nothing"
    narrowed = run.progress.limits or any(receipt.kept for receipt in run.receipts)
    return plain and not (narrowed or run.config.rho_max)
