"""Between state dicts and an app's arrays, which go by name or by position."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord
from flwr.common.constant import SType
from numpy.lib.format import write_array_header_1_0
from numpy.typing import NDArray
from torch import Tensor

import fedahp_plugins as ahp

_PLAIN = ("float16", "float32", "float64", "int64")


@dataclass(frozen=True)
class Naming:
    """Which tensors an app's arrays are, in its order."""

    names: Sequence[str]
    by_position: bool
    #: The app's types, where they are not the tensors' own.
    dtypes: Mapping[str, str] = field(default_factory=dict)

    @property
    def keys(self) -> Sequence[str]:
        return _positions(len(self.names)) if self.by_position else self.names

    def record(self, state: Mapping[str, Tensor]) -> ArrayRecord:
        named = zip(self.keys, self.names, strict=True)
        return ArrayRecord({key: self._array(name, state[name]) for key, name in named})

    def state(self, record: ArrayRecord) -> dict[str, Tensor]:
        state = {key: torch.from_numpy(_read(array)) for key, array in record.items()}
        if not is_positional(record) or not (self.by_position or len(state) == len(self.names)):
            return state
        if len(state) != len(self.names):
            raise ahp.ModelError(
                f"There are {len(state)} arrays in place of {len(self.names)}, so we cannot tell "
                "which is which. Return the arrays that were received, in their order."
            )
        return dict(zip(self.names, state.values(), strict=True))

    def to_notes(self, layout: ahp.Layout) -> dict[str, Any]:
        """How a node gets from the tensors that it decodes to the app's arrays. Mostly nothing."""
        index = {name: position for position, name in enumerate(all_names(layout))}
        order = [index[name] for name in self.names if name in index]
        dtypes: dict[str, list[int]] = {}
        for name in filter(index.__contains__, self.dtypes):
            dtypes.setdefault(self.dtypes[name], []).append(index[name])
        usual = order == list(range(len(index)))
        return {"list": self.by_position, "order": None if usual else order, "dtypes": dtypes}

    @classmethod
    def from_notes(cls, notes: Mapping[str, Any], layout: ahp.Layout) -> Naming:
        names = all_names(layout)
        dtypes = {names[i]: dtype for dtype, some in notes.get("dtypes", {}).items() for i in some}
        order = notes.get("order", range(len(names)))
        return cls([names[i] for i in order], notes.get("list", False), dtypes)

    def _array(self, name: str, tensor: Tensor) -> Array:
        tensor = tensor.to(getattr(torch, self.dtypes[name])) if name in self.dtypes else tensor
        values = tensor.detach().cpu().numpy()
        header = _header(values.dtype, values.shape)
        data = b"".join([header, values.ravel().view(np.uint8).data])
        return Array(values.dtype.name, values.shape, SType.NUMPY, data)


def all_names(layout: ahp.Layout) -> list[str]:
    return [name for slot in layout.values() for name in (slot.name, *slot.aliases)]


def fitted(record: ArrayRecord, naming: Naming, layout: ahp.Layout) -> dict[str, Tensor] | None:
    """The arrays as a state dict in `layout`, or None unless they are some or all of the model."""
    try:
        state = layout.crop(naming.state(record))
        layout.check_shapes(state)
    except (TypeError, ValueError):  # TypeError: they are no numpy arrays, or hold no numbers
        return None
    return state if state.keys() <= {*naming.names} else None


def is_positional(record: ArrayRecord) -> bool:
    return list(record) == _positions(len(record))


def same_arrays(first: ArrayRecord, second: ArrayRecord) -> bool:
    return [a.data for a in first.values()] == [a.data for a in second.values()]


def _read(array: Array) -> NDArray[Any]:
    """As `Array.numpy`, which parses each header anew, and copies the values twice."""
    if array.stype == SType.NUMPY and array.dtype in _PLAIN:
        dtype = np.dtype(array.dtype)
        header, size = _header(dtype, tuple(array.shape)), math.prod(array.shape)
        if array.data.startswith(header) and len(array.data) == len(header) + size * dtype.itemsize:
            return np.frombuffer(array.data, dtype, size, len(header)).reshape(array.shape).copy()
    return array.numpy()


@lru_cache(4096)
def _header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """What `np.save` puts before the values."""
    file = io.BytesIO()
    write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return file.getvalue()


def _positions(count: int) -> list[str]:
    return [str(index) for index in range(count)]
