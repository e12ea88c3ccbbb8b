"""The codec's plugin: it tells clients how coarse to be, and quantises each new model."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedahp_plugins import Aggregation, Broadcast, Publication, Run, Update, hookimpl
from fedahp_plugins.codec.arrays import is_positive
from fedahp_plugins.codec.layout import Slot, Tensors, real
from fedahp_plugins.codec.lazy import peek
from fedahp_plugins.codec.subspace import Move, Subspace, fits
from fedahp_plugins.codec.tensors import Quantised
from fedahp_plugins.policies.precision import in_subspace, on_grid, sparse
from fedahp_plugins.policies.precision.uploads import Cohort, as_level, client_noise
from fedahp_plugins.values import State

#: Before anything is measured: the noise in the mean, if a cohort of n were worth root n clients.
_FIRST_NOISE = 0.25
#: What a rule other than the mean bears: in each update that it reads, or in the mean that it does.
_NOISE_UNDER_A_RULE = 0.1
_NEEDS = ("nothing", "mean", "updates")
_WEAK = 4


class Precision:
    name = "codec"

    @hookimpl
    def on_broadcast(self, run: Run, broadcast: Broadcast, state: State) -> None:
        if broadcast.purpose != "train":
            return
        if state.get("planned") != run.round:
            state.update(planned=run.round, settings=_settings(run, state))
            state["known"] = state.get("newcomers", 0)
        state["pairs"] = state.get("pairs", 0) + state["known"]
        kind = "newcomers" if broadcast.held_version is None else "returns"
        state[kind] = state.get(kind, 0) + 1
        broadcast.settings[self.name] = state["settings"]
        for slot, level in zip(run.layout.with_role("trained"), state["settings"][0], strict=False):
            broadcast.noise[slot.name] = client_noise(level, None, 1)

    @hookimpl(trylast=True)
    def on_client_update(self, update: Update, received: Tensors, settings: list[Any]) -> None:
        levels, usual_weight, widths, unlabelled = settings
        places = {slot.name: index for index, slot in enumerate(update.layout.with_role("trained"))}
        sparse_ones = []
        for index, name in enumerate(update.layout):
            if name not in update.deltas or name in update.quantised:
                continue
            if unlabelled and _stays_positive(peek(received, name), peek(update.deltas, name)):
                continue
            noise = client_noise(levels[places.get(name, -1)], usual_weight, update.num_examples)
            noise = update.noise.setdefault(name, noise)
            if index in widths:
                update.widths[name] = min(widths[index], math.prod(update.layout[name].real_shape))
            elif name not in update.masks:
                delta = real(peek(update.deltas, name))
                if (dim := sparse.sparse_dimension(delta)) is not None:
                    step = min(math.sqrt(6 * noise), 1) * sparse.faint_size(delta, dim)
                    update.quantised[name] = sparse.round_at_random(
                        delta, step, update.seed + index
                    )
                    sparse_ones.append(2 * index + dim)
        if sparse_ones:
            update.notes[self.name] = sparse_ones

    @hookimpl
    def on_publish(self, run: Run, aggregation: Aggregation, state: State) -> Publication:
        state["seen"] = _what_rules_needed(aggregation, state)
        tensors = state.setdefault("tensors", {})
        for code, share in _sparse_votes(aggregation).items():
            if share > 0.5 and code // 2 < len(run.layout):
                tensors.setdefault(list(run.layout)[code // 2], {}).setdefault("sparse", code % 2)
        steps = [step for name in run.layout if (step := _measure(run, aggregation, state, name))]
        per_entry = sum(step.energy for step in steps) / (sum(s.slot.size for s in steps) or 1)
        grid, moves, noise, repair = {}, {}, 0.0, 0.0
        for step in steps:
            name, own = step.slot.name, tensors.setdefault(step.slot.name, {})
            # For a given total of repairs, bits are fewest if a faint tensor bears more noise.
            weakness = min(
                max(math.sqrt(per_entry * step.slot.size / step.energy), 1 / _WEAK), _WEAK
            )
            if move := _in_subspace(run, aggregation, state, step, _coarseness(run) * weakness):
                moves[name] = move
            else:
                grid[name] = _on_grid(run, aggregation, state, step, _coarseness(run))
            noise += own["noise"] * step.energy
            repair += own["repair"] * step.energy
        state["usual_weight"] = sum(r.num_examples for r in aggregation.receipts) / len(
            aggregation.receipts
        )
        total = sum(step.energy for step in steps) or math.inf
        return Publication(grid, moves, noise / total, max(repair / total, 0.0))


@dataclass(frozen=True)
class _Step:
    """What this round does to one tensor."""

    slot: Slot
    cohort: Cohort
    #: Its energy, as it would be without the upload noise.
    energy: float


def _measure(run: Run, aggregation: Aggregation, state: State, name: str) -> _Step | None:
    """None for a tensor that travels as it is, or not at all."""
    slot, old, new = run.layout[name], peek(aggregation.previous, name), aggregation.weights[name]
    if not slot.is_weight or new is old or (run.unlabelled and is_positive(new)):
        return None
    if not (energy := _energy(new - old)):
        return None
    if name in aggregation.projections:
        mean = energy = _energy(aggregation.projections[name][1])
    else:
        mean = energy if new is aggregation.mean[name] else _energy(aggregation.mean[name] - old)
    levels, usual_weight, *_ = state["settings"]
    place = (
        [s.name for s in run.layout.with_role("trained")].index(name)
        if slot.role == "trained"
        else -1
    )
    weights = [receipt.num_examples for receipt in aggregation.receipts]
    noises = [client_noise(levels[place], usual_weight, weight) for weight in weights]
    cohort = Cohort.of(
        mean / run.config.eta**2, aggregation.energies.get(name, {}), weights, noises
    )
    if not (mean and cohort.leverage):  # only the rule moved it
        return _Step(slot, Cohort(1, 1), energy)
    return _Step(slot, cohort, energy * min(cohort.signal * run.config.eta**2 / mean, 1))


def _in_subspace(
    run: Run, aggregation: Aggregation, state: State, step: _Step, coarseness: float
) -> Move | None:
    """A tensor starts in a subspace if it may, and leaves for good when the grid is cheaper."""
    slot, name = step.slot, step.slot.name
    own, size = state["tensors"][name], math.prod(slot.real_shape)
    start, missed = run.quantised.base[name], _rounds_missed(run, state)

    def noise() -> float:
        random = isinstance(run.quantised.recipes.get(name), list)
        room = in_subspace.room_for_noise(start, step.energy, run.round, random)
        return min(in_subspace.noise_borne(own, size, coarseness), room * _coarseness(run))

    if name in aggregation.projections:
        subspace, coordinates = aggregation.projections[name]
    elif "level" in own or "sparse" in own or not _sums_alone(run, aggregation, state):
        return None
    else:  # the first uploads were whole, and the server projects their mean
        update = real(aggregation.weights[name] - peek(aggregation.previous, name))
        width = in_subspace.width(size, noise(), missed, _energy(update) / step.energy - 1)
        if width is None:
            return None
        subspace = Subspace.of(slot, width, run.config.seed, run.round)
        coordinates = subspace.project(update)
    if not _sums_alone(run, aggregation, state):
        return None
    walk = run.quantised.walk.get(name)
    move = in_subspace.in_subspace(own, subspace, coordinates, walk, step.energy)
    if not fits(walk, move):
        return None
    own["noise"] = noise()
    own["repair"] = own["noise"] * own["undone_share"]
    own["width"] = in_subspace.width(size, own["noise"], missed, in_subspace.UPLOAD_NOISE)
    own["level"] = step.cohort.level_for(in_subspace.UPLOAD_NOISE * min(coarseness, 1))
    return move


def _on_grid(
    run: Run, aggregation: Aggregation, state: State, step: _Step, coarseness: float
) -> Quantised:
    name, model = step.slot.name, run.quantised
    own, old, new = (
        state["tensors"][name],
        peek(aggregation.previous, name),
        aggregation.weights[name],
    )
    own.pop("width", None), own.pop("probe", None)
    update = real(new - old).flatten()
    held_back = real(old - peek(model.weights, name)).flatten().to(update)
    repair = float(update @ held_back) / step.energy
    del held_back
    offset = on_grid.on_grid(
        own, real(new - model.under_grid(name)), model.grid.get(name), repair, coarseness
    )
    own["noise"] = on_grid.upload_noise(offset.step, update, step.energy)
    if _needs(run, state) == "mean":
        own["noise"] = min(own["noise"], _NOISE_UNDER_A_RULE * coarseness)
    own["level"] = step.cohort.level_for(own["noise"])
    return offset


def _settings(run: Run, state: State) -> list[Any]:
    """A noise level for each trained tensor, then one for any frozen ones; and the subspaces."""
    tensors, needs, coarseness = state.get("tensors", {}), _needs(run, state), _coarseness(run)
    in_mean = _FIRST_NOISE if needs == "nothing" else _NOISE_UNDER_A_RULE
    first = as_level(in_mean * coarseness * math.sqrt(len(run.cohort)))

    def level(slot: Slot) -> int:
        return int(tensors.get(slot.name, {}).get("level", first))

    thawed = min(map(level, run.layout.with_role("frozen")), default=first)
    levels, usual_weight = (
        [*map(level, run.layout.with_role("trained")), thawed],
        state.get("usual_weight"),
    )
    if needs == "updates":  # the rule may heed any one client alone
        most = as_level(_NOISE_UNDER_A_RULE * coarseness)
        levels, usual_weight = [min(level, most) for level in levels], None
    widths = {
        index: width
        for index, name in enumerate(run.layout)
        if (width := tensors.get(name, {}).get("width")) and needs == "nothing"
    }
    return [bytes(levels), usual_weight and float(f"{usual_weight:.3g}"), widths, run.unlabelled]


def _needs(run: Run, state: State) -> str:
    """What the aggregation must get accurately. Until a round has shown that, it is everything."""
    seen = state.get("seen", "updates")
    declared = [str(getattr(rule, "needs", seen)) for rule in run.plugins_with("on_aggregate")]
    needs, ordered = max(declared, key=_NEEDS.index), run.config.aggregation
    if ordered == "mean":
        return min(needs, ordered, key=_NEEDS.index)
    return needs if ordered == "auto" else ordered


def _what_rules_needed(aggregation: Aggregation, state: State) -> str:
    replaced = any(aggregation.weights[name] is not mean for name, mean in aggregation.mean.items())
    now = "updates" if aggregation.passes > 1 else "mean" if replaced else "nothing"
    return max(now, state.get("seen", now), key=_NEEDS.index)


def _sums_alone(run: Run, aggregation: Aggregation, state: State) -> bool:
    """Whether the model just follows the sum of whole updates, which a subspace needs."""
    plain = _needs(run, state) == state["seen"] == "nothing"
    return plain and not (run.config.stragglers or run.config.rho_max)


def _rounds_missed(run: Run, state: State) -> float:
    """How many rounds a client is away: the fleet's size is estimated from how many come back."""
    fleet = state["pairs"] / (state.get("returns", 0) + 1)
    return max(float(fleet) / len(run.cohort), 1.0)


def _sparse_votes(aggregation: Aggregation) -> dict[int, float]:
    total, votes = sum(receipt.num_examples for receipt in aggregation.receipts), {}  # type: ignore[var-annotated]
    for receipt in aggregation.receipts:
        codes = receipt.notes.get(Precision.name)
        for code in {c for c in codes if type(c) is int and c >= 0} if type(codes) is list else ():
            votes[code] = votes.get(code, 0) + receipt.num_examples / total
    return votes


def _stays_positive(received: Tensor, delta: Tensor) -> bool:
    """Such an array may be a variance that starts at zero, and travels exactly."""
    return (is_positive(received) or not received.any()) and is_positive(received + delta.cpu())


def _coarseness(run: Run) -> float:
    return run.config.compression / run.progress.caution


def _energy(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor)) ** 2
