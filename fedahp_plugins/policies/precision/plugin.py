"""The codec's plugin: it tells clients how coarse to be, and quantises each new model."""

from __future__ import annotations

import math
from collections import ChainMap
from typing import Any

from torch import Tensor

from fedahp_plugins import Aggregation, Broadcast, Publication, Run, Update, hookimpl
from fedahp_plugins.codec import heap
from fedahp_plugins.codec.arrays import is_positive
from fedahp_plugins.codec.layout import Layout, Slot, Tensors, real
from fedahp_plugins.codec.lazy import peek
from fedahp_plugins.policies.precision import (
    first_round,
    fleet,
    in_subspace,
    notes,
    on_grid,
    pile,
    rules,
    sparse,
    tolerance,
)
from fedahp_plugins.policies.precision.measure import changes
from fedahp_plugins.policies.precision.uploads import as_level, client_noise
from fedahp_plugins.server.downloads import MAX_VERSIONS
from fedahp_plugins.values import State

#: Before anything is measured: the noise in the mean, if a cohort of n were worth root n clients.
_FIRST_NOISE = 0.25
#: A rule other than the mean may amplify any error, or choose by it. So it gets this much noise in
#: the mean, or in each update that it reads, and a grid that is this coarse.
_NOISE_UNDER_A_RULE, _TOLERANCE_UNDER_A_RULE = 0.03, 0.12
#: The most by which a tensor's share of the budget departs from its share of the update.
_MAX_WEAKNESS = 4


class Precision:
    name = notes.NAME

    @hookimpl
    def on_broadcast(self, run: Run, broadcast: Broadcast, state: State) -> None:
        if broadcast.purpose != "train":
            return
        if state.get("planned") != run.round:
            state.update(planned=run.round, settings=_settings(run, state))
        broadcast.settings[self.name] = state["settings"]
        levels = _by_name(run.layout, state["settings"][0])
        broadcast.noise = {name: client_noise(level, None, 1) for name, level in levels.items()}

    @hookimpl(trylast=True)
    def on_client_update(self, update: Update, received: Tensors, settings: list[Any]) -> None:
        coded_levels, usual_weight, widths, unlabelled, (cohort, *offers) = settings
        levels, offered = _by_name(update.layout, coded_levels), {i: rest for i, *rest in offers}
        sparse_ones, raised = [], {}
        for index, (name, slot) in enumerate(update.layout.items()):
            if name not in update.deltas or name in update.quantised:
                continue
            if unlabelled and _stays_positive(peek(received, name), peek(update.deltas, name)):
                continue
            noise = client_noise(levels[name], usual_weight, update.num_examples)
            is_ours, noise = name not in update.noise, update.noise.setdefault(name, noise)
            if index in widths:
                update.widths[name] = min(widths[index], math.prod(slot.real_shape))
            elif name not in update.masks:
                delta = real(peek(update.deltas, name))
                if (dim := sparse.sparse_dimension(delta)) is not None:
                    seed = update.seed + index
                    update.quantised[name] = sparse.round_at_random(delta, dim, noise, seed)
                    sparse_ones.append(2 * index + dim)
                elif index in offered and is_ours:
                    level = first_round.own_level(delta, offered[index], cohort)
                    if level > levels[name]:
                        raised[index], update.noise[name] = level, client_noise(level, None, 1)
        if sparse_ones or raised:
            update.notes[self.name] = [sparse_ones, raised]

    @hookimpl
    def on_publish(self, run: Run, aggregation: Aggregation, state: State) -> Publication:
        rules.note_use(aggregation, state)
        tensors, receipts = state.setdefault("tensors", {}), run.receipts
        for name, dim in notes.found_sparse(run).items():
            tensors.setdefault(name, {}).setdefault("sparse", dim)
        levels, usual_weight, *_ = state["settings"]
        asked = _by_name(run.layout, levels)
        used = [ChainMap(notes.raised(run.layout, receipt), asked) for receipt in receipts]
        found = changes(run, aggregation, used, usual_weight)
        state["usual_weight"] = sum(receipt.num_examples for receipt in receipts) / len(receipts)
        if not found:
            return Publication()
        size, energy = sum(c.slot.size for c in found), sum(c.energy for c in found)
        missed = fleet.rounds_between_visits(state.setdefault("fleet", {}), receipts)
        borne = tolerance.tolerance(state, found, len(receipts))
        state["wanders"] = pile.is_wandering(run, found, state)
        if (needs := rules.needs(run, state)) != "nothing":
            borne = min(borne, _TOLERANCE_UNDER_A_RULE)
        state["compression"] = tolerance.compression(run)
        coarseness = borne * state["compression"]
        bits = on_grid.bits(borne, missed)
        for_newcomers = missed > min(run.round, MAX_VERSIONS)
        grid, moves, factors = {}, {}, {}
        for change in heap.trimming(found, run.layout):
            name = change.slot.name
            own = tensors.setdefault(name, {})
            # For a given total of repairs, bits are fewest if a faint tensor bears more noise.
            weakness = math.sqrt(energy / size * change.slot.size / change.energy)
            weakness = min(max(weakness, 1 / _MAX_WEAKNESS), _MAX_WEAKNESS)
            chooser = in_subspace.InSubspace(run, change, own, coarseness * weakness, missed, bits)
            if (
                rules.sums_alone(run, state)
                and (own.pop("width", None) or on_grid.may_leave(run, name, borne))
                and (move := chooser.move(aggregation))
            ):
                moves[name], noise = move, in_subspace.UPLOAD_NOISE
            else:
                own.pop("probe", None), own.pop("width", None)
                grid[name], part = on_grid.on_grid(
                    run, aggregation, change, own, coarseness, for_newcomers
                )
                if part:
                    factors[name] = part
                if needs == "mean":
                    own["noise"] = min(
                        own["noise"], _NOISE_UNDER_A_RULE * tolerance.compression(run)
                    )
                noise = own["noise"]
            own["level"] = change.cohort.level_for(noise)
        allowed, cost = (
            sum(tensors[c.slot.name][key] * c.energy for c in found) / energy
            for key in ("noise", "repair")
        )
        return Publication(grid, moves, allowed, max(cost, 0.0), factors)


def _settings(run: Run, state: State) -> list[Any]:
    """A noise level for each trained tensor, then one for any frozen ones; and the subspaces."""
    tensors, needs, coarseness = (
        state.setdefault("tensors", {}),
        rules.needs(run, state),
        tolerance.compression(run),
    )
    in_mean = _FIRST_NOISE if needs == "nothing" else _NOISE_UNDER_A_RULE
    first = in_mean * coarseness * math.sqrt(len(run.cohort))

    # The guard sees a collapse only after the levels have been chosen.
    finer = as_level(1) - as_level(min(coarseness / state.get("compression", coarseness), 1))

    def level(slot: Slot) -> int:
        unmeasured = as_level(first * on_grid.smallness(slot.size) ** 2)
        return max(int(tensors.get(slot.name, {}).get("level", unmeasured)) - finer, 0)

    thawed = min(map(level, run.layout.with_role("frozen")), default=0)
    levels = [*map(level, run.layout.with_role("trained")), thawed]
    usual_weight = state.get("usual_weight")
    if needs == "updates":  # the rule may heed any one client alone
        most = as_level(_NOISE_UNDER_A_RULE * coarseness)
        levels, usual_weight = [min(level, most) for level in levels], None
    widths = {
        index: width
        for index, name in enumerate(run.layout)
        if (width := tensors.get(name, {}).get("width")) and needs == "nothing"
    }
    is_first = needs == "nothing" and "usual_weight" not in state
    offers = [len(run.cohort), *first_round.offers(run, tensors)] if is_first else [0]
    usual_weight = usual_weight and float(f"{usual_weight:.3g}")
    return [bytes(levels), usual_weight, widths, run.unlabelled, offers]


def _by_name(layout: Layout, levels: bytes) -> dict[str, int]:
    trained = dict(zip((slot.name for slot in layout.with_role("trained")), levels, strict=False))
    return {slot.name: levels[-1] for slot in layout.with_role("frozen")} | trained


def _stays_positive(received: Tensor, delta: Tensor) -> bool:
    """Such an array may be a variance that starts at zero, and travels exactly."""
    return (is_positive(received) or not received.any()) and is_positive(received + delta.cpu())
