"""Triggered structured pruning as printed (FedAHP eqs. 12-14; `Run.prune` has 15 and 16)."""

from __future__ import annotations

import math

from fedahp_plugins import Run, hookimpl
from fedahp_plugins.values import State


def has_new_score(run: Run) -> bool:
    """Whether this round was scored. If the run never is, the log says so."""
    if not run.scores and run.round >= 3:
        wanted = f"'{run.config.metric}'" if run.config.metric else "'accuracy' or 'loss'"
        run.say(
            "not-pruning",
            f"the model will not shrink: no evaluation has given a held-out {wanted}. Evaluate "
            "on the server or the clients, or name your score in the option metric",
            once=True,
        )
    return run.scored_now


class PaperPruning:
    name = "paper-pruning"

    @hookimpl
    def on_round_end(self, run: Run, state: State) -> None:
        if not has_new_score(run) or len(run.scores) < 2:
            return
        config, (_, before), (_, now) = run.config, *run.scores[-2:]
        calm = before != 0 and (now - before) / abs(before) < config.r_stab  # eq. 12
        state["calm"] = state.get("calm", 0) + 1 if calm else 0
        if state["calm"] >= config.patience and not run.progress.hold_pruning:
            ratio = config.rho_total / 2 * math.exp(-state.get("prunes", 0))  # eqs. 13 and 14
            run.prune(ratio)
            state.update(calm=0, prunes=state.get("prunes", 0) + 1)
