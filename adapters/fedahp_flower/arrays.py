"""Between state dicts and an app's arrays, which go by name or by position."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from flwr.app import Array, ArrayRecord
from torch import Tensor

import fedahp_plugins as ahp


@dataclass(frozen=True)
class Naming:
    """Which tensors an app's arrays are, in its order."""

    names: Sequence[str]
    by_position: bool

    def record(self, state: Mapping[str, Tensor]) -> ArrayRecord:
        keys = map(str, range(len(self.names))) if self.by_position else self.names
        return ArrayRecord({k: _array(state[n]) for k, n in zip(keys, self.names, strict=True)})

    def state(self, record: ArrayRecord) -> dict[str, Tensor]:
        state = record.to_torch_state_dict()
        if not is_positional(record):
            return state
        if len(state) != len(self.names):
            raise ahp.ModelError(
                f"There are {len(state)} arrays in place of {len(self.names)}, so we cannot tell "
                "which is which. Return the arrays that were received, in their order."
            )
        return dict(zip(self.names, state.values(), strict=True))


def is_positional(record: ArrayRecord) -> bool:
    return list(record) == [str(index) for index in range(len(record))]


def same_arrays(first: ArrayRecord, second: ArrayRecord) -> bool:
    return [a.data for a in first.values()] == [a.data for a in second.values()]


def _array(tensor: Tensor) -> Array:
    return Array(tensor.float() if tensor.dtype == torch.bfloat16 else tensor)  # numpy lacks it
