"""FedAHP's triggered pruning, made safe: it judges the trend, and cuts a little at a time."""

from __future__ import annotations

from statistics import fmean, pstdev

import numpy as np

from fedahp_plugins import Run, hookimpl
from fedahp_plugins.policies.paper_pruning import has_new_score
from fedahp_plugins.values import State

#: A prune takes this share of a wide layer. Narrower ones have less to spare, and lose less.
_STEP, _WIDE = 1 / 3, 128
#: Wide layers keep a multiple of this many channels, which vector units and GPUs run best.
_ALIGNMENT, _ALIGN_FROM = 8, 64
_MIN_GAIN = 0.02


class TrendPruning:
    name = "trend-pruning"

    @hookimpl
    def on_round_end(self, run: Run, state: State) -> None:
        config = run.config
        if not config.rho_total or not has_new_score(run) or state.get("done"):
            return
        scores = [score for _, score in run.scores]
        waited = len(scores) - state.get("last", 0)
        if run.progress.hold_pruning == "trial" and "last" in state:
            state["longest_trial"] = max(state.get("longest_trial", 0), waited + 1)
        if run.progress.hold_pruning or waited < 2 * config.patience:
            return
        earlier = scores[-2 * config.patience : -config.patience]
        recent = scores[-config.patience :]
        level = abs(fmean(earlier))
        if abs(fmean(recent) - fmean(earlier)) >= config.r_stab * config.patience * level:
            return
        if fmean(recent) - scores[0] <= max(_MIN_GAIN * level, 3 * pstdev(earlier + recent)):
            why = "the score is flat, but no better than at first, so this may not be convergence"
        elif config.num_rounds and run.round + _rounds_to_recover(run, state) > config.num_rounds:
            why = "too few rounds are left to recover from a prune"
        elif _gain_at_the_end(run) >= config.r_stab * level:
            why = "the score has paused, but its longer trend is still rising, so we wait"
        elif prune_once(run):
            state["last"] = len(scores)
            return
        else:
            state["done"] = True
            why = "no layer has a channel to spare within rho_total"
        run.say("not-pruning", f"not pruning: {why}", once=True)


def prune_once(run: Run) -> bool:
    """The next step: trunks are cut only when no branch can be. False if nothing could."""
    trunks = run.channels.trunks
    return _cut(run, run.kept.keys() - trunks) or _cut(run, trunks)


def _cut(run: Run, names: set[str]) -> bool:
    return run.narrow({n: _next_width(run, n, len(k)) for n, k in run.kept.items() if n in names})


def _rounds_to_recover(run: Run, state: State) -> float:
    """Time for the guard's trial, which counts scores, and as long again should it fail."""
    trial: int = max(run.config.guard_rounds, state.get("longest_trial", 0))
    return trial * (_rounds_per_score(run) + 1)


def _gain_at_the_end(run: Run) -> float:
    """The most that a score is likely to gain in the last round, or in this one if that is open.

    A prune sets learning back by some rounds, which costs little only once it has levelled off.
    """
    rounds, scores = np.array(run.scores[len(run.scores) // 3 :]).T
    if len(rounds) < 3:
        return 0.0
    (slope, _), covariance = np.polyfit(np.log(rounds), scores, 1, cov=True)
    likely = float(slope + covariance[0, 0] ** 0.5)
    return likely * _rounds_per_score(run) / (run.config.num_rounds or run.round)


def _rounds_per_score(run: Run) -> float:
    return (run.scores[-1][0] - run.scores[0][0]) / (len(run.scores) - 1)


def _next_width(run: Run, name: str, width: int) -> int:
    group = run.channels.groups[name]
    share = _STEP * min(max((group.size / _WIDE) ** 1.3, 1 / 4), 1)
    wanted = width - int(width * share)
    if wanted >= _ALIGN_FROM:
        wanted = round(wanted / _ALIGNMENT) * _ALIGNMENT
    return max(wanted, least_width(run, name))


def least_width(run: Run, name: str) -> int:
    width = run.channels.groups[name].width
    return width - int(width * run.config.rho_total + 1e-9)
