"""The model exactly as clients hold it: base weights, plus whole numbers of steps.

Downloads carry integers, and each weight is made from them by operations that round alike on any
processor, so the two sides never drift apart.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedahp_plugins.codec.factors import Factors, moved
from fedahp_plugins.codec.layout import Layout, Tensors, as_type, real
from fedahp_plugins.codec.lazy import Lazy
from fedahp_plugins.codec.tensors import IN_CACHE, Quantised

#: How to get a base without its values: a checksum of the user's own, or what `draw` takes.
Recipe = int | list[Any]


@dataclass(frozen=True, eq=False)
class QuantisedModel:
    layout: Layout
    #: With the codec, where a trained tensor started. Any other tensor as it is now.
    base: Tensors = field(default_factory=dict)
    #: Changes since then, rounded to a grid.
    grid: dict[str, Quantised] = field(default_factory=dict)
    #: Changes since then that were made in random subspaces.
    walk: dict[str, Quantised] = field(default_factory=dict)
    recipes: dict[str, Recipe] = field(default_factory=dict)
    #: The low-rank part of a change on a grid.
    factors: dict[str, Factors] = field(default_factory=dict)

    @property
    def weights(self) -> Tensors:
        """Made as they are read, and not kept here: they would more than double the model."""
        return Lazy(self.base, self.weight)

    def weight(self, name: str, room: Tensor | None = None) -> Tensor:
        """A sum is made in `room`, if that has its type."""
        total = self._sum(name, self.grid, self.walk, room=room)
        return self.factors[name].add_to(total) if name in self.factors else total

    def under_grid(self, name: str) -> Tensor:
        """What the grid's steps and factors are added to."""
        return self._sum(name, self.walk)

    def _sum(self, name: str, *parts: dict[str, Quantised], room: Tensor | None = None) -> Tensor:
        """Products, then sums: each is rounded alike on any CPU, as a fused one is not."""
        slot, offsets = self.layout[name], [part[name] for part in parts if name in part]
        if not offsets:
            return as_type(self.base[name], slot.work_dtype)
        base = self.base[name]
        if room is None or room.dtype != slot.sum_dtype:
            room = torch.empty(size=base.shape, dtype=slot.sum_dtype)
        total = room.copy_(base)
        sums = real(total).numpy().ravel()
        for offset in offsets:
            integers = offset.integers.numpy().ravel()
            for start in range(0, len(sums), IN_CACHE):
                part = integers[start : start + IN_CACHE].astype(sums.dtype)
                part *= offset.step
                sums[start : start + IN_CACHE] += part
        return total

    def moved_to(self, layout: Layout) -> QuantisedModel:
        if layout is self.layout:
            return self
        grid, walk = (
            {n: Quantised(q.step, self.layout[n].move(q.integers, layout[n])) for n, q in p.items()}
            for p in (self.grid, self.walk)
        )
        base, factors = (
            self.layout.move(self.base, layout),
            moved(self.factors, self.layout, layout),
        )
        return QuantisedModel(layout, base, grid, walk, self.recipes, factors)

    def without_trained(self) -> QuantisedModel:
        base = {n: tensor for n, tensor in self.base.items() if self.layout[n].role != "trained"}
        recipes = {name: recipe for name, recipe in self.recipes.items() if name in base}
        return QuantisedModel(self.layout, base, recipes=recipes)


def same(first: Tensor, second: Tensor) -> bool:
    if first is second or first.dtype != second.dtype or first.shape != second.shape:
        return first is second
    if first.is_floating_point() or first.is_complex():
        return torch.equal(first, second)
    return bool((first.numpy() == second.numpy()).all())  # ten times as fast
