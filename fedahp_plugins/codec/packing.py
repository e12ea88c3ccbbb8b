"""Plain data with tensors in it, as MessagePack: headers, plugins' notes and saved state."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import cache
from typing import Any, BinaryIO

import msgpack
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedahp_plugins.codec.layout import real

DTYPES = {
    name: getattr(torch, name)
    for name in (
        *("float32", "float64", "float16", "bfloat16", "complex64", "complex128", "bool"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
}
#: numpy has no bfloat16, and a bool must not hold a stray bit, so tensors travel as integers.
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_TENSOR = 1
#: MessagePack's markers for bytes and extensions of 64 KB and more.
_LONG, _LONG_BYTES, _LONG_EXTENSION = 1 << 16, 0xC6, 0xC9


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_bits(tensor: Tensor) -> NDArray[Any]:
    parts = real(tensor.detach().cpu()).contiguous()
    return parts.view(BITS[parts.itemsize]).numpy().ravel()


def from_bits(bits: NDArray[Any], dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if dtype.is_complex:
        return torch.view_as_complex(from_bits(bits, dtype.to_real(), (*shape, 2)))
    tensor = torch.from_numpy(bits).reshape(shape)
    return tensor != 0 if dtype == torch.bool else tensor.view(dtype)


@cache
def bits_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(f"<i{dtype.to_real().itemsize}")


def pack(value: Any, single_floats: bool = False) -> bytes:
    """None, bools, numbers, text, bytes, tensors, and lists and dicts of them."""
    return bytes(msgpack.packb(value, default=_extend, use_single_float=single_floats))


def pack_in_parts(value: Any) -> Iterator[bytes | memoryview]:
    """What `pack` gives, in parts that share the memory of any large tensors."""
    if isinstance(value, dict):
        yield msgpack.Packer().pack_map_header(len(value))
        for entry in value.items():
            yield from (part for item in entry for part in pack_in_parts(item))
    elif isinstance(value, list) and any(isinstance(i, dict | list | Tensor) for i in value):
        yield msgpack.Packer().pack_array_header(len(value))
        yield from (part for item in value for part in pack_in_parts(item))
    elif isinstance(value, Tensor) and value.nbytes >= _LONG:
        *description, data = _fields(value)
        start = pack([*description, None])[:-1] + struct.pack(">BI", _LONG_BYTES, len(data))
        yield struct.pack(">BIb", _LONG_EXTENSION, len(start) + len(data), _TENSOR) + start
        yield data
    else:
        yield pack(value)


def check_packable(value: Any) -> None:
    """Raise the TypeError that `pack` would, without copying any tensor."""
    msgpack.packb(value, default=lambda item: None if isinstance(item, Tensor) else _extend(item))


def unpack(data: bytes | memoryview) -> Any:
    return msgpack.unpackb(data, ext_hook=_restore, strict_map_key=False)


def unpack_from(file: BinaryIO, length: int) -> Any:
    """As `unpack`, for the next `length` bytes of a file, which are never all in memory."""
    options = {"ext_hook": _restore, "strict_map_key": False, "max_buffer_size": max(length, 1)}
    return msgpack.Unpacker(file, **options).unpack()


def _extend(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Tensor):
        return msgpack.ExtType(_TENSOR, msgpack.packb(_fields(value)))
    raise TypeError(
        f"a {type(value).__name__} cannot be stored or sent: use numbers, text, bytes, tensors, "
        "and lists and dicts of them"
    )


def _fields(tensor: Tensor) -> list[Any]:
    return [dtype_name(tensor.dtype), list(tensor.shape), to_bits(tensor).data.cast("B")]


def _restore(_: int, data: bytes) -> Tensor:
    name, shape, raw = msgpack.unpackb(data)
    dtype = DTYPES[name]
    return from_bits(np.frombuffer(raw, bits_dtype(dtype)).copy(), dtype, tuple(shape))
