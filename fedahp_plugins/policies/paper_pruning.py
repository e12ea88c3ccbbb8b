"""Triggered structured pruning as printed (FedAHP eqs. 12-16; `Run.narrow` ranks the filters)."""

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
            ratio = self._ratio(config.rho_total, state.get("prunes", 0))
            # Left alone, eq. 16's floor would take a channel from every layer at every trigger.
            widths = {name: len(kept) for name, kept in run.kept.items()}
            run.narrow(
                {n: int(w * (1 - ratio) + 1e-9) for n, w in widths.items() if w * ratio >= 1}
            )
            state.update(calm=0, prunes=state.get("prunes", 0) + 1)

    def _ratio(self, rho_total: float, prunes: int) -> float:
        """Eq. 13. The sum stays under 0.8 of rho_total, so eq. 14 holds by itself."""
        return rho_total / 2 * math.exp(-prunes)


class FixedPruning(PaperPruning):
    """For the ablation: the same trigger, and rho_total spent in four equal prunes."""

    name = "fixed-pruning"

    def _ratio(self, rho_total: float, prunes: int) -> float:
        return rho_total / 4 if prunes < 4 else 0.0
