"""The guard: undo a prune that cost accuracy, and compress less when the score collapses."""

from __future__ import annotations

import math
from statistics import fmean, median
from typing import Any

import numpy as np

from fedahp_plugins import Run, hookimpl
from fedahp_plugins.values import State

#: A prune has recovered if the score is within this share of where its trend was leading.
_TOLERANCE = 0.001
#: A trial that the score's own scatter leaves open may last this many times `guard_rounds`.
_MAX_EXTENSION = 3
#: In units of that scatter: the shortfall that ends a trial, and the one that a full trial allows.
_CLEARLY_BEHIND, _ALLOWED_AT_LAST = 2.5, 0.5
_SCORES_FOR_SCATTER = 20
#: A collapse loses this share of all that was gained, and at least the second share of the score.
_COLLAPSE_OF_GAIN, _COLLAPSE_OF_SCORE = 0.5, 0.1
_COLLAPSE_WINDOW, _MAX_CAUTION = 5, 16
#: Learning curves run from nearly logarithmic to ones that level off at once.
_POWERS = (0.1, 0.5, 1.0, 2.0, 4.0)


class Guard:
    name = "guard"

    @hookimpl
    def on_prune(self, run: Run, before: dict[str, Any], state: State) -> None:
        # A prune on top of one still on trial is judged with it.
        if run.scores and "trial" not in state:
            state["trial"] = {"before": before, "trend": _trend(run), "score": run.scores[-1][1]}
            run.progress.hold_pruning = run.progress.hold_pruning or "trial"
        if "trial" in state:
            state["trial"]["start"] = len(run.scores)

    @hookimpl
    def on_round_end(self, run: Run, state: State) -> None:
        if not run.scored_now:
            return
        trial = state.get("trial")
        if trial is None:
            self._watch_for_collapse(run, state)
        elif len(run.scores) - trial["start"] >= run.config.guard_rounds:
            if _recovered(run, trial):
                del state["trial"]
                run.say("recovered", "the score has recovered from the prune")
                if run.progress.hold_pruning == "trial":
                    run.progress.hold_pruning = None
            elif not _too_soon_to_tell(run, trial):
                del state["trial"]
                run.regrow(trial["before"], "the score did not come back, so pruning stops")
                run.progress.hold_pruning = "undone"

    @hookimpl
    def on_finish(self, run: Run, state: State) -> None:
        trial = state.pop("trial", None)
        if trial is None:
            return
        # A model that is behind its trend, but ahead of the old one, is still the better of them.
        unscored = len(run.scores) == trial["start"]
        if unscored or (run.scores[-1][1] < trial["score"] and not _recovered(run, trial)):
            run.roll_back(trial["before"], "the run ended before the score came back")
        if run.progress.hold_pruning == "trial":
            run.progress.hold_pruning = None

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


def _trend(run: Run) -> list[float]:
    """Power, gain and limit of the curve `limit - gain * round**-power` that fits best."""
    count = max(2 * len(run.scores) // 3, min(len(run.scores), 2))
    rounds, scores = np.array(run.scores[-count:]).T
    fits = []
    for power in _POWERS if count > 3 else _POWERS[:1]:
        remaining = rounds**-power
        gain = max(-float(np.polyfit(remaining, scores, 1)[0]), 0.0) if count > 1 else 0.0
        limits = scores + gain * remaining
        fits.append((float(limits.var()), [power, gain, float(limits.mean())]))
    return min(fits)[1]


def _recovered(run: Run, trial: State) -> bool:
    extension = (len(run.scores) - trial["start"]) / run.config.guard_rounds - 1
    allowed = _ALLOWED_AT_LAST * max(extension, 0) / (_MAX_EXTENSION - 1)
    return _shortfall(run, trial) <= allowed * _scatter(run, trial)


def _too_soon_to_tell(run: Run, trial: State) -> bool:
    config = run.config
    time_left = not config.num_rounds or run.round + 2 * config.guard_rounds < config.num_rounds
    return (
        time_left
        and len(run.scores) - trial["start"] < _MAX_EXTENSION * config.guard_rounds
        and _shortfall(run, trial) < _CLEARLY_BEHIND * _scatter(run, trial)
    )


def _shortfall(run: Run, trial: State) -> float:
    """How far the later half of the scores since the prune is below the trend and its tolerance."""
    since = run.scores[trial["start"] :]
    power, gain, limit = trial["trend"]
    later = since[len(since) // 2 :]
    expected: float = fmean(limit - gain * number**-power for number, _ in later)
    return expected - _TOLERANCE * abs(expected) - fmean(score for _, score in later)


def _scatter(run: Run, trial: State) -> float:
    """The standard deviation of scores about their trend before the prune; 0 if they are few."""
    scores = [score for _, score in run.scores[: trial["start"]][-_SCORES_FOR_SCATTER:]]
    if len(scores) < _SCORES_FOR_SCATTER:
        return 0.0
    # Second differences drop the trend, and their median drops a single bad round.
    return float(np.median(np.abs(np.diff(scores, 2)))) / (0.6745 * math.sqrt(6))
