"""What a round did to each tensor, with the upload noise taken out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedahp_plugins import Aggregation, Run
from fedahp_plugins.codec.arrays import is_positive
from fedahp_plugins.codec.layout import Slot
from fedahp_plugins.codec.lazy import peek
from fedahp_plugins.codec.tensors import sample
from fedahp_plugins.policies.precision.uploads import Cohort, client_noise


@dataclass(frozen=True)
class Change:
    slot: Slot
    cohort: Cohort
    #: The energy of the step that the aggregation rule took.
    energy: float
    #: The share of the entries that it moved; None if the uploads were in a subspace.
    moved: float | None = None


def changes(
    run: Run,
    aggregation: Aggregation,
    levels: Sequence[Mapping[str, int]],
    usual_weight: float | None,
) -> list[Change]:
    """Of the tensors to quantise, given each upload's levels. The others travel as they are."""
    weights, found = [receipt.num_examples for receipt in aggregation.receipts], []
    for slot in run.layout.with_role("trained", "frozen"):
        name = slot.name
        old, new = peek(aggregation.previous, name), aggregation.weights[name]
        if new is old or (run.unlabelled and is_positive(new)):
            continue
        averaged = new is aggregation.mean[name]
        if averaged and name in aggregation.projections:
            step, moved = energy(aggregation.projections[name][1]), None
            mean = step
        else:
            step, moved = _energy_and_share_moved(new - old)
            mean = step if averaged else energy(aggregation.mean[name] - old)
        noises = [
            client_noise(own[name], usual_weight, weight)
            for own, weight in zip(levels, weights, strict=True)
        ]
        mean /= run.config.eta**2
        cohort = Cohort.of(mean, aggregation.energies.get(name, {}), weights, noises)
        if step and mean and cohort.leverage:
            found.append(Change(slot, cohort, step * min(cohort.signal / mean, 1), moved))
        elif step:  # only the rule moved it
            found.append(Change(slot, Cohort(step, step / len(weights)), step, moved))
    return found


def _energy_and_share_moved(update: Tensor) -> tuple[float, float]:
    some = (sample(update) != 0).numpy()
    return energy(update), max(int(np.count_nonzero(some)), 1) / max(len(some), 1)


def energy(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor)) ** 2
