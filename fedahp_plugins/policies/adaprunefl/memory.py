"""A client that has said how many parameters it can hold never gets more, for any purpose."""

from __future__ import annotations

import numpy as np

from fedahp_plugins import Broadcast, Run, hookimpl
from fedahp_plugins.policies.adaprunefl.solver import solve
from fedahp_plugins.policies.costs import costs_of
from fedahp_plugins.structure.channels import Kept

#: The solver is approximate. While its answer does not fit, it is asked for this much less.
_TIGHTER = 0.97


class Memory:
    name = "memory"

    @hookimpl(trylast=True)
    def on_broadcast(self, run: Run, broadcast: Broadcast) -> None:
        for name, alive in fitting(run, str(broadcast.client_id)).items():
            broadcast.kept[name] = broadcast.kept.get(name, alive)[: len(alive)]

    @hookimpl(tryfirst=True)  # before a prune changes the model's size
    def on_round_end(self, run: Run) -> None:
        limits, size = run.progress.limits, run.layout.parameters
        if run.receipts and all(limits.get(str(r.client_id), size) < size for r in run.receipts):
            message = (
                "no client of this round could hold the whole model, so its last channels were "
                "not trained. If none ever can, order target_parameters that the largest can hold"
            )
            run.say("no-whole-model", message, once=True)


def fitting(run: Run, client: str) -> Kept:
    """The widest sub-model within this client's limit; empty if it can hold the whole model."""
    limit = run.progress.limits.get(client)
    if limit is None or limit >= run.layout.parameters:
        return {}
    costs, whole, budget = costs_of(run), run.kept, float(limit)
    widths = np.array([len(alive) for alive in whole.values()])
    least = np.minimum([run.channels.groups[name].least for name in whole], widths)
    while True:
        ratios = solve(costs.shares, costs.parameters, budget, least / widths)
        fewer = np.maximum((ratios * widths + 1e-9).astype(int), least)
        kept = {name: alive[:n] for (name, alive), n in zip(whole.items(), fewer, strict=True)}
        if run.channels.layout(kept).parameters <= limit or (fewer == least).all():
            return {name: alive for name, alive in kept.items() if alive != whole[name]}
        budget *= _TIGHTER
