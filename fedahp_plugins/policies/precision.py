"""How coarse the codec may be, in both directions. Every step is relative, so none needs tuning."""

from __future__ import annotations

import math

from torch import Tensor

from fedahp_plugins import Aggregation, Broadcast, Layout, Run, Update, hookimpl
from fedahp_plugins.codec.layout import Tensors
from fedahp_plugins.codec.lazy import peek
from fedahp_plugins.codec.tensors import sample, typical_size
from fedahp_plugins.values import State

#: An upload's noise, as a multiple of its own energy, for each client that it is averaged with.
_NOISE_PER_CLIENT = 0.4
_MAX_NOISE = 24
#: A download step, as a multiple of the RMS of all that the tensor has learned so far.
_GRID_STEP = 1.8
#: The lag to allow, in rounds; how hard the step reacts to more; and how fine it may get.
_MAX_LAG, _LAG_GAIN, _MIN_FACTOR = 0.15, 0.25, 0.1
#: Tensors below this size get more bits for each entry: they cost little and each entry counts.
_LARGE_TENSOR = 16_000
#: A model below this size is cheap beside a message's header, and has no weights to spare.
_SMALL_MODEL = 20_000
#: Nor has one that is nearly all embeddings, as a recommender is: no layer averages their errors.
_MIN_SHARE_IN_LAYERS = 0.25
#: The least and the most by which a tensor's weakness scales its upload noise and download step.
_NOISE_FACTORS, _STEP_FACTORS = (0.1, 24.0), (0.3, 4.0)
#: A tensor that has moved this many times less than the model so far has mostly upload noise.
_FAINT = 2.5
#: With a lead of half a round, a run that is near its optimum could swing.
_MAX_LEAD, _FORETOLD_BY_CHANCE = 0.4, 0.05
#: Upload noise is most of an update's energy, and hides about this much of what was foretold.
_LEAD_GAIN = 3


class Precision:
    name = "codec"

    @hookimpl
    def on_broadcast(self, run: Run, broadcast: Broadcast) -> None:
        if broadcast.purpose == "train":
            noise = min(_NOISE_PER_CLIENT * len(run.cohort), _MAX_NOISE)
            broadcast.settings[self.name] = noise * _coarseness(run)

    @hookimpl
    def on_client_update(self, update: Update, settings: float) -> None:
        sizes = _relative_sizes(update.layout)
        samples = {name: sample(peek(update.deltas, name)).clone() for name in sizes}
        for name, weakness in _weaknesses(update.layout, samples).items():
            update.noise[name] = settings * _factor(sizes[name], 0.3, weakness, _NOISE_FACTORS)

    @hookimpl
    def on_aggregate(self, run: Run, aggregation: Aggregation, state: State) -> None:
        step = _GRID_STEP * _coarseness(run) * _keep_up(run, aggregation, state)
        sizes, old, new = _relative_sizes(run.layout), aggregation.previous, aggregation.weights
        update, change = (
            {name: sample(new[name]) - sample(peek(since, name)) for name in sizes}
            for since in (old, run.origins)
        )
        lately, in_all = _weaknesses(run.layout, update), _weaknesses(run.layout, change)
        for name, size in sizes.items():
            weakness = lately[name] ** 0.5 * max(in_all[name] / _FAINT, 1) ** 2
            aggregation.grid_steps[name] = step * _factor(size, 0.5, weakness, _STEP_FACTORS)
            if size == 1:  # a small tensor's grid is fine enough to keep up
                aggregation.leads[name] = _lead(update[name], change[name], run.round)


def _weaknesses(layout: Layout, samples: Tensors) -> dict[str, float]:
    """How many times less each tensor's entries moved than the whole model's, by their RMS.

    For a given total of noise, bits are fewest when each tensor's is in proportion to this.
    """
    sizes = {name: typical_size(some) for name, some in samples.items()}
    moved = {n: layout[n].size * int(s.count_nonzero()) / (len(s) or 1) for n, s in samples.items()}
    overall = math.sqrt(sum(moved[n] * sizes[n] ** 2 for n in sizes) / (sum(moved.values()) or 1))
    return {name: overall / size if size else 1.0 for name, size in sizes.items()}


def _factor(size: float, power: float, weakness: float, limits: tuple[float, float]) -> float:
    """Small and strong are two reasons to be finer, which do not add. Only size makes weak pay."""
    weakness = round(min(max(weakness, limits[0]), limits[1]), 2)
    factor: float = size**power * weakness**size if weakness > 1 else min(size**power, weakness)
    return factor


def _lead(update: Tensor, change: Tensor, rounds: int) -> float:
    """How many rounds ahead to publish: more, the more of this update the earlier ones foretold.

    In steady descent a grid always trails, and a short run would end that much behind.
    """
    foretold, energy = float(update @ (change - update)), float(update @ update)
    share = foretold / energy / max(rounds - 1, 1) if 0 < energy < math.inf else 0
    return round(min(max(_LEAD_GAIN * (share - _FORETOLD_BY_CHANCE), 0), _MAX_LEAD), 2)


def _keep_up(run: Run, aggregation: Aggregation, state: State) -> float:
    """A factor on the download step that keeps clients from lagging behind the exact weights.

    Where updates mostly jitter, what the grid holds back is harmless. Where they keep asking for
    just what it holds back, as near an optimum, a coarse grid slows learning.
    """
    asked = energy = 0.0
    for slot in run.layout.with_role("trained"):
        old = aggregation.previous[slot.name]
        update = (aggregation.weights[slot.name] - old).flatten()
        asked += float(update @ (old - run.published[slot.name]).flatten())
        energy += float(update @ update)
    factor: float = state.get("factor", 1.0)
    if 0 < energy < math.inf:
        lag = state["lag"] = (state.get("lag", 0.0) + asked / energy) / 2  # in rounds
        # A job that has needed a finer grid is a sensitive one, and is allowed less lag still.
        excess = max(lag / (_MAX_LAG * run.config.compression**2 * math.sqrt(factor)), 0.5)
        # Rounded, so that the last bits of a sum cannot set two hosts on different paths.
        factor = round(min(max(factor * min(excess, 4) ** -_LAG_GAIN, _MIN_FACTOR), 1.0), 2)
    state["factor"] = factor
    return factor


def _coarseness(run: Run) -> float:
    size = sum(slot.size for slot in run.layout.select({}).with_role("trained"))
    in_tables = sum(run.layout[name].size for name in run.tables)
    spare = min(size / _SMALL_MODEL, (size - in_tables) / size / _MIN_SHARE_IN_LAYERS, 1)
    return run.config.compression / run.progress.caution * max(spare, 0.02)


def _relative_sizes(layout: Layout) -> dict[str, float]:
    return {s.name: min(1, max(s.size, 1) / _LARGE_TENSOR) for s in layout.with_role("trained")}
