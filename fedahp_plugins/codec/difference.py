"""What a reader lacks of a quantised model, in one stream."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from fedahp_plugins.codec import heap
from fedahp_plugins.codec.batches import (
    Prior,
    read_quantised,
    read_values,
    restore_quantised,
    store_quantised,
    write_quantised,
    write_values,
)
from fedahp_plugins.codec.entropy import Reader, Writer, damaged
from fedahp_plugins.codec.grid import regrid
from fedahp_plugins.codec.layout import Layout, Slot
from fedahp_plugins.codec.model import QuantisedModel
from fedahp_plugins.codec.packing import pack, unpack
from fedahp_plugins.codec.palette import read_palette, write_palette
from fedahp_plugins.codec.start import checksum, draw
from fedahp_plugins.codec.statistics import pairs, precisions, read_statistics, write_statistics
from fedahp_plugins.codec.tensors import Quantised
from fedahp_plugins.errors import MessageError


class LacksStart(MessageError):
    """The reader does not have the starting weights that the writer took it to have."""


class _Base(IntEnum):
    KNOWN = 0
    SENT = 1
    DRAWN = 2
    HELD = 3
    ABSENT = 4
    #: Known, but for positions that a prune had taken.
    GROWN = 5
    #: A running mean or variance, as a difference from the one that the reader holds, or from none.
    CHANGED_STATISTIC, STATISTIC = 6, 7


class Offset(IntEnum):
    NONE = 0
    FROM_HELD = 1
    WHOLE = 2


@dataclass(frozen=True)
class Known:
    """What the writer knows the reader to have."""

    #: The layout of the model that it holds, and that model's parts which are still of use.
    layout: Layout = field(default_factory=lambda: Layout([]))
    bases: Collection[str] = ()
    grid: Mapping[str, Quantised] = field(default_factory=dict)
    #: The tensors of which it has the user's own starting values.
    start: Collection[str] = ()
    #: What the moves build on that it gets beside this stream; or that it gets the walk whole.
    walk: Offset = Offset.WHOLE
    #: The running statistics that it holds.
    statistics: Mapping[str, Tensor] = field(default_factory=dict)


def write_model(new: QuantisedModel, known: Known, coded: bool, hurry: bool = False) -> bytes:
    """Unless `coded`, values travel plain. State that does not travel is written in a `hurry`."""
    writer, layout = Writer(), new.layout

    def offsets(part: Mapping[str, Quantised], held: Mapping[str, Quantised]) -> None:
        names = writer.among(layout, part)
        if hurry:
            return store_quantised(writer, [part[name] for name in names])
        priors = {n: _prior(held[n], known.layout[n], layout[n]) for n in writer.among(names, held)}
        return write_quantised(writer, [part[name] for name in names], [*map(priors.get, names)])

    writer.choice(hurry, 2)
    writer.choice(known.walk, 3)
    _write_bases(writer, new, known, coded, hurry)
    offsets(new.grid, known.grid)
    if known.walk == Offset.WHOLE:
        offsets(new.walk, {})
    return writer.finish()


def read_model(
    body: bytes | memoryview, layout: Layout, held: QuantisedModel, start: Mapping[str, Tensor]
) -> QuantisedModel:
    reader, new = Reader(body), QuantisedModel(layout)

    def offsets(part: Mapping[str, Quantised]) -> Iterator[tuple[str, Quantised]]:
        names = reader.among(layout)
        shapes = [layout[name].real_shape for name in names]
        if hurry:
            return zip(names, restore_quantised(reader, shapes), strict=True)
        priors = {n: _prior(part[n], held.layout[n], layout[n]) for n in reader.among(names)}
        return zip(names, read_quantised(reader, shapes, [*map(priors.get, names)]), strict=True)

    hurry, walk = bool(reader.choice(2)), reader.choice(3)
    _read_bases(reader, new, held, start, keep_codes=hurry and not heap.is_large(layout))
    new.grid.update(offsets(held.grid))
    if walk == Offset.WHOLE:
        new.walk.update(offsets({}))
    elif walk == Offset.FROM_HELD:
        for name, old in held.walk.items():
            new.walk[name] = Quantised(old.step, held.layout[name].move(old.integers, layout[name]))
    return new


def _prior(held: Quantised, old: Slot, slot: Slot) -> Prior:
    return Prior(held.step, lambda step: old.move(regrid(held, step), slot))


def _coding(new: QuantisedModel, slot: Slot, known: Known) -> _Base:
    name, recipe = slot.name, new.recipes.get(slot.name)
    if name not in new.base:
        return _Base.ABSENT
    if name in known.bases and known.layout[name].covers(slot):
        return _Base.KNOWN
    if isinstance(recipe, list):
        return _Base.DRAWN
    if recipe is not None and name in known.start:
        return _Base.HELD
    return _Base.GROWN if name in known.bases else _Base.SENT


def _write_bases(
    writer: Writer, new: QuantisedModel, known: Known, coded: bool, hurry: bool
) -> None:
    codings, values = {name: _coding(new, slot, known) for name, slot in new.layout.items()}, {}
    sent = {name: new.base[name] for name, coding in codings.items() if coding == _Base.SENT}
    statistics, held = precisions(new.layout, sent) if coded and not hurry else {}, {}
    for name in chain(*statistics):
        codings[name] = _Base.STATISTIC
        if name in known.statistics:
            codings[name] = _Base.CHANGED_STATISTIC
            held[name] = known.layout[name].move(known.statistics[name], new.layout[name])
    writer.integers(np.array(list(codings.values())))
    for name, coding in codings.items():
        slot, recipe = new.layout[name], new.recipes.get(name)
        if coding == _Base.DRAWN:
            writer.number(len(packed := pack(recipe, single_floats=True)))
            writer.raw(np.frombuffer(packed, np.uint8), compress=False)
        elif coding == _Base.HELD and isinstance(recipe, int):
            writer.field(recipe, 32)
        elif coding == _Base.GROWN:
            values[name] = new.base[name][_lacking(known.layout[name], slot)]
        elif coding == _Base.SENT:
            values[name] = new.base[name]
    for name in writer.among(values, {n for n, t in values.items() if t.dtype == torch.bfloat16}):
        write_palette(writer, values.pop(name))
    write_values(writer, list(values.values()), coded)
    write_statistics(writer, statistics, sent, held)


def _read_bases(
    reader: Reader,
    new: QuantisedModel,
    held: QuantisedModel,
    start: Mapping[str, Tensor],
    keep_codes: bool,
) -> None:
    layout, bases = new.layout, {}
    shapes: dict[str, tuple[int, ...]] = {}
    statistics, held_statistics = [], {}
    for (name, slot), code in zip(
        layout.items(), reader.integers(len(layout)).tolist(), strict=True
    ):
        if (coding := _Base(code)) in (_Base.KNOWN, _Base.GROWN):
            bases[name] = held.layout[name].move(held.base[name], slot)
            if name in held.recipes:
                new.recipes[name] = held.recipes[name]
            if coding == _Base.GROWN:
                shapes[name] = (int(_lacking(held.layout[name], slot).sum()),)
        elif coding == _Base.SENT:
            shapes[name] = slot.shape
        elif coding in (_Base.STATISTIC, _Base.CHANGED_STATISTIC):
            statistics.append(name)
            if coding == _Base.CHANGED_STATISTIC:
                held_statistics[name] = held.layout[name].move(held.base[name], slot)
        elif coding == _Base.DRAWN:
            if (length := reader.number()) > 64 + 9 * slot.full_shape[0]:
                raise damaged("a recipe is too long")
            recipe = new.recipes[name] = unpack(reader.raw(length, np.dtype("u1")).tobytes())
            bases[name] = slot.unpruned.move(draw(recipe, slot.full_shape), slot)
        elif coding == _Base.HELD:
            wanted = new.recipes[name] = reader.field(32)
            bases[name] = _own(start, slot, wanted)
    values = {
        name: read_palette(reader, shapes.pop(name), keep_codes) for name in reader.among(shapes)
    }
    dtypes = [layout[name].work_dtype for name in shapes]
    values |= zip(shapes, read_values(reader, list(shapes.values()), dtypes), strict=True)
    values.update(read_statistics(reader, layout, pairs(layout, statistics), held_statistics))
    for name, slot in layout.items():
        if name in bases and name in values:
            lacking, part = _lacking(held.layout[name], slot), values[name]
            new.base[name] = bases[name].to(part.dtype).masked_scatter(lacking, part)
        elif name in bases or name in values:
            new.base[name] = bases[name] if name in bases else values[name]


def _own(start: Mapping[str, Tensor], slot: Slot, wanted: int) -> Tensor:
    name = slot.name
    if name not in start or checksum(name, start[name]) != wanted:
        raise LacksStart(
            f"The download builds on starting weights, but this client's '{name}' is absent "
            "or differs. Skip it: the next one brings them. To save those bytes, give the "
            "client the server's own, as Client(start=weights)."
        )
    return slot.unpruned.move(start[name].to("cpu", slot.start_dtype, copy=True), slot)


def _lacking(old: Slot, slot: Slot) -> Tensor:
    return ~old.move(torch.ones(old.shape, dtype=torch.bool), slot)
