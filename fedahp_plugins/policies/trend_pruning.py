"""FedAHP's triggered pruning, made free: it cuts only where it can tell what that costs.

That is so if the server can score the cut model against the whole one on the spot, or else once the
score has levelled off, when the guard would see any loss.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import count
from statistics import fmean, pstdev

from fedahp_plugins import Run, hookimpl
from fedahp_plugins.policies.allocation import least_widths, widths_that_save
from fedahp_plugins.policies.costs import costs_of
from fedahp_plugins.policies.paper_pruning import has_new_score
from fedahp_plugins.policies.rare_classes import Beliefs
from fedahp_plugins.policies.trend import Trend, tolerance
from fedahp_plugins.values import State

#: Each step leaves this share of the work.
_STEP = 0.8
_MIN_GAIN = 0.02
#: With more than this many tolerances still to be gained, a cut may cost less in proportion.
_NEARLY_DONE = 10
#: Moving the confidence in a rare class by this share costs as much as moving the score may.
_RARE_TOLERANCE = 0.02


class TrendPruning:
    name = "trend-pruning"

    @hookimpl
    def on_round_end(self, run: Run, state: State) -> None:
        config = run.config
        if not config.rho_total or not has_new_score(run) or state.get("done"):
            return
        waited = len(run.scores) - state.get("last", 0)
        if run.progress.hold_pruning or waited < 2 * config.patience:
            return
        version = run.version
        why = _reason_to_wait(run)
        if not (why or _cut_what_is_not_missed(run, state)):
            why = _cut_on_a_plateau(run, state)
        if run.version != version:
            state["last"] = len(run.scores)
        elif why:
            run.say("not-pruning", f"not pruning: {why}", once=True)


def steps(run: Run) -> Iterator[dict[str, int]]:
    """Ever smaller widths, each with `_STEP` of the work of the one before, down to rho_total."""
    if not run.channels.groups:
        return
    work, least = costs_of(run).work.sum(), least_widths(run, run.config.rho_total)
    last = {name: len(alive) for name, alive in run.kept.items()}
    for step in count(1):
        widths = widths_that_save(run, work * (1 - _STEP**step), "work", least)
        if widths == last:
            return
        yield (last := widths)


def _reason_to_wait(run: Run) -> str | None:
    config, (first_round, first), (last_round, _) = run.config, run.scores[0], run.scores[-1]
    recent = [score for _, score in run.scores[-config.patience :]]
    if fmean(recent) - first <= max(_MIN_GAIN * abs(fmean(recent)), 3 * pstdev(recent)):
        return "the score is no better than at first, so nothing may have been learned yet"
    # Time for the guard's trial, which counts scores, and as long again should it fail.
    needed = config.guard_rounds * ((last_round - first_round) / (len(run.scores) - 1) + 1)
    if config.num_rounds and run.round + needed > config.num_rounds:
        return "too few rounds are left to recover from a prune"
    return None


def _cut_what_is_not_missed(run: Run, state: State) -> bool:
    """Take the steps that hardly move the score. One tolerance serves for the whole run.

    A rise counts as a move too, and tries grow rare: otherwise luck would pass every step in time.
    """
    if run.evaluate is None or len(run.scores) < 2 * state.get("tried", 0):
        return False
    state["tried"] = len(run.scores)
    best, spent, whole, rise = None, 0.0, None, _rise_to_come(run, Trend.fit(run.scores))
    for widths in steps(run):
        now, beliefs = whole = whole or _score(run)
        score, cut_beliefs = _score(run, widths)
        if now is None or score is None:
            break
        # A channel that matters a little now will matter more once the rest has been learned.
        cost = abs(score - now) * max(rise / (_NEARLY_DONE * tolerance(now) or math.inf), 1)
        cost = max(cost, tolerance(now) * beliefs.move_to(cut_beliefs) / _RARE_TOLERANCE)
        if state.get("spent", 0) + max(spent, cost) > tolerance(now):
            break
        best, spent = widths, max(spent, cost)
    if best is None or not run.narrow(best):
        return False
    state["spent"] = state.get("spent", 0) + spent
    return True


def _score(run: Run, widths: dict[str, int] | None = None) -> tuple[float | None, Beliefs]:
    """A loss needs no beliefs: it feels a class's confidence, and may not be a classifier's."""
    beliefs, is_loss = Beliefs(), run.scores[-1][1] < 0
    return run.score(widths=widths, within=nullcontext if is_loss else beliefs.watching), beliefs


def _rise_to_come(run: Run, trend: Trend) -> float:
    end = run.config.num_rounds or 2 * run.round
    return float((trend.at([end]) - trend.at([run.round])).max())


def _cut_on_a_plateau(run: Run, state: State) -> str | None:
    trend, level = Trend.fit(run.scores), run.scores[-1][1]
    if _rise_to_come(run, trend) >= run.config.r_stab * abs(level):
        return "the score is still rising, and would miss the channels"
    if trend.scatter / math.sqrt(run.config.guard_rounds) > tolerance(level):
        return "the score is too noisy to tell what a prune costs"
    widths = next(steps(run), None)
    if widths and (state.get("rare") or _score(run)[1].has_rare):
        state["rare"] = True
        return "a class is so rare that the score would not show its loss"
    if widths is None or not run.narrow(widths):
        state["done"] = True
        return "no layer has a channel to spare within rho_total"
    return None
