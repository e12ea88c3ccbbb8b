"""The global model at one moment, and the ways from one such version to the next."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedahp_plugins.codec import heap
from fedahp_plugins.codec.factors import Factors, moved
from fedahp_plugins.codec.grid import regrid
from fedahp_plugins.codec.layout import Layout, Tensors, require_keys
from fedahp_plugins.codec.lazy import Remade, peek
from fedahp_plugins.codec.model import QuantisedModel, same
from fedahp_plugins.codec.statistics import round_statistics
from fedahp_plugins.codec.subspace import advance, write_moves
from fedahp_plugins.codec.tensors import Quantised, narrow, round_buffer, round_step, typical_size
from fedahp_plugins.protocol.layouts import pack_selection, unpack_selection
from fedahp_plugins.protocol.moves import replay
from fedahp_plugins.structure.channels import Kept
from fedahp_plugins.values import Publication

#: For a tensor that has no grid yet, as a share of its RMS.
_ZEROING_STEP = 1 / 8


class Logged(NamedTuple):
    """The coded moves in a subspace that led to a version."""

    version: int
    round: int
    selection: bytes
    moves: bytes


@dataclass(frozen=True, eq=False)
class Version:
    """Nothing in it is ever edited, so keeping it is enough to undo."""

    number: int
    kept: Kept
    #: The exact weights, and what clients get. Where the two agree, the first may be left out.
    exact: Tensors
    quantised: QuantisedModel
    #: For each base that is no longer the start: the version that brought it.
    since: dict[str, int] = field(default_factory=dict)
    #: The user's own, unpruned values of rounded tensors that training has not reached everywhere.
    pristine: Tensors = field(default_factory=dict)
    #: The log has all moves after version `logged_after`. A client can build on them only with a
    #: version from `branched_at` on.
    log: tuple[Logged, ...] = ()
    logged_after: int = 0
    branched_at: int = 0

    @classmethod
    def first(cls, start: QuantisedModel, pristine: Tensors) -> Version:
        return cls(0, {}, {}, start, pristine=pristine)

    @cached_property
    def weights(self) -> Tensors:
        """All the exact weights."""
        exact, model = self.exact, self.quantised
        return Remade(self.layout, lambda n: exact[n] if n in exact else model.weight(n))

    @property
    def layout(self) -> Layout:
        return self.quantised.layout

    def published(
        self, weights: Tensors, publication: Publication, round_number: int, coded: bool
    ) -> Version:
        """The next version. What `publication` does not name travels as it is, if it changed."""
        old, layout, number = self.quantised, self.layout, self.number + 1
        weights, since = dict(weights), dict(self.since)
        parts = dict(old.base), old.grid | publication.grid, dict(old.walk), dict(old.recipes)
        factors = {name: own for name, own in old.factors.items() if name not in publication.grid}
        new = QuantisedModel(layout, *parts, factors | publication.factors)
        changed = publication.grid.keys() | publication.moves.keys()
        for name, slot in heap.trimming(layout.items(), layout):
            if name in publication.moves:
                new.walk[name] = advance(
                    old.walk.get(name), [(slot, publication.moves[name])], slot
                )
                del weights[name]  # the server knows no more than clients
                if not heap.is_large(layout):
                    weights[name] = new.weight(name)
            elif name not in changed and not same(weights[name], peek(self.weights, name)):
                value = weights[name].to(slot.work_dtype)
                new.base[name] = round_buffer(value) if coded and slot.role == "buffer" else value
                for part in new.grid, new.walk, new.recipes, new.factors:
                    part.pop(name, None)
                since[name] = number
        if coded:
            fresh = {name: new.base[name] for name, at in since.items() if at == number}
            new.base.update(round_statistics(layout, fresh, old.base))
        version = replace(self, number=number, exact=weights, quantised=new, since=since)
        if old.walk.keys() - new.walk.keys():
            return replace(version, log=(), logged_after=number)
        if not publication.moves:
            return version
        moves = write_moves(layout, publication.moves)
        return version._logging(Logged(number, round_number, pack_selection(layout), moves))

    def reshaped(
        self, kept: Kept, layout: Layout, fill: Version | None = None, seed: int = 0
    ) -> Version:
        """The next version, with the `kept` channels. Any new ones come from `fill`."""
        old, number = self.quantised, self.number + 1
        ours, theirs = (self.weights, fill.weights) if fill else (self.exact, None)
        exact = self.layout.move(ours, layout, theirs)
        version = replace(self, number=number, kept=kept, exact=exact)
        if fill is None:
            return replace(version, quantised=old.moved_to(layout))

        def filled(ours: dict[str, Quantised], theirs: dict[str, Quantised]) -> dict[str, Any]:
            offsets = {}
            for name, offset in ours.items():
                under = torch.zeros(layout[name].real_shape, dtype=torch.int32)
                under = regrid(theirs[name], offset.step).int() if name in theirs else under
                integers = self.layout[name].move(offset.integers.int(), layout[name], under)
                offsets[name] = Quantised(offset.step, narrow(integers))
            return offsets

        then = fill.quantised
        # Their factors are not ours, so the grid takes over what they gave the new channels.
        their_grid = then.grid | {
            name: _on_step(own.add_to(then.grid[name].values()), old.grid[name].step)
            for name, own in then.factors.items()
            if name in old.grid
        }
        base = {
            name: self.layout[name].move(tensor, layout[name], then.base[name].to(tensor))
            for name, tensor in old.base.items()
        }
        # While the log is complete, the walk is what it adds up to, so clients can go on using it.
        walk = filled(old.walk, then.walk) if self.logged_after else self._replayed(layout, seed)
        grid, factors = filled(old.grid, their_grid), moved(old.factors, self.layout, layout)
        quantised = QuantisedModel(layout, base, grid, walk, old.recipes, factors)
        version = replace(version, quantised=quantised)
        return replace(version, log=(), logged_after=number) if self.logged_after else version

    def zeroed(self, masks: Tensors) -> Version:
        """With zeros, to within a step, at positions that `reshaped` has just brought back."""
        old = self.quantised
        weights, base, grid = dict(self.weights), dict(old.base), dict(old.grid)
        for name, mask in masks.items():
            coded = name in grid or name in old.walk
            if weights[name].is_complex() or (name in old.recipes and not coded):
                continue
            weights[name] = weights[name].masked_fill(mask, 0)
            if not coded:
                base[name] = base[name].masked_fill(mask, 0)
                continue
            rest = -old.under_grid(name)
            step = grid[name].step if name in grid else 0
            step = step or round_step(_ZEROING_STEP * typical_size(rest)) or 1.0
            others = grid[name].integers if name in grid else 0
            grid[name] = Quantised(step, narrow(torch.where(mask, (rest / step).round(), others)))
        return replace(self, exact=weights, quantised=replace(old, base=base, grid=grid))

    def back_to(self, earlier: Version) -> Version:
        """The next version, with exactly the model of an earlier one."""
        number = self.number + 1
        since = dict.fromkeys([*self.since, *earlier.since], number)
        return replace(earlier, number=number, since=since, branched_at=number)

    def dump(self, start: Tensors) -> dict[str, Any]:
        """As plain data, which shares its tensors. The `start` is kept apart."""
        model = self.quantised
        return {
            "number": self.number,
            "kept": self.kept,
            "selection": pack_selection(self.layout),
            "weights": self.exact,
            "values": {
                name: base
                for name, base in model.base.items()
                if (name in self.since or name not in start) and base is not self.exact.get(name)
            },
            "offsets": {name: [q.step, q.integers] for name, q in model.grid.items()},
            "walk": {name: [q.step, q.integers] for name, q in model.walk.items()},
            "recipes": model.recipes,
            "factors": {name: own.dump() for name, own in model.factors.items()},
            "since": self.since,
            "pristine": self.pristine,
            "log": [self.log, self.logged_after, self.branched_at],
        }

    @classmethod
    def parse(cls, data: Mapping[str, Any], whole: Layout, start: Tensors) -> Version:
        """Before format version 3, there was only a grid, and it covered all that had a start."""
        layout = unpack_selection(data["selection"], whole)
        weights = {name: data["weights"][name] for name in layout if name in data["weights"]}
        grid, walk = (
            {name: Quantised(*fields) for name, fields in data.get(key, {}).items()}
            for key in ("offsets", "walk")
        )
        since = data.get("since", {name: data["number"] for name in layout if name not in start})
        unchanged = {name: tensor for name, tensor in start.items() if name not in since}
        base = weights | whole.move(unchanged, layout) | data["values"]
        require_keys(layout, base)
        layout.check_shapes(base | weights)
        factors = {name: Factors(*fields) for name, fields in data.get("factors", {}).items()}
        quantised = QuantisedModel(layout, base, grid, walk, data.get("recipes", {}), factors)
        log, logged_after, branched_at = data.get("log", [(), 0, 0])
        version = cls(data["number"], data["kept"], weights, quantised, since)
        return replace(
            version,
            pristine=data.get("pristine", {}),
            log=tuple(Logged(*entry) for entry in log),
            logged_after=logged_after,
            branched_at=branched_at,
        )

    def _replayed(self, layout: Layout, seed: int) -> dict[str, Quantised]:
        return replay({}, [entry[1:] for entry in self.log], layout, seed)

    def _logging(self, entry: Logged) -> Version:
        """Past a byte for each entry, the walk itself is shorter than its moves."""
        log, after = (*self.log, entry), self.logged_after
        room = sum(math.prod(offset.integers.shape) for offset in self.quantised.walk.values())
        while sum(len(logged.moves) for logged in log) > room:
            log, after = log[1:], log[0].version
        return replace(self, log=log, logged_after=after)


def _on_step(values: Tensor, step: float) -> Quantised:
    return Quantised(step, narrow((values / step).round_().clamp_(-1e9, 1e9)))
