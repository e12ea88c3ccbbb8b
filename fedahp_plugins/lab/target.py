"""When a run reaches an accuracy. Single tests move by points, so a few are averaged."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean

WINDOW = 5


def first_to_reach(scores: Sequence[float | None], target: float) -> int | None:
    """The index of the middle one of the first `WINDOW` scores whose mean reaches the target."""
    tested = [(index, score) for index, score in enumerate(scores) if score is not None]
    for first in range(len(tested) - WINDOW + 1):
        window = tested[first : first + WINDOW]
        if fmean(score for _, score in window) >= target:
            return window[WINDOW // 2][0]
    return None
