"""The body of an upload: one client's change to each tensor. Plugins' tensors travel likewise."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from enum import IntEnum
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from fedahp_plugins.codec import heap
from fedahp_plugins.codec.batches import read_quantised, read_values, write_quantised, write_values
from fedahp_plugins.codec.entropy import Reader, Writer
from fedahp_plugins.codec.layout import Layout, Role, Slot, Tensors, as_type, real
from fedahp_plugins.codec.lazy import peek
from fedahp_plugins.codec.pool import can_pool, read_pool, write_pool
from fedahp_plugins.codec.rotated import Rotations, read_rotated, write_rotated
from fedahp_plugins.codec.statistics import (
    pairs,
    precisions,
    read_statistics,
    round_statistics,
    write_statistics,
)
from fedahp_plugins.codec.subspace import Subspace, read_subspace
from fedahp_plugins.codec.tensors import (
    MAX_VALUE,
    SMALL,
    Quantised,
    reach,
    read_exact,
    round_buffer,
    write_exact,
)
from fedahp_plugins.errors import MessageError, PluginError
from fedahp_plugins.protocol.frame import reading
from fedahp_plugins.values import Update


class _Coding(IntEnum):
    ROTATED = 0
    EXACT = 1
    QUANTISED = 2


class Projected(NamedTuple):
    """A delta that came as coordinates."""

    subspace: Subspace
    coordinates: Tensor


def write_update(update: Update, received: Mapping[str, Tensor], run_seed: int) -> bytes:
    layout, writer = update.layout, Writer()
    subspaces = {
        name: Subspace.of(layout[name], width, run_seed, update.round)
        for name, width in update.widths.items()
        if name not in update.masks and name not in update.quantised
    }
    parts = update.noise, update.masks, update.quantised, subspaces
    _write_deltas(writer, layout, update.deltas, Rotations(update.seed), *parts)
    for role, slots in _buffers(layout):
        values = {name: update.buffers[name].cpu() for name in slots}
        changed = {n for n, value in values.items() if not torch.equal(value, peek(received, n))}
        sent = {name: values[name] for name in writer.among(slots, changed)}
        coded = role == "buffer" and bool(update.noise)
        rounded = round_statistics(layout, sent, received) if coded else {}
        statistics = precisions(layout, rounded)
        for name in writer.among(sent, {*chain(*statistics)}):
            del sent[name]
        write_statistics(writer, statistics, rounded, received)
        if coded:
            write_values(writer, list(sent.values()), rounded=round_buffer)
        else:
            write_values(writer, list(sent.values()), compress=False)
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
        reader = Reader(body)
        names = reader.among(_weights(layout))

    def entries() -> Iterator[tuple[str, Tensor | Projected]]:
        with reading():
            yield from _read_deltas(reader, layout, names, masks, seeds)
            for _, slots in _buffers(layout):
                changed = reader.among(slots)
                statistics = pairs(layout, reader.among(changed))
                new = dict(read_statistics(reader, layout, statistics, received))
                sent = [slots[name] for name in changed if name not in new]
                values = read_values(reader, [s.shape for s in sent], [s.work_dtype for s in sent])
                new.update(zip((slot.name for slot in sent), values, strict=True))
                new = {name: _usable(slots[name], value) for name, value in new.items()}
                yield from ((n, new[n] if n in new else peek(received, n)) for n in slots)

    return names, entries()


def write_sets(
    sets: Mapping[str, Tensors], layout: Layout, noise: Mapping[str, float], seed: int
) -> dict[str, bytes]:
    """Plugins' sets of tensors. Each tensor is named and shaped as a weight."""
    return {n: _write_set(sets[n], layout, noise, own) for own, n in enumerate(sets, seed)}


def read_sets(sets: Mapping[str, bytes], layout: Layout, seed: int) -> dict[str, Tensors]:
    return {name: _read_set(sets[name], layout, own) for own, name in enumerate(sets, seed)}


def _write_set(tensors: Tensors, layout: Layout, noise: Mapping[str, float], seed: int) -> bytes:
    for name, tensor in tensors.items():
        if name not in layout or not layout[name].is_weight or tensor.shape != layout[name].shape:
            raise PluginError(
                f"A plugin's tensor '{name}' has the name or shape of no weight, so it cannot be "
                "coded. Send other data in the settings or the notes."
            )
    writer = Writer()
    _write_deltas(writer, layout, tensors, Rotations(seed), noise, {}, {}, {})
    return writer.finish()


def _read_set(data: bytes, layout: Layout, seed: int) -> Tensors:
    with reading():
        reader = Reader(data)
        found = _read_deltas(reader, layout, reader.among(_weights(layout)), {}, (seed, 0, 0))
        return {name: tensor for name, tensor in found if isinstance(tensor, Tensor)}


def _weights(layout: Layout) -> list[str]:
    return [slot.name for slot in layout.with_role("trained", "frozen")]


def _buffers(layout: Layout) -> list[tuple[Role, dict[str, Slot]]]:
    roles: list[Role] = ["buffer", "exact"]
    return [(role, {slot.name: slot for slot in layout.with_role(role)}) for role in roles]


def _write_deltas(
    writer: Writer,
    layout: Layout,
    deltas: Tensors,
    rotations: Rotations,
    noise: Mapping[str, float],
    masks: Tensors,
    quantised: Mapping[str, Quantised],
    subspaces: Mapping[str, Subspace],
) -> None:
    """Which there are, their subspaces, the small ones together, and then each of the others."""
    names, pool = writer.among(_weights(layout), deltas), {}
    for name in writer.among(names, subspaces):
        writer.number(subspaces[name].width)

    def delta(name: str) -> Tensor:
        return as_type(peek(deltas, name), layout[name].sum_dtype)

    def values(name: str) -> Tensor:
        whole = real(delta(name))
        return subspaces[name].project(whole) if name in subspaces else whole

    for name in names:
        size = subspaces[name].width if name in subspaces else layout[name].size
        whole = name in noise and name not in masks and name not in quantised
        if whole and size <= SMALL and can_pool(tensor := values(name)):
            pool[name] = tensor
    write_pool(writer, [*pool.values()], [noise[n] for n in writer.among(names, pool)], rotations)
    for name in heap.trimming([name for name in names if name not in pool], layout):
        mask = masks.get(name)
        if name in subspaces:
            write_rotated(writer, values(name)[None], None, noise[name], rotations)
        elif name in quantised:
            writer.choice(_Coding.QUANTISED, 3)
            write_quantised(writer, [quantised[name]])
        elif name in noise and layout[name].size:
            writer.choice(_Coding.ROTATED, 3)
            places = _real_mask(mask, layout[name].dtype)
            write_rotated(writer, values(name), places, noise[name], rotations)
        else:
            writer.choice(_Coding.EXACT, 3)
            exact = delta(name) if mask is None else delta(name).cpu()[mask]
            write_exact(writer, exact, compress=False)


def _read_deltas(
    reader: Reader, layout: Layout, names: list[str], masks: Tensors, seeds: tuple[int, int, int]
) -> Iterator[tuple[str, Tensor | Projected]]:
    rotations = Rotations(seeds[0])
    subspaces = {n: read_subspace(reader, layout[n], *seeds[1:]) for n in reader.among(names)}
    sizes = {
        name: subspaces[name].width if name in subspaces else math.prod(layout[name].real_shape)
        for name in reader.among(names)
    }
    pool = dict(zip(sizes, read_pool(reader, list(sizes.values()), rotations), strict=True))
    for name in names:
        slot, pooled = layout[name], pool.get(name)
        if subspace := subspaces.get(name):
            if pooled is None:
                pooled = read_rotated(reader, (1, subspace.width), None, rotations)[0]
            yield name, Projected(subspace, _usable(slot, pooled))
        elif pooled is not None:
            yield name, _usable(slot, slot.from_real(pooled))
        else:
            yield name, _usable(slot, _read_dense(reader, slot, masks.get(name), rotations))


def _read_dense(reader: Reader, slot: Slot, mask: Tensor | None, rotations: Rotations) -> Tensor:
    coding = reader.choice(3)
    if coding == _Coding.ROTATED:
        places = _real_mask(mask, slot.dtype)
        return slot.from_real(read_rotated(reader, slot.real_shape, places, rotations))
    if coding == _Coding.QUANTISED:
        delta = slot.from_real(read_quantised(reader, [slot.real_shape])[0].values(slot.real_dtype))
        return delta if mask is None else delta * mask
    if mask is None:
        return read_exact(reader, slot.sum_dtype, slot.shape)
    delta = torch.zeros(slot.shape, dtype=slot.sum_dtype)
    delta[mask] = read_exact(reader, slot.sum_dtype, (int(mask.sum()),))
    return delta


def _real_mask(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return torch.stack([mask, mask], -1) if mask is not None and dtype.is_complex else mask


def _usable(slot: Slot, tensor: Tensor) -> Tensor:
    if slot.role != "exact" and not reach(real(tensor)) <= min(
        torch.finfo(slot.dtype).max, MAX_VALUE
    ):
        raise MessageError(
            f"The update of '{slot.name}' holds NaN, infinity or absurd values, so this "
            "client's training diverged. Lower its learning rate, or check its data."
        )
    return tensor
