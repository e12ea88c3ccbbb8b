"""Vectors as integers, for a scheme that can only add: masks, secret shares or encryption."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedahp_plugins.codec.vector import Vector
from fedahp_plugins.errors import ConfigError, MessageError

_MAX_BITS, _MIN_LEVELS = 62, 64


@dataclass(frozen=True)
class FixedPoint:
    """Turns `Client.send_vector` into integers, and their sum into the weighted mean.

    The sum of up to `clients` vectors is below `2**bits`, so it may be taken modulo that or not.
    Weights go up to `max_weight`, and a vector's entries up to ±`max_entry`.
    """

    clients: int
    max_weight: float
    bits: int = 32
    max_entry: float = 8.0

    def __post_init__(self) -> None:
        counts = type(self.clients) is type(self.bits) is int and self.clients > 0
        if not (counts and 0 < self.max_weight < math.inf and 0 < self.max_entry < math.inf):
            raise ConfigError(f"{self} is unusable. Give numbers above 0; whole ones for counts.")
        if not 0 < self.bits <= _MAX_BITS or self._levels < _MIN_LEVELS:
            least = math.ceil(math.log2(2 * _MIN_LEVELS * self.clients + 1))
            raise ConfigError(
                f"{self.bits} bits do not suit a sum over {self.clients} clients. "
                f"Give between {least} and {_MAX_BITS}."
            )

    def encode(self, vector: Vector, weight: float) -> NDArray[np.int64]:
        """Whole numbers from 0 up. The last two carry the weight, and count the clients."""
        if not 0 <= weight <= self.max_weight:
            raise MessageError(
                f"The weight is {weight}, and a sum holds only those from 0 to "
                f"{self.max_weight}. Raise max_weight on all sides."
            )
        share = round(weight / self.max_weight * self._levels)
        entries = np.asarray(vector, np.float64) * (share / self.max_entry)
        if not np.abs(entries).max(initial=0) <= self._levels:
            raise MessageError(
                "An entry is too large for the sum, which would overflow. Raise max_entry on "
                "all sides, or lower the learning rate."
            )
        # At random, so that changes below one step still count in the sum.
        rounded = np.floor(entries + np.random.default_rng().random(len(entries)))
        integers = np.append(rounded.astype(np.int64).clip(-self._levels, self._levels), share)
        return np.append(integers + self._levels, 1)

    def decode(self, total: Any) -> Vector:
        """The weighted mean of the vectors whose integers add up to `total`."""
        total = np.asarray(total)
        is_whole = total.ndim == 1 and len(total) > 1 and total.dtype.kind in "iuO"
        count = int(total[-1]) if is_whole else 0
        if not (0 < count <= self.clients and total.max() <= 2 * count * self._levels):
            raise MessageError(
                f"This is no sum of 1 to {self.clients} encoded vectors. Check that every mask "
                "was removed, and that all sides have the same FixedPoint."
            )
        signed = total[:-1].astype(np.int64) - count * self._levels
        if signed[-1] <= 0:
            raise MessageError("The weights add up to nothing. Lower max_weight on all sides.")
        mean: Vector = signed[:-1] * (self.max_entry / int(signed[-1]))
        return mean

    @property
    def _levels(self) -> int:
        """On either side of zero, for one client."""
        return int((2**self.bits - 1) // (2 * self.clients))
