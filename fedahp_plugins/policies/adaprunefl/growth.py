"""Cuts cost accuracy at the end of training, so the deadline grows until there are none."""

from __future__ import annotations

import math

import numpy as np

from fedahp_plugins import Run
from fedahp_plugins.policies.trend import tolerance
from fedahp_plugins.values import State

#: The deadline doubles at most so often, or one broken device would hold up the last rounds.
_DOUBLINGS = 4


def stretch(run: Run, state: State) -> float:
    """The factor on the deadline. It is full in the last tenth of a run, and rises in the ninth."""
    doublings: float = state.get("doublings", 0)
    rounds = run.config.num_rounds or 0
    if tenth := rounds // 10:
        doublings = max(doublings, _DOUBLINGS * (run.round - (rounds - 2 * tenth)) / tenth)
    return math.pow(2, min(doublings, _DOUBLINGS))


def watch(run: Run, state: State) -> None:
    """After a round that cut something: double the deadline if learning has levelled off."""
    if not run.scores and (loss := run.report().loss) is not None:
        state["losses"] = (*state.get("losses", ()), -loss)
    scores = [score for _, score in run.scores] or state.get("losses", ())
    quarter = len(scores) // 4
    if quarter < run.config.patience or len(scores) < state.get("doubled_at", 0) + quarter:
        return
    recent = np.array(scores[-2 * quarter :])
    before, now = recent.reshape(2, quarter).mean(1)
    standard_error = np.diff(recent).std() / math.sqrt(quarter)
    if now - before + standard_error <= tolerance(now) and state.get("doublings", 0) < _DOUBLINGS:
        state.update(doublings=state.get("doublings", 0) + 1, doubled_at=len(scores))
        run.say("more-time", "learning has levelled off, so slow clients get twice the time")
