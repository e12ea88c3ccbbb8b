"""The model exactly as clients hold it: base weights, plus whole numbers of steps.

Downloads carry integers, and each weight is made from them by operations that round alike on any
processor, so the two sides never drift apart.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedahp_plugins.codec.layout import Layout, Tensors, real
from fedahp_plugins.codec.lazy import Lazy
from fedahp_plugins.codec.tensors import Quantised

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

    @property
    def weights(self) -> Tensors:
        """Made as they are read, and not kept here: they would more than double the model."""
        return Lazy(self.base, lambda name: self._sum(name, self.grid, self.walk))

    def under_grid(self, name: str) -> Tensor:
        """What the grid's steps are added to."""
        return self._sum(name, self.walk)

    def _sum(self, name: str, *parts: dict[str, Quantised]) -> Tensor:
        """Products, then sums: each is rounded alike on any CPU, as a fused one is not."""
        offsets = [part[name] for part in parts if name in part]
        if not offsets:
            return self.base[name].to(self.layout[name].work_dtype)
        total = self.base[name].to(self.layout[name].sum_dtype, copy=True)
        for offset in offsets:
            real(total).add_(offset.values(real(total).dtype))
        return total

    def moved_to(self, layout: Layout) -> QuantisedModel:
        if layout is self.layout:
            return self
        grid, walk = (
            {n: Quantised(q.step, self.layout[n].move(q.integers, layout[n])) for n, q in p.items()}
            for p in (self.grid, self.walk)
        )
        return QuantisedModel(layout, self.layout.move(self.base, layout), grid, walk, self.recipes)

    def without_trained(self) -> QuantisedModel:
        base = {n: tensor for n, tensor in self.base.items() if self.layout[n].role != "trained"}
        recipes = {name: recipe for name, recipe in self.recipes.items() if name in base}
        return QuantisedModel(self.layout, base, recipes=recipes)


def same(first: Tensor, second: Tensor) -> bool:
    return first is second or (first.dtype == second.dtype and torch.equal(first, second))
