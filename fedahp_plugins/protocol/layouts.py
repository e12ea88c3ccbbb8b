"""A layout on the wire: names and shapes, and apart from them which positions are left."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, get_args

import numpy as np
import zstandard

from fedahp_plugins.codec.difference import LacksStart
from fedahp_plugins.codec.entropy import damaged, inflate
from fedahp_plugins.codec.layout import Layout, Role, Selection, Slot
from fedahp_plugins.codec.packing import DTYPES, dtype_name, pack, unpack

#: A message that describes a model has at least a byte for this many entries (it is padded if
#: need be), so that a small one cannot make its reader allocate much.
ENTRIES_PER_BYTE = 256
_MAX_DESCRIPTION = 1 << 26


def entries(layout: Layout) -> int:
    shapes = [slot.full_shape for slot in layout.values()]
    return sum(math.prod(max(size, 1) for size in shape) for shape in shapes)


def padded(body: bytes, layout: Layout, held: Collection[str] = ()) -> bytes:
    """What the reader has of its own, `held`, need not be paid for."""
    new = Layout([slot for slot in layout.values() if slot.name not in held])
    return body.ljust(entries(new) // ENTRIES_PER_BYTE, b"\0")


def describe(layout: Layout) -> list[list[Any]]:
    return [[s.name, s.full_shape, dtype_name(s.dtype), s.role, s.aliases] for s in layout.values()]


def pack_names(layout: Layout) -> bytes:
    return _deflate(describe(layout))


def unpack_names(data: bytes, message_length: int, own_entries: int = 0) -> Layout:
    slots = []
    for name, shape, dtype, role, aliases in unpack(inflate(data, _MAX_DESCRIPTION)):
        sound = all(isinstance(size, int) and size >= 0 for size in shape) and len(shape) < 64
        if not (sound and role in get_args(Role) and all(type(n) is str for n in [name, *aliases])):
            raise damaged("it describes an impossible tensor")
        slots.append(Slot(name, tuple(shape), DTYPES[dtype], role, tuple(aliases)))
    layout = Layout(slots)
    if entries(layout) > ENTRIES_PER_BYTE * message_length + own_entries:
        raise LacksStart(
            "The message describes a model too large for its own length, so it is damaged, or "
            "builds on starting weights that this client lacks. Skip it: the next one brings them."
        )
    return layout


def pack_selection(layout: Layout) -> bytes:
    """Equal layouts of one model give equal bytes, so these also serve as a key."""
    cuts = [
        [index, dim, np.packbits(kept).tobytes()]
        for index, slot in enumerate(layout.values())
        for dim, kept in sorted(slot.kept.items())
        if not kept.all()
    ]
    return _deflate(cuts) if cuts else b""


def unpack_selection(data: bytes, layout: Layout) -> Layout:
    slots = list(layout.values())
    selection: Selection = {}
    for index, dim, bits in unpack(inflate(data, _MAX_DESCRIPTION)) if data else ():
        size = slots[index].full_shape[dim]
        kept = np.unpackbits(np.frombuffer(bits, np.uint8), count=size).astype(bool)
        selection.setdefault(slots[index].name, {})[dim] = kept
    return layout.select(selection)


def pack_local(selection: Selection) -> bytes:
    """A selection of tensors that are in no layout, since they stay on clients."""
    cuts = [
        [name, dim, len(kept), np.packbits(kept).tobytes()]
        for name, dims in selection.items()
        for dim, kept in dims.items()
    ]
    return _deflate(cuts) if cuts else b""


def unpack_local(data: bytes) -> Selection:
    selection: Selection = {}
    for name, dim, size, bits in unpack(inflate(data, _MAX_DESCRIPTION)) if data else ():
        kept = np.unpackbits(np.frombuffer(bits, np.uint8))[:size].astype(bool)
        selection.setdefault(name, {})[dim] = kept
    return selection


def _deflate(value: Any) -> bytes:
    return zstandard.compress(pack(value), 9)
