"""What a model's tensors are, and which of their original positions are left.

A prune, its undoing, a sub-model and zero padding are all a move between two layouts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, ItemsView, Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedahp_plugins.errors import ModelError

Role = Literal["trained", "buffer", "exact", "frozen"]
Roles = Callable[[str, Tensor], Role]
Tensors = dict[str, Tensor]
#: For each tensor and dimension that lost positions: which of the original ones are left.
Selection = dict[str, dict[int, NDArray[np.bool_]]]

_WRAPPER_PREFIXES = {"_orig_mod.": "torch.compile", "module.": "DataParallel", "_module.": "Opacus"}


@dataclass(frozen=True, eq=False)
class Slot:
    """One tensor of the state dict."""

    name: str
    full_shape: tuple[int, ...]
    dtype: torch.dtype
    role: Role
    aliases: tuple[str, ...] = ()
    kept: Mapping[int, NDArray[np.bool_]] = field(default_factory=dict)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(
            int(np.count_nonzero(self.kept[dim])) if dim in self.kept else size
            for dim, size in enumerate(self.full_shape)
        )

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def work_dtype(self) -> torch.dtype:
        """The type that we compute in: sums in half precision would lose small updates."""
        return self.sum_dtype if self.role in ("trained", "buffer") else self.dtype

    @cached_property
    def sum_dtype(self) -> torch.dtype:
        """The type of its changes. A frozen tensor is held in it only once it has changed."""
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def start_dtype(self) -> torch.dtype:
        """The type that its starting values are held in. Changes are kept apart from those."""
        narrow = self.role == "trained" and self.dtype == torch.bfloat16
        return self.dtype if narrow else self.work_dtype

    @property
    def is_weight(self) -> bool:
        """Whether it travels as a change. One that starts frozen may yet be trained."""
        return self.role in ("trained", "frozen")

    @property
    def unpruned(self) -> Slot:
        return replace(self, kept={}) if self.kept else self

    @property
    def real_shape(self) -> tuple[int, ...]:
        """The quantisers take a complex number as a pair of real ones."""
        return (*self.shape, 2) if self.dtype.is_complex else self.shape

    @property
    def real_dtype(self) -> torch.dtype:
        return self.sum_dtype.to_real()

    def from_real(self, tensor: Tensor) -> Tensor:
        tensor = as_type(tensor, self.real_dtype)
        tensor = tensor if tensor.shape == self.real_shape else tensor.reshape(self.real_shape)
        return torch.view_as_complex(tensor.contiguous()) if self.dtype.is_complex else tensor

    def covers(self, other: Slot) -> bool:
        """Whether every position of `other` is here too."""
        return all(kept[other.kept.get(dim, slice(None))].all() for dim, kept in self.kept.items())

    def move(self, tensor: Tensor, target: Slot, fill: Tensor | None = None) -> Tensor:
        """`tensor`, laid out as `target`. New positions are zero, or taken from `fill`."""
        if fill is not None:
            present = self.move(torch.ones_like(tensor, dtype=torch.bool), target)
            return torch.where(present, self.move(tensor, target), fill)
        for dim in self.kept.keys() | target.kept.keys():
            everything = np.ones(self.full_shape[dim], dtype=bool)
            old, new = self.kept.get(dim, everything), target.kept.get(dim, everything)
            if (old & ~new).any():
                tensor = tensor.index_select(dim, _positions(new[old], tensor))
            if (new & ~old).any():
                shape = [*tensor.shape[:dim], int(new.sum()), *tensor.shape[dim + 1 :]]
                tensor = tensor.new_zeros(shape).index_copy(
                    dim, _positions(old[new], tensor), tensor
                )
        return tensor


def real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to` takes microseconds to find that it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype=dtype)


def _positions(mask: NDArray[np.bool_], like: Tensor) -> Tensor:
    return torch.from_numpy(np.flatnonzero(mask)).to(like.device)


class Layout(Mapping[str, Slot]):
    """The shared tensors of a model, in state-dict order. Tied tensors appear once."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._slots = {slot.name: slot for slot in slots}
        self._by_role: dict[tuple[Role, ...], tuple[Slot, ...]] = {}

    def __getitem__(self, name: str) -> Slot:
        return self._slots[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, name: object) -> bool:
        return name in self._slots

    def values(self) -> ValuesView[Slot]:
        return self._slots.values()

    def items(self) -> ItemsView[str, Slot]:
        return self._slots.items()

    @cached_property
    def size(self) -> int:
        """The entries of all tensors."""
        return sum(slot.size for slot in self.values())

    def with_role(self, *roles: Role) -> Sequence[Slot]:
        if roles not in self._by_role:
            self._by_role[roles] = tuple(slot for slot in self.values() if slot.role in roles)
        return self._by_role[roles]

    @property
    def parameters(self) -> int:
        return sum(slot.size for slot in self.with_role("trained", "frozen"))

    def select(self, selection: Selection) -> Layout:
        """The same model with only the selected original positions; `{}` gives the whole."""
        return Layout([replace(s, kept=selection.get(s.name, {})) for s in self.values()])

    def move(
        self, tensors: Mapping[str, Tensor], target: Layout, fill: Tensors | None = None
    ) -> Tensors:
        """`tensors` (any subset, weights or optimizer state alike), laid out as `target`."""
        return {
            name: self[name].move(tensor, target[name], fill[name] if fill else None)
            for name, tensor in tensors.items()
        }

    def pad(self, state: Mapping[str, Tensor]) -> Tensors:
        """A state dict in the unpruned shapes, with zeros where channels are gone."""
        padded = {
            name: slot.move(state[name], slot.unpruned)
            for slot in self.values()
            for name in (slot.name, *slot.aliases)
            if name in state
        }
        return {**state, **padded}

    def crop(self, state: Mapping[str, Tensor]) -> Tensors:
        """Undo `pad`. A tensor that is not in its unpruned shape is left as it is."""
        cropped = {
            name: slot.unpruned.move(state[name], slot)
            for slot in self.values()
            for name in (slot.name, *slot.aliases)
            if name in state and tuple(state[name].shape) == slot.full_shape
        }
        return {**state, **cropped}

    def gather(self, state: Mapping[str, Tensor]) -> Tensors:
        """Our tensors out of a user's state dict, checked, in their working types."""
        require_keys(self, state)
        self.check_shapes(state)
        return {s.name: as_type(state[s.name].detach(), s.work_dtype) for s in self.values()}

    def check_shapes(self, state: Mapping[str, Tensor]) -> None:
        for slot in self.values():
            if slot.name in state and tuple(state[slot.name].shape) != slot.shape:
                raise ModelError(
                    f"'{slot.name}' has shape {tuple(state[slot.name].shape)}, but the shared "
                    f"model has {slot.shape}. Load each download with "
                    "fedahp_plugins.load_state_dict, which resizes the model, before training."
                )

    def with_aliases(self, tensors: Tensors) -> Tensors:
        """`tensors` under every name that each has in the model."""
        return {name: tensors[s.name] for s in self.values() for name in (s.name, *s.aliases)}

    def state_dict(self, tensors: Mapping[str, Tensor]) -> Tensors:
        """A state dict of copies, in the model's own types."""
        return self.with_aliases(
            {slot.name: tensors[slot.name].to(slot.dtype, copy=True) for slot in self.values()}
        )


def lay_out(entries: Mapping[str, object], roles: Roles, local_keys: Sequence[str] = ()) -> Layout:
    """The layout of the dense tensors among `entries`, less those that `local_keys` matches."""
    for pattern in local_keys:
        if not any(fnmatchcase(name, pattern) for name in entries):
            raise ModelError(
                f"local_keys has '{pattern}', which matches no key of the model, so what you "
                f"meant to keep local would be sent. The keys look like {list(entries)[:4]}."
            )
    tied: dict[int, tuple[Tensor, list[str]]] = {}
    for name, entry in entries.items():
        if is_dense(entry):
            tied.setdefault(id(entry), (entry, []))[1].append(name)
    return Layout(
        [
            Slot(names[0], tuple(t.shape), t.dtype, roles(names[0], t), tuple(names[1:]))
            for t, names in tied.values()
            if not any(fnmatchcase(name, pattern) for name in names for pattern in local_keys)
        ]
    )


def is_dense(entry: object) -> TypeGuard[Tensor]:
    return isinstance(entry, Tensor) and entry.layout == torch.strided and not entry.is_quantized


def require_keys(wanted: Mapping[str, object], given: Mapping[str, object]) -> None:
    """Raise if `given` lacks a key of `wanted`, naming a wrapper's prefix if that is why."""
    missing = [name for name in wanted if name not in given]
    if not missing:
        return
    for prefix, wrapper in _WRAPPER_PREFIXES.items():
        if prefix + missing[0] in given or missing[0].removeprefix(prefix) in given:
            raise ModelError(
                f"The keys carry the prefix '{prefix}' on one side only, which {wrapper} adds. "
                f"Pass the inner model (model.{prefix[:-1]}) on that side."
            )
    raise ModelError(
        f"The state dict lacks {len(missing)} of the model's keys, such as {missing[:3]}. Use the "
        "same model class on both sides, or name keys that stay on clients in the local_keys "
        "option and load with strict=False."
    )
