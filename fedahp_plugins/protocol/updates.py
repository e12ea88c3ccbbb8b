"""The body of an upload: one client's change to each tensor. Plugins' tensors travel likewise."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from fedahp_plugins.codec.entropy import Reader, Writer
from fedahp_plugins.codec.layout import Layout, Slot, Tensors, real
from fedahp_plugins.codec.lazy import peek
from fedahp_plugins.codec.rotated import Rotations, read_rotated, write_rotated
from fedahp_plugins.codec.subspace import Subspace, read_subspace
from fedahp_plugins.codec.tensors import (
    reach,
    read_exact,
    read_quantised,
    round_buffer,
    write_exact,
    write_quantised,
)
from fedahp_plugins.errors import MessageError, PluginError
from fedahp_plugins.protocol.frame import reading
from fedahp_plugins.values import Update


class _Coding(IntEnum):
    ROTATED = 0
    EXACT = 1
    QUANTISED = 2
    PROJECTED = 3


class Projected(NamedTuple):
    """A delta that came as coordinates."""

    subspace: Subspace
    coordinates: Tensor


def write_update(update: Update, received: Mapping[str, Tensor], run_seed: int) -> bytes:
    layout, writer, rotations = update.layout, Writer(), Rotations(update.seed)
    slots = _write_names(writer, layout, update.deltas)
    for slot in slots:
        name = slot.name
        delta, mask = peek(update.deltas, name), update.masks.get(name)
        if name in update.quantised:
            writer.choice(_Coding.QUANTISED, 4)
            write_quantised(writer, update.quantised[name])
        elif name in update.widths and mask is None:
            subspace = Subspace.of(slot, update.widths[name], run_seed, update.round)
            writer.choice(_Coding.PROJECTED, 4)
            writer.number(subspace.width)
            coordinates = subspace.project(real(delta))
            write_rotated(writer, coordinates[None], None, update.noise[name], rotations)
        else:
            _write_dense(writer, delta, mask, update.noise.get(name), rotations)
    for slot in layout.with_role("buffer", "exact"):
        value = update.buffers[slot.name].cpu()
        changed = not torch.equal(value, peek(received, slot.name))
        writer.choice(changed, 2)
        if changed:
            lossy = bool(update.noise) and slot.role == "buffer"
            write_exact(writer, round_buffer(value) if lossy else value, compress=lossy)
    return writer.finish()


def read_update(
    body: memoryview,
    layout: Layout,
    masks: Tensors,
    received: Mapping[str, Tensor],
    seeds: tuple[int, int, int],
) -> tuple[list[str], Iterator[tuple[str, Tensor | Projected]]]:
    """The names of the deltas, and one at a time: those deltas, then the buffers' new values.

    `seeds` are the upload's own, the run's, and the round's number.
    """
    with reading():
        reader, rotations = Reader(body), Rotations(seeds[0])
        slots = _read_names(reader, layout)

    def entries() -> Iterator[tuple[str, Tensor | Projected]]:
        with reading():
            for slot in slots:
                yield slot.name, _read_delta(reader, slot, masks.get(slot.name), rotations, seeds)
            for slot in layout.with_role("buffer", "exact"):
                if reader.choice(2):
                    yield slot.name, _usable(slot, read_exact(reader, slot.work_dtype, slot.shape))
                else:
                    yield slot.name, peek(received, slot.name)

    return [slot.name for slot in slots], entries()


def write_tensors(tensors: Tensors, layout: Layout, noise: Mapping[str, float], seed: int) -> bytes:
    """A plugin's tensors, each named and shaped as a weight."""
    for name, tensor in tensors.items():
        if name not in layout or not layout[name].is_weight or tensor.shape != layout[name].shape:
            raise PluginError(
                f"A plugin's tensor '{name}' has the name or shape of no weight, so it cannot be "
                "coded. Send other data in the settings or the notes."
            )
    writer, rotations = Writer(), Rotations(seed)
    for slot in _write_names(writer, layout, tensors):
        tensor = peek(tensors, slot.name).to(slot.sum_dtype)
        _write_dense(writer, tensor, None, noise.get(slot.name), rotations)
    return writer.finish()


def read_tensors(data: bytes, layout: Layout, seed: int) -> Tensors:
    with reading():
        reader, rotations = Reader(data), Rotations(seed)
        return {
            slot.name: _read_dense(reader, reader.choice(4), slot, None, rotations)
            for slot in _read_names(reader, layout)
        }


def _write_names(writer: Writer, layout: Layout, tensors: Tensors) -> list[Slot]:
    slots = layout.with_role("trained", "frozen")
    writer.flags(torch.tensor([slot.name in tensors for slot in slots], dtype=torch.bool).numpy())
    return [slot for slot in slots if slot.name in tensors]


def _read_names(reader: Reader, layout: Layout) -> list[Slot]:
    slots = layout.with_role("trained", "frozen")
    return [slot for slot, sent in zip(slots, reader.flags(len(slots)), strict=True) if sent]


def _write_dense(
    writer: Writer, delta: Tensor, mask: Tensor | None, noise: float | None, rotations: Rotations
) -> None:
    if noise is None or not delta.numel():
        writer.choice(_Coding.EXACT, 4)
        write_exact(writer, delta if mask is None else delta.cpu()[mask], compress=False)
    else:
        writer.choice(_Coding.ROTATED, 4)
        write_rotated(writer, real(delta), _real_mask(mask, delta.dtype), noise, rotations)


def _read_delta(
    reader: Reader,
    slot: Slot,
    mask: Tensor | None,
    rotations: Rotations,
    seeds: tuple[int, int, int],
) -> Tensor | Projected:
    coding = reader.choice(4)
    if coding != _Coding.PROJECTED:
        return _read_dense(reader, coding, slot, mask, rotations)
    subspace = read_subspace(reader, slot, *seeds[1:])
    coordinates = read_rotated(reader, (1, subspace.width), None, rotations)[0]
    return Projected(subspace, _usable(slot, coordinates))


def _read_dense(
    reader: Reader, coding: int, slot: Slot, mask: Tensor | None, rotations: Rotations
) -> Tensor:
    if coding == _Coding.ROTATED:
        places = _real_mask(mask, slot.dtype)
        delta = slot.from_real(read_rotated(reader, slot.real_shape, places, rotations))
    elif coding == _Coding.QUANTISED:
        delta = slot.from_real(read_quantised(reader, slot.real_shape).values(slot.real_dtype))
        delta = delta if mask is None else delta * mask
    elif mask is None:
        delta = read_exact(reader, slot.sum_dtype, slot.shape)
    else:
        delta = torch.zeros(slot.shape, dtype=slot.sum_dtype)
        delta[mask] = read_exact(reader, slot.sum_dtype, (int(mask.sum()),))
    return _usable(slot, delta)


def _real_mask(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return torch.stack([mask, mask], -1) if mask is not None and dtype.is_complex else mask


def _usable(slot: Slot, tensor: Tensor) -> Tensor:
    # The bound leaves room for squares, so that no later sum overflows.
    if slot.role != "exact" and not reach(real(tensor)) <= min(torch.finfo(slot.dtype).max, 1e18):
        raise MessageError(
            f"The update of '{slot.name}' holds NaN, infinity or absurd values, so this "
            "client's training diverged. Lower its learning rate, or check its data."
        )
    return tensor
