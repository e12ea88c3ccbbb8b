"""What a reader lacks of a quantised model, in one stream."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedahp_plugins.codec.entropy import Reader, Writer, damaged
from fedahp_plugins.codec.grid import regrid
from fedahp_plugins.codec.layout import Layout, Slot
from fedahp_plugins.codec.model import QuantisedModel
from fedahp_plugins.codec.packing import pack, unpack
from fedahp_plugins.codec.start import checksum, draw
from fedahp_plugins.codec.tensors import (
    Quantised,
    read_exact,
    read_palette,
    read_quantised,
    write_exact,
    write_palette,
    write_quantised,
)
from fedahp_plugins.errors import MessageError


class LacksStart(MessageError):
    """The reader does not have the starting weights that the writer took it to have."""


class _Base(IntEnum):
    KNOWN = 0
    SENT = 1
    DRAWN = 2
    HELD = 3
    ABSENT = 4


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


def write_model(new: QuantisedModel, known: Known, coded: bool, hurry: bool = False) -> bytes:
    """Unless `coded`, values travel plain."""
    writer = Writer(hurry)
    writer.choice(known.walk, 3)
    for name, slot in new.layout.items():
        _write_base(writer, new, slot, known, coded)
        if name not in new.grid:
            writer.choice(Offset.NONE, 3)
        elif name in known.grid:
            writer.choice(Offset.FROM_HELD, 3)
            guess = partial(_guess, known.grid[name], known.layout[name], slot)
            write_quantised(writer, new.grid[name], guess)
        else:
            writer.choice(Offset.WHOLE, 3)
            write_quantised(writer, new.grid[name])
        if known.walk == Offset.WHOLE:
            writer.choice(name in new.walk, 2)
            if name in new.walk:
                write_quantised(writer, new.walk[name])
    return writer.finish()


def read_model(
    body: bytes | memoryview, layout: Layout, held: QuantisedModel, start: Mapping[str, Tensor]
) -> QuantisedModel:
    reader, new = Reader(body), QuantisedModel(layout)
    walk = reader.choice(3)
    for name, slot in layout.items():
        _read_base(reader, new, slot, held, start)
        if (grid := reader.choice(3)) == Offset.FROM_HELD:
            guess = partial(_guess, held.grid[name], held.layout[name], slot)
            new.grid[name] = read_quantised(reader, slot.real_shape, guess)
        elif grid == Offset.WHOLE:
            new.grid[name] = read_quantised(reader, slot.real_shape)
        if walk == Offset.WHOLE and reader.choice(2):
            new.walk[name] = read_quantised(reader, slot.real_shape)
        elif walk == Offset.FROM_HELD and name in held.walk:
            old = held.walk[name]
            new.walk[name] = Quantised(old.step, held.layout[name].move(old.integers, slot))
    return new


def _guess(held: Quantised, old: Slot, slot: Slot, step: float) -> Tensor:
    return old.move(regrid(held, step), slot)


def _write_base(writer: Writer, new: QuantisedModel, slot: Slot, known: Known, coded: bool) -> None:
    name, recipe = slot.name, new.recipes.get(slot.name)
    if name not in new.base:
        writer.choice(_Base.ABSENT, 5)
    elif name in known.bases and known.layout[name].covers(slot):
        writer.choice(_Base.KNOWN, 5)
    elif isinstance(recipe, list):
        writer.choice(_Base.DRAWN, 5)
        writer.number(len(packed := pack(recipe, single_floats=True)))
        writer.raw(np.frombuffer(packed, np.uint8), compress=False)
    elif recipe is not None and name in known.start:
        writer.choice(_Base.HELD, 5)
        writer.field(recipe, 32)
    elif name in known.bases:
        writer.choice(_Base.KNOWN, 5)
        _write_values(writer, new.base[name][_lacking(known.layout[name], slot)], coded)
    else:
        writer.choice(_Base.SENT, 5)
        _write_values(writer, new.base[name], coded)


def _read_base(
    reader: Reader,
    new: QuantisedModel,
    slot: Slot,
    held: QuantisedModel,
    start: Mapping[str, Tensor],
) -> None:
    name, coding = slot.name, reader.choice(5)
    if coding == _Base.KNOWN:
        old = held.layout[name]
        new.base[name] = old.move(held.base[name], slot)
        if name in held.recipes:
            new.recipes[name] = held.recipes[name]
        if not old.covers(slot):
            lacking = _lacking(old, slot)
            part = _read_values(reader, slot, (int(lacking.sum()),))
            new.base[name] = new.base[name].to(part.dtype).masked_scatter(lacking, part)
    elif coding == _Base.SENT:
        new.base[name] = _read_values(reader, slot, slot.shape)
    elif coding == _Base.DRAWN:
        if (length := reader.number()) > 64 + 9 * slot.full_shape[0]:
            raise damaged("a recipe is too long")
        recipe = new.recipes[name] = unpack(reader.raw(length, np.dtype("u1")).tobytes())
        new.base[name] = slot.unpruned.move(draw(recipe, slot.full_shape), slot)
    elif coding == _Base.HELD:
        wanted = new.recipes[name] = reader.field(32)
        if name not in start or checksum(name, start[name]) != wanted:
            raise LacksStart(
                f"The download builds on starting weights, but this client's '{name}' is absent "
                "or differs. Skip it: the next one brings them. To save those bytes, give the "
                "client the server's own, as Client(start=weights)."
            )
        own = start[name].to("cpu", slot.work_dtype, copy=True)
        new.base[name] = slot.unpruned.move(own, slot)


def _lacking(old: Slot, slot: Slot) -> Tensor:
    return ~old.move(torch.ones(old.shape, dtype=torch.bool), slot)


def _write_values(writer: Writer, tensor: Tensor, compress: bool) -> None:
    writer.choice(tensor.dtype == torch.bfloat16, 2)
    if tensor.dtype == torch.bfloat16:
        write_palette(writer, tensor)
    else:
        write_exact(writer, tensor, compress)


def _read_values(reader: Reader, slot: Slot, shape: tuple[int, ...]) -> Tensor:
    if reader.choice(2):
        return read_palette(reader, shape)
    return read_exact(reader, slot.work_dtype, shape)
