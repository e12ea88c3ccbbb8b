"""Where a run's scores were leading."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedahp_plugins.policies.costs import Floats

#: Learning curves run from nearly logarithmic to ones that level off at once.
_POWERS = (0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
#: A longer history is sampled evenly, so that a round does not take longer as the run goes on.
_THINNED_FROM = 1000


def tolerance(score: float) -> float:
    """The loss that counts as none. A loss, whose score is negative, varies more than accuracy."""
    return 0.002 * score if score > 0 else -0.01 * score


@dataclass(frozen=True)
class Trend:
    """The curves `limit - gain * round**-power` that the scores cannot tell apart."""

    #: A row of power, gain and limit for each.
    curves: Floats
    #: The standard deviation of the scores about the best of them.
    scatter: float

    @classmethod
    def fit(cls, scores: Sequence[Sequence[float]]) -> Trend:
        """To the last two thirds of [round, score] pairs: the first rounds follow other laws."""
        recent, stride = len(scores) - len(scores) // 3, 1 + len(scores) // _THINNED_FROM
        rounds, values = np.array(scores[-1 : -1 - recent : -stride][::-1]).T
        curves, misfits = [], []
        for power in _POWERS:
            remaining = (rounds / rounds[-1]) ** -power
            gain = max(-np.polyfit(remaining, values, 1)[0], 0.0) if len(values) > 1 else 0.0
            limits = values + gain * remaining
            curves.append([power, gain * rounds[-1] ** power, limits.mean()])
            misfits.append(limits.var() * len(values))
        variance = min(misfits) / max(len(values) - 3, 1)
        plausible = np.array(misfits) <= min(misfits) + 4 * variance  # two standard errors
        return cls(np.array(curves)[plausible], float(variance**0.5))

    def at(self, rounds: ArrayLike) -> Floats:
        """Each curve's mean over these rounds."""
        power, gain, limit = self.curves.T[:, :, None]
        means: Floats = (limit - gain * np.asarray(rounds, dtype=float) ** -power).mean(1)
        return means
