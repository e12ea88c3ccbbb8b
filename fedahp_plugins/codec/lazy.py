"""Tensors that are made when they are read, so that a step need not hold a whole model of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from itertools import count
from typing import Any, TypeVar

from torch import Tensor

_T = TypeVar("_T")


class Lazy(dict[str, Tensor]):
    """To a plugin, a plain dict: an entry is made at its first read, and stays. See `peek`."""

    def __init__(self, names: Iterable[str], make: Callable[[str], Tensor]) -> None:
        unmade: dict[str, Any] = dict.fromkeys(names)
        super().__init__(unmade)
        self._make = make

    def peek(self, name: str) -> Tensor:
        tensor = super().__getitem__(name)
        return self._make(name) if tensor is None else tensor

    def __getitem__(self, name: str) -> Tensor:
        tensor = self[name] = self.peek(name)
        return tensor

    def __iter__(self) -> Iterator[str]:
        """With this overridden, `dict()`, `copy` and `|` read through `__getitem__` too."""
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    # dict's own would hand out the placeholders.
    get: Any = Mapping.get
    items: Any = Mapping.items
    values: Any = Mapping.values
    popitem: Any = MutableMapping.popitem
    setdefault: Any = MutableMapping.setdefault

    def pop(self, name: str, *default: Any) -> Any:
        if name in self:
            self[name] = self.peek(name)
        return super().pop(name, *default)


class Remade(Lazy):
    """Entries are made again at every read: for tensors that nobody may edit."""

    __getitem__ = Lazy.peek


def view(tensors: Mapping[str, Tensor]) -> Lazy:
    """A shallow copy that leaves unmade entries unmade."""
    return Lazy(tensors, partial(peek, tensors))


def peek(tensors: Mapping[str, Tensor], name: str) -> Tensor:
    """`tensors[name]`, but one that is made for this read is not kept."""
    return tensors.peek(name) if isinstance(tensors, Lazy) else tensors[name]


def made(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The entries that have been read or set."""
    return {name: tensor for name, tensor in dict.items(tensors) if tensor is not None}


def by_name(read: Callable[[], Iterator[tuple[str, _T]]]) -> Callable[[str], _T]:
    """A `make` for tensors that can only be read in order. Asking twice for one reads again."""
    stream = (entry for _ in count() for entry in read())
    passed: dict[str, _T] = {}

    def make(name: str) -> _T:
        while name not in passed:
            passed.update([next(stream)])
        return passed.pop(name)

    return make
