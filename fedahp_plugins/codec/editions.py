"""An edition is the model exactly as clients hold it. A download is the way from one to the next.

With the codec, a trained weight is its rounded starting value, its origin, which travels once,
plus a whole number of steps. Downloads carry differences of those integers, so nothing drifts.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from fedahp_plugins.codec.entropy import Reader, Writer
from fedahp_plugins.codec.layout import Layout, Slot, Tensors
from fedahp_plugins.codec.lazy import Lazy
from fedahp_plugins.codec.tensors import (
    Quantised,
    narrow,
    reach,
    read_exact,
    read_palette,
    read_quantised,
    write_exact,
    write_palette,
    write_quantised,
)


@dataclass(frozen=True, eq=False)
class Edition:
    layout: Layout
    origins: Tensors = field(default_factory=dict)
    offsets: dict[str, Quantised] = field(default_factory=dict)
    values: Tensors = field(default_factory=dict)  # whatever is not on a grid, as it is

    @property
    def weights(self) -> Tensors:
        """Made as they are read, and not kept here: they would more than double an edition."""
        weights = Lazy(self.offsets, self._on_grid)
        weights.update(self.values)
        return weights

    def _on_grid(self, name: str) -> Tensor:
        """A product, then a sum: each is rounded alike on any CPU, as a fused one is not."""
        return self.offsets[name].values(self.layout[name].work_dtype).add_(self.origins[name])

    def moved_to(self, layout: Layout) -> Edition:
        if layout is self.layout:
            return self
        offsets = {
            name: Quantised(offset.step, self.layout[name].move(offset.integers, layout[name]))
            for name, offset in self.offsets.items()
        }
        origins, values = (self.layout.move(part, layout) for part in (self.origins, self.values))
        return Edition(layout, origins, offsets, values)

    def without_trained(self) -> Edition:
        values = {n: v for n, v in self.values.items() if self.layout[n].role != "trained"}
        return Edition(self.layout, values=values)


def regrid(offset: Quantised, step: float) -> Tensor:
    """The integers that come nearest to `offset` on another step."""
    ratio = offset.step / step if step else 1.0
    if reach(offset.integers) * abs(ratio - 1) < 0.5:
        return offset.integers
    return narrow(offset.integers.float().mul_(min(ratio, 1e9)).round_().clamp_(-1e9, 1e9))


_ABSENT, _SAME, _VALUES, _GRID = range(4)


def write_edition(new: Edition, held: Edition | None, hurry: bool = False) -> bytes:
    """What a reader who has `held` lacks of `new`. Of `held.origins`, only the keys count."""
    writer = Writer(hurry)
    for name, slot in new.layout.items():
        if name in new.offsets:
            writer.choice(_GRID, 4)
            _write_origin(writer, new.origins[name], _lacking(held, slot))
            guess = partial(_guess, held, slot) if held and name in held.offsets else None
            writer.choice(guess is not None, 2)
            write_quantised(writer, new.offsets[name], guess)
        elif name not in new.values:
            writer.choice(_ABSENT, 4)
        elif held and name in held.values and _same(_held_value(held, slot), new.values[name]):
            writer.choice(_SAME, 4)
        else:
            writer.choice(_VALUES, 4)
            compress = slot.role != "trained" and bool(new.offsets)
            write_exact(writer, new.values[name], compress)
    return writer.finish()


def read_edition(body: bytes | memoryview, layout: Layout, held: Edition | None) -> Edition:
    reader, new = Reader(body), Edition(layout)
    base = held or Edition(layout)
    for name, slot in layout.items():
        coding = reader.choice(4)
        if coding == _GRID:
            new.origins[name] = _read_origin(reader, slot, base)
            guess = partial(_guess, base, slot) if reader.choice(2) else None
            new.offsets[name] = read_quantised(reader, slot.shape, guess)
        elif coding == _SAME:
            new.values[name] = _held_value(base, slot)
        elif coding == _VALUES:
            new.values[name] = read_exact(reader, slot.work_dtype, slot.shape)
    return new


def _guess(held: Edition, slot: Slot, step: float) -> Tensor:
    return held.layout[slot.name].move(regrid(held.offsets[slot.name], step), slot)


def _held_value(held: Edition, slot: Slot) -> Tensor:
    return held.layout[slot.name].move(held.values[slot.name], slot)


def _same(first: Tensor, second: Tensor) -> bool:
    return first is second or torch.equal(first, second)


def _lacking(held: Edition | None, slot: Slot) -> Tensor | bool:
    """Where the reader has no origin: everywhere, nowhere, or under a mask."""
    if held is None or slot.name not in held.origins:
        return True
    old = held.layout[slot.name]
    if old.covers(slot):
        return False
    return ~old.move(torch.ones(old.shape, dtype=torch.bool), slot)


def _write_origin(writer: Writer, origin: Tensor, lacking: Tensor | bool) -> None:
    if lacking is False:
        return
    part = origin if lacking is True else origin[lacking]
    writer.choice(origin.dtype == torch.bfloat16, 2)
    if origin.dtype == torch.bfloat16:
        write_palette(writer, part)
    else:
        write_exact(writer, part)


def _read_origin(reader: Reader, slot: Slot, held: Edition) -> Tensor:
    lacking = _lacking(held, slot)
    if lacking is False:
        return held.layout[slot.name].move(held.origins[slot.name], slot)
    shape = slot.shape if lacking is True else (int(lacking.sum()),)
    if reader.choice(2):
        part = read_palette(reader, shape)
    else:
        part = read_exact(reader, slot.work_dtype, shape)
    if lacking is True:
        return part
    return held.layout[slot.name].move(held.origins[slot.name], slot).masked_scatter(lacking, part)
