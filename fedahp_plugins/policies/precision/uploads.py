"""Share the noise that the mean update may have among the clients, by their weights."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

#: Past this, too little survives in an upload to tell its scale.
_MAX_NOISE = 32
#: A noise travels as one byte: so many levels to an octave, from this octave up.
_LEVELS, _LOWEST = 8, -20


def as_level(noise: float) -> int:
    return min(max(round(_LEVELS * (math.log2(max(noise, 1e-30)) - _LOWEST)), 0), 255)


def of_level(level: int) -> float:
    noise: float = 2 ** (level / _LEVELS + _LOWEST)
    return noise


def client_noise(level: int, usual_weight: float | None, weight: float) -> float:
    """Twice the weight, half the noise: for a given total, that takes the fewest bits."""
    return min(of_level(level) * (usual_weight or weight) / weight, _MAX_NOISE)


@dataclass(frozen=True)
class Cohort:
    """What one round's uploads say of one tensor."""

    #: The energy of the mean update, as it would be without the upload noise.
    signal: float
    #: The noise in the mean, if a client of the usual weight added as much as its own energy.
    leverage: float

    @classmethod
    def of(
        cls,
        mean_energy: float,
        energies: Mapping[int, float],
        weights: Sequence[float],
        noises: Sequence[float],
    ) -> Cohort:
        """Different clients' noises are independent, so only each one's own term holds any."""
        total = sum(weights)
        shares = {index: weights[index] / total for index in energies}
        own = {index: energy / (1 + noises[index]) for index, energy in energies.items()}
        alone = sum(shares[index] ** 2 * own[index] for index in own)
        noise = sum(shares[index] ** 2 * own[index] * noises[index] for index in own)
        leverage = sum(shares[index] * own[index] for index in own) / len(weights)
        return cls(max(mean_energy - noise, alone / 4), leverage)

    def level_for(self, noise_in_mean: float) -> int:
        return as_level(noise_in_mean * self.signal / self.leverage)
