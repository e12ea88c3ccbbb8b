"""A bfloat16 tensor with few distinct values, losslessly: the values, then which is where."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fedahp_plugins.codec.entropy import Reader, Writer, damaged
from fedahp_plugins.codec.packing import from_bits, to_bits
from fedahp_plugins.codec.tensors import IN_CACHE

_codes = WeakTensorKeyDictionary()


def write_palette(writer: Writer, tensor: Tensor) -> None:
    writer.blob(_codes.get(tensor) or _code(tensor))


def read_palette(reader: Reader, shape: tuple[int, ...], keep_code: bool) -> Tensor:
    """For state that is soon stored again, `keep_code` trades a byte an entry for that time."""
    reader = Reader(code := reader.blob())
    if (count := reader.number()) > 1 << 16:
        raise damaged("a palette is too long")
    palette = reader.raw(count, np.dtype("<i2"))
    indices = reader.raw(math.prod(shape), np.dtype("u1" if count <= 256 else "<u2"))
    tensor = from_bits(_looked_up(palette, indices), torch.bfloat16, shape)
    if keep_code:
        _codes[tensor] = bytes(code)
    return tensor


def _code(tensor: Tensor) -> bytes:
    bits, writer = to_bits(tensor).view(np.uint16), Writer()
    present = np.zeros(1 << 16, bool)
    present[bits] = True
    palette = np.flatnonzero(present)
    lookup = np.zeros(1 << 16, np.uint8 if len(palette) <= 256 else np.uint16)
    lookup[palette] = np.arange(len(palette))
    writer.number(len(palette))
    writer.raw(palette.astype("<u2"))
    writer.raw(_looked_up(lookup, bits))
    return writer.finish()


def _looked_up(table: NDArray[Any], indices: NDArray[Any]) -> NDArray[Any]:
    """In parts, since numpy first widens the indices to eight bytes."""
    if len(indices) and indices.max() >= len(table):
        raise damaged("a value is not in its palette")
    values = np.empty(len(indices), table.dtype)
    for start in range(0, len(indices), IN_CACHE):
        part = slice(start, start + IN_CACHE)
        table.take(indices[part], out=values[part], mode="clip")
    return values
