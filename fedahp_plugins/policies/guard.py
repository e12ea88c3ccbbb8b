"""The guard: undo a prune that cost accuracy, and compress less when the score collapses."""

from __future__ import annotations

import math
from statistics import fmean, median
from typing import Any

from fedahp_plugins import Run, hookimpl
from fedahp_plugins.policies.trend import Trend, tolerance
from fedahp_plugins.values import State

#: A collapse loses this share of all that was gained, and at least the second share of the score.
_COLLAPSE_OF_GAIN, _COLLAPSE_OF_SCORE = 0.5, 0.1
_COLLAPSE_WINDOW, _MAX_CAUTION = 5, 16


class Guard:
    name = "guard"

    @hookimpl
    def on_prune(self, run: Run, before: dict[str, Any], state: State) -> None:
        if not run.scores or run.config.has_target:
            return
        if "trial" not in state:  # a prune on top of one still on trial is judged with it
            state["trial"] = {"before": before}
            state["origins"] = [*state.get("origins", []), len(run.scores)]
            run.progress.hold_pruning = run.progress.hold_pruning or "trial"
        state["trial"]["start"] = len(run.scores)

    @hookimpl
    def on_round_end(self, run: Run, state: State) -> None:
        if not run.scored_now:
            return
        trial = state.get("trial")
        if trial is None:
            self._watch_for_collapse(run, state)
        elif len(run.scores) - trial["start"] >= run.config.guard_rounds:
            shortfall, error = _shortfall(run, state)
            if shortfall + error <= 0:
                _end_trial(run, state)
                run.say("recovered", "the score has recovered from the prune")
            elif shortfall - 2 * error > 0:
                _end_trial(run, state)
                run.progress.hold_pruning = "undone"
                _regrow(run, trial["before"])

    @hookimpl
    def on_finish(self, run: Run, state: State) -> None:
        if "trial" not in state:
            return
        trial = state["trial"]
        doubtful = len(run.scores) == trial["start"] or _shortfall(run, state)[0] > 0
        _end_trial(run, state)
        # Earlier scores cannot decide this: the data may have changed since.
        if doubtful and (now := run.score()) is not None:
            old = run.score(trial["before"])
            if old is not None and old > now + tolerance(now):
                run.roll_back(trial["before"], "the run ended, and that one still scores better")

    def _watch_for_collapse(self, run: Run, state: State) -> None:
        *earlier, score = (score for _, score in run.scores[-_COLLAPSE_WINDOW - 1 :])
        if len(earlier) < _COLLAPSE_WINDOW:  # the first rounds swing widely under any method
            return
        # The best level that was held for a while: one lucky round would make the next a fall.
        level = state["level"] = max(state.get("level", -math.inf), median(earlier))
        progress, gain = run.progress, level - run.scores[0][1]
        if score >= level:
            progress.caution = max(progress.caution / 2, 1.0)
        elif progress.caution < _MAX_CAUTION and level - score > max(
            _COLLAPSE_OF_GAIN * gain, _COLLAPSE_OF_SCORE * abs(level)
        ):
            progress.caution *= 2
            run.say("collapse", "the score collapsed, so messages are fuller until it recovers")


def _end_trial(run: Run, state: State) -> None:
    del state["trial"]
    if run.progress.hold_pruning == "trial":
        run.progress.hold_pruning = None


def _shortfall(run: Run, state: State) -> tuple[float, float]:
    """How far the later half of the trial is behind, past the tolerance; and the standard error.

    It is held to the trend before every prune so far, so that their losses cannot add up.
    """
    start = state["trial"]["start"]
    rounds, scores = zip(*run.scores[(start + len(run.scores)) // 2 :], strict=True)
    trends = [Trend.fit(run.scores[:origin]) for origin in state.get("origins", [start])]
    expected = max(float(trend.at(rounds).min()) for trend in trends)
    error = trends[-1].scatter / math.sqrt(len(scores))
    # Half, since the trigger may have spent the tolerance on the spot, and training repairs half.
    return expected - tolerance(expected) / 2 - fmean(scores), error


def _regrow(run: Run, before: dict[str, Any]) -> None:
    """Put the channels back in a way that costs no training.

    Their old weights may be stale. If so, or if we cannot score them, they return unheard: what
    reads them starts from zero, so the model computes what it did.
    """
    reason = "the score did not come back, so pruning stops"
    now = run.score()
    if now is None:
        if run.round != run.config.num_rounds:  # norms across channels need a round to adjust
            run.regrow(before, reason, unheard=True)
            return
    else:
        for unheard in False, True:
            score = run.score(before, regrown=True, unheard=unheard)
            if score is not None and score >= now - unheard * tolerance(now):
                run.regrow(before, reason, unheard)
                return
    run.say("not-pruning", f"{reason}; putting the channels back would not help")
