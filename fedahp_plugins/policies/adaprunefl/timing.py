"""What each client's recent replies say of its compute speed and bandwidth."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

#: Until a client has trained at two sizes, this part of a step's time is taken to be fixed.
_FIXED_SHARE, _PRIOR_WEIGHT = 0.15, 0.02
#: So many replies count, so that a device that changes is soon followed.
MEMORY = 3


class Reply(NamedTuple):
    work: float  # as a share of the unpruned model's
    num_examples: float
    train_seconds: float
    other_seconds: float
    num_bytes: int
    #: The share of its steps that the client took, and the least that it could take.
    steps: float = 1.0
    least_steps: float = 1.0


class Speed(NamedTuple):
    """A reply takes `delay + steps * (fixed + compute * work) + per_byte * bytes` seconds."""

    delay: float
    fixed: float
    compute: float
    per_byte: float

    def seconds(self, work: float, num_bytes: float, steps: float = 1.0) -> float:
        return self.delay + steps * (self.fixed + self.compute * work) + self.per_byte * num_bytes


def host_delay(histories: Iterable[Sequence[Reply]]) -> float:
    """The time that every exchange takes, whatever its size. No one client can move it far.

    A client whose messages were all alike gives only an upper bound, hence the lower quartile.
    """
    return float(np.quantile([_intercept(replies) for replies in histories], 0.25))


def _intercept(replies: Sequence[Reply]) -> float:
    """A client's time for no bytes; if its messages were all alike, the most that it can be."""
    quickest = min(reply.other_seconds for reply in replies)
    small, large = (pick(replies, key=lambda reply: reply.num_bytes) for pick in (min, max))
    if large.num_bytes < 1.5 * small.num_bytes:
        return quickest
    slope = (large.other_seconds - small.other_seconds) / (large.num_bytes - small.num_bytes)
    return min(max(small.other_seconds - slope * small.num_bytes, 0), quickest)


def fit_speed(replies: Sequence[Reply], delay: float) -> Speed:
    work, examples, train, other, sizes, steps, _ = np.array(replies, dtype=float).T
    train = np.maximum(train, 1e-9) / steps * examples[-1] / examples
    # The paper's k and b: the split of the time that explains the replies best, up to scale.
    shares = np.linspace(0, 1, 21)
    logs = np.log(train / (shares[:, None] + (1 - shares[:, None]) * np.maximum(work, 1e-6)))
    scales, misfit = logs.mean(1), logs.var(1) * len(replies)
    best = np.argmin(misfit + _PRIOR_WEIGHT * np.square(shares - _FIXED_SHARE))
    whole, share = float(np.exp(scales[best])), float(shares[best])
    per_byte = float(np.maximum(other - delay, 0).sum() / sizes.sum())
    return Speed(min(delay, float(other.min())), whole * share, whole * (1 - share), per_byte)
