"""A client's budget of local steps: which of its batches it trains on this round."""

from __future__ import annotations

import copy
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from fedahp_plugins.errors import UsageError

_T = TypeVar("_T")


@dataclass
class Budget:
    """The share of each pass that one download allows, and what the user's loop made of it."""

    share: float = 1.0
    seed: int = 0
    passes: int = 0
    offered: int = 0
    taken: int = 0
    #: A loop that leaves its last pass early counts its own steps, and we saved it none.
    completed: bool = False

    @property
    def used(self) -> float:
        """The share of its usual steps that the client took."""
        return self.taken / self.offered if self.completed else 1.0

    @property
    def least(self) -> float:
        """The smallest share that it could take: one batch of each pass."""
        return min(self.passes / self.offered, 1.0) if self.completed else 1.0

    def count(self, length: int) -> int:
        return min(max(round(self.share * length), 1), length)

    def one_pass(self, batches: Iterable[_T]) -> Iterator[_T]:
        """Evenly spaced batches from a random offset, so that each has the same chance."""
        offset = random.Random(f"{self.seed}/{self.passes}").random()
        length = _length(batches)
        self.passes, self.completed = self.passes + 1, False
        if not length:
            yield from self._of_unknown_length(batches, offset)
            return
        count = self.count(length)
        places = [int((index + offset) * length / count) for index in range(count)]
        for number, batch in enumerate(batches if count == length else _at(batches, places), 1):
            self.taken, self.offered = self.taken + 1, self.offered + 1
            if number == count:  # a loop that goes by `len` never asks for the end
                self.offered, self.completed = self.offered + length - count, True
            yield batch

    def _of_unknown_length(self, batches: Iterable[_T], offset: float) -> Iterator[_T]:
        taken, passed = 0, 0
        spare: list[_T] = []  # a pass never goes without a batch
        for passed, batch in enumerate(batches, 1):
            if math.floor(passed * self.share + offset) > taken:
                taken, spare = taken + 1, []
                self.taken, self.offered = self.taken + 1, self.offered + 1
                yield batch
            elif not taken:
                spare = [batch]
        self.taken, self.offered = self.taken + len(spare), self.offered + passed - taken
        self.completed = self.offered > 0
        yield from spare


class Budgeted(Generic[_T]):
    """Each iteration is one pass, under the budget of that moment. Attributes are the source's."""

    def __init__(self, batches: Iterable[_T], budget: Callable[[], Budget | None]) -> None:
        if not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
            raise UsageError(
                f"budgeted got a {type(batches).__name__}, which has no batches to choose from. "
                "Pass what your loop runs over: a DataLoader, a list, a range or a generator."
            )
        # Cut twice, a pass would have the square of its share.
        self._batches: Iterable[_T] = batches._batches if isinstance(batches, Budgeted) else batches
        self._budget = budget

    def __iter__(self) -> Iterator[_T]:
        budget = self._budget()
        return budget.one_pass(self._batches) if budget else iter(self._batches)

    def __len__(self) -> int:
        length, budget = len(self._batches), self._budget()  # type: ignore[arg-type]
        return budget.count(length) if budget else length

    def __bool__(self) -> bool:
        return _length(self._batches) != 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches, name)


_current: ContextVar[Budget | None] = ContextVar("budget", default=None)


def budgeted(batches: Iterable[_T]) -> Budgeted[_T]:
    """The share of a pass over `batches` that the server allows this client this round.

    Write `for batch in budgeted(loader)` in a handler that an adapter calls, and go on reporting
    the full number of examples. Without `stragglers`, or outside a client's training, it gives
    every batch. With a `Client` of your own, use `Client.budgeted`.
    """
    return Budgeted(batches, _current.get)


@contextmanager
def applying(budget: Budget | None) -> Iterator[None]:
    """For a host, around the user's training code: `budgeted` follows this budget meanwhile."""
    token = _current.set(budget)
    try:
        yield
    finally:
        _current.reset(token)


def _length(batches: object) -> int | None:
    """A stream's loader has at best an estimate."""
    with suppress(TypeError):  # a wrapper may have `__len__`, and its source none
        if isinstance(batches, Sized) and not isinstance(
            getattr(batches, "dataset", None), IterableDataset
        ):
            return len(batches)
    return None


def _at(batches: Iterable[_T], places: Sequence[int]) -> Iterable[_T]:
    """Where we can, the batches that are passed over are not even loaded."""
    if isinstance(batches, Sequence):
        return (batches[place] for place in places)
    if type(batches) is DataLoader and batches.batch_sampler is not None:
        loader = copy.copy(batches)
        # A loader refuses a new sampler once it is made, and its workers would keep the old one.
        chosen = list(_at(list(batches.batch_sampler), places))
        vars(loader).update(batch_sampler=chosen, persistent_workers=False, _iterator=None)
        return loader
    wanted = set(places)
    return (batch for at, batch in enumerate(islice(batches, places[-1] + 1)) if at in wanted)
