"""The body of an upload: one client's change to each tensor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from enum import IntEnum

import torch
from torch import Tensor

from fedahp_plugins.codec.entropy import Reader, Writer
from fedahp_plugins.codec.layout import Layout, Slot, Tensors
from fedahp_plugins.codec.lazy import peek
from fedahp_plugins.codec.rotated import Rotations, read_rotated, write_rotated
from fedahp_plugins.codec.tensors import (
    reach,
    read_exact,
    read_quantised,
    round_buffer,
    write_exact,
    write_quantised,
)
from fedahp_plugins.errors import MessageError
from fedahp_plugins.protocol.frame import reading
from fedahp_plugins.values import Update


class _Coding(IntEnum):
    UNCHANGED = 0
    EXACT = 1
    QUANTISED = 2
    ROTATED = 3


def write_update(update: Update, received: Mapping[str, Tensor], seed: int) -> bytes:
    writer, rotations = Writer(), Rotations(seed)
    for slot in update.layout.with_role("trained"):
        delta, mask = peek(update.deltas, slot.name), update.masks.get(slot.name)
        if not slot.size:
            writer.choice(_Coding.UNCHANGED, 4)
        elif slot.name in update.quantised:
            writer.choice(_Coding.QUANTISED, 4)
            write_quantised(writer, update.quantised[slot.name])
        elif slot.name in update.noise:
            writer.choice(_Coding.ROTATED, 4)
            write_rotated(writer, delta, mask, update.noise[slot.name], rotations)
        else:
            writer.choice(_Coding.EXACT, 4)
            write_exact(writer, delta if mask is None else delta.cpu()[mask], compress=False)
    for slot in update.layout.with_role("buffer", "exact"):
        value = update.buffers[slot.name].cpu()
        changed = not torch.equal(value, received[slot.name])
        writer.choice(changed, 2)
        if changed:
            lossy = bool(update.noise) and slot.role == "buffer"
            write_exact(writer, round_buffer(value) if lossy else value, compress=lossy)
    return writer.finish()


def read_update(
    body: memoryview, layout: Layout, masks: Tensors, received: Mapping[str, Tensor], seed: int
) -> Iterator[tuple[str, Tensor]]:
    """One at a time: the deltas, zero outside their masks, then the buffers' new values."""
    with reading():
        reader, rotations = Reader(body), Rotations(seed)
        for slot in layout.with_role("trained"):
            mask = masks.get(slot.name)
            yield slot.name, _usable(slot, _read_delta(reader, slot, mask, rotations))
        for slot in layout.with_role("buffer", "exact"):
            if reader.choice(2):
                yield slot.name, _usable(slot, read_exact(reader, slot.work_dtype, slot.shape))
            else:
                yield slot.name, received[slot.name]


def _read_delta(reader: Reader, slot: Slot, mask: Tensor | None, rotations: Rotations) -> Tensor:
    coding = reader.choice(4)
    if coding == _Coding.ROTATED:
        return read_rotated(reader, slot.shape, mask, rotations).to(slot.work_dtype)
    if coding == _Coding.QUANTISED:
        values = read_quantised(reader, slot.shape).values(slot.work_dtype)
        return values if mask is None else values * mask
    if coding == _Coding.EXACT and mask is None:
        return read_exact(reader, slot.work_dtype, slot.shape)
    delta = torch.zeros(slot.shape, dtype=slot.work_dtype)
    if coding == _Coding.EXACT and mask is not None:
        delta[mask] = read_exact(reader, slot.work_dtype, (int(mask.sum()),))
    return delta


def _usable(slot: Slot, tensor: Tensor) -> Tensor:
    # The bound leaves room for squares, so that no later sum overflows.
    if slot.role != "exact" and not reach(tensor) <= min(torch.finfo(slot.dtype).max, 1e18):
        raise MessageError(
            f"The update of '{slot.name}' holds NaN, infinity or absurd values, so this "
            "client's training diverged. Lower its learning rate, or check its data."
        )
    return tensor
