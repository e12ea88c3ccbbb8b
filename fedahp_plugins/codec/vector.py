"""An update as one vector, which a host can clip, noise or mask, and add up without reading it.

The download dictates its layout, so its length says nothing of the client. It is linear in the
update: each tensor gives its coordinates in the round's subspace, or else all of its entries.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedahp_plugins.codec.layout import Layout, Slot, real
from fedahp_plugins.codec.subspace import Subspace
from fedahp_plugins.errors import MessageError

Vector = NDArray[np.float64]
#: The plugin whose settings in a download are a `Plan`.
SUMMED = "summed"
_BLOCK, _LEVELS = 256, 127
#: Leaves room for squares in single precision.
MAX_ENTRY = 1e12


class Plan(NamedTuple):
    #: Whether noise will be added, which an integer or a mask cannot bear. They then stay as is.
    noised: bool
    #: By a tensor's position in the layout, if it is in a subspace: the dimension of that.
    widths: Mapping[int, int]


@dataclass(frozen=True)
class Part:
    slot: Slot
    subspace: Subspace | None

    @property
    def length(self) -> int:
        return self.subspace.width if self.subspace else math.prod(self.slot.real_shape)

    def change(self, values: Tensor) -> Tensor:
        """The tensor's change that this part of a vector stands for."""
        return self.slot.from_real(self.subspace.spread(values) if self.subspace else values)


class VectorLayout:
    def __init__(self, layout: Layout, plan: Plan, run_seed: int, round_number: int) -> None:
        self.noised = plan.noised
        self.parts: list[Part] = []
        for index, slot in enumerate(layout.values()):
            if slot.role == "frozen" or (slot.role == "exact" and plan.noised):
                continue
            width = min(plan.widths.get(index, 0), math.prod(slot.real_shape))
            subspace = Subspace.of(slot, width, run_seed, round_number) if width > 0 else None
            self.parts.append(Part(slot, subspace))
        self.length = sum(part.length for part in self.parts)

    def pack(self, changes: Mapping[str, Tensor]) -> Vector:
        pieces = [np.zeros(0)]
        for part in self.parts:
            flat = real(changes[part.slot.name]).reshape(-1)
            flat = part.subspace.project(flat) if part.subspace else flat
            pieces.append(flat.double().cpu().numpy())
        return np.concatenate(pieces)

    def split(self, vector: Vector) -> Iterator[tuple[Part, Tensor]]:
        pieces = torch.from_numpy(vector).split([part.length for part in self.parts])
        for part, values in zip(self.parts, pieces, strict=True):
            yield part, values.to(part.slot.real_dtype)

    def checked(self, vector: Any) -> Vector:
        vector = np.array(vector)
        if vector.shape != (self.length,) or vector.dtype.kind != "f":
            raise MessageError(
                f"This round's vectors have {self.length} floats, but this has shape "
                f"{vector.shape} and type {vector.dtype}. Give the mean of this round's vectors; "
                "FixedPoint.decode makes it from a sum of integers."
            )
        if not is_usable(vector):
            raise MessageError("The vector holds NaN, infinity or absurd values, and was dropped.")
        return vector.astype(np.float64, copy=False)  # type: ignore[no-any-return]


def is_usable(vector: Vector) -> bool:
    return bool(np.abs(vector).max(initial=0) <= MAX_ENTRY)


def clipped(vector: Vector, norm: float | None) -> Vector:
    """A projection keeps lengths only on average, so a bound must be put on its result."""
    length = float(np.linalg.norm(vector))
    return vector if norm is None or length <= norm else vector * (norm / length)


def write_vector(vector: Vector) -> bytes:
    """A byte for each entry, whatever they are. Each block of them keeps its length."""
    blocks = np.pad(vector, (0, -len(vector) % _BLOCK)).reshape(-1, _BLOCK)
    peaks = np.abs(blocks).max(1, keepdims=True)
    integers = np.rint(blocks / np.where(peaks > 0, peaks, 1) * _LEVELS)
    steps = np.linalg.norm(blocks, axis=1) / np.linalg.norm(integers, axis=1).clip(1)
    return bytes(steps.astype("<f4").tobytes() + integers.astype("i1").tobytes()[: len(vector)])


def read_vector(data: bytes, length: int) -> Vector:
    count = -(-length // _BLOCK)
    if len(data) != 4 * count + length:
        raise MessageError("The upload is not as long as this round's vectors, and was dropped.")
    steps = np.frombuffer(data, "<f4", count).astype(np.float64)
    with np.errstate(invalid="ignore"):
        vector: Vector = steps.repeat(_BLOCK)[:length] * np.frombuffer(data, "i1", -1, 4 * count)
    return vector
