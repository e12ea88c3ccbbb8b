"""The server's knowledge of what each client holds, and the shortest download for each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fedahp_plugins.codec.batches import restore_quantised, store_quantised
from fedahp_plugins.codec.difference import Known, Offset, write_model
from fedahp_plugins.codec.entropy import Reader, Writer
from fedahp_plugins.codec.factors import Factors, moved, pack_factors
from fedahp_plugins.codec.layout import Layout, Tensors
from fedahp_plugins.codec.model import QuantisedModel
from fedahp_plugins.codec.statistics import pairs
from fedahp_plugins.codec.tensors import Quantised
from fedahp_plugins.protocol.layouts import (
    entries,
    pack_names,
    pack_selection,
    padded,
    unpack_selection,
)
from fedahp_plugins.server.shared_model import SharedModel
from fedahp_plugins.structure.channels import Kept

MAX_VERSIONS = 64
_MIN_HISTORY_BYTES = 1 << 26
Names = frozenset[str]


@dataclass(frozen=True)
class Holding:
    """A version of the model in one shape. Many clients share a few of these."""

    version: int
    selection: bytes


@dataclass(frozen=True)
class Parcel:
    """The part of a download that carries the model."""

    base: int | None
    names: bytes | None
    selection: bytes | None
    moves: list[list[Any]]
    body: bytes
    factors: bytes | None


class _Past(NamedTuple):
    layout: Layout
    names: list[str]
    coded: bytes
    factors: dict[str, Factors]
    statistics: Tensors

    @property
    def size(self) -> int:
        tensors = [side for own in self.factors.values() for side in (own.left, own.right)]
        return len(self.coded) + sum(t.nbytes for t in (*tensors, *self.statistics.values()))


class Downloads:
    def __init__(self, shared: SharedModel, clients_hold_start: bool) -> None:
        self._shared = shared
        self.holdings: dict[str, Holding] = {}
        self._answered_before: set[str] = set()
        #: The tensors of which a client has the start, where it has said so.
        self._starts: dict[str, Names] = {}
        self._distinct_starts: dict[Names, Names] = {}
        self._usual_start = frozenset(shared.whole if clients_hold_start else ())
        #: Clients that were sent a model from nothing, and have not answered: they may lack it.
        self._doubted: set[str] = set()
        self._budget = max(_MIN_HISTORY_BYTES, 2 * entries(shared.whole))
        self._history: dict[int, _Past] = {}
        self._parcels: dict[tuple[Holding | None, Holding, bool, Names], Parcel] = {}

    def greet(self, client: str, checksums: set[int]) -> None:
        recipes = self._shared.version.quantised.recipes.items()
        names = frozenset(n for n, r in recipes if isinstance(r, int) and r in checksums)
        self._starts[client] = self._distinct_starts.setdefault(names, names)
        self._doubted.discard(client)

    def start_of(self, client: str) -> Names:
        return Names() if client in self._doubted else self._starts.get(client, self._usual_start)

    def note_sent(self, client: str) -> None:
        """What it holds is unknown until it answers."""
        if self.holdings.pop(client, None) is None and self.start_of(client):
            self._doubted.add(client)

    def confirm(self, client: str, holding: Holding, remembered: bool, start: Names) -> None:
        """A client answered. One that forgets between rounds gets the whole model every time."""
        if remembered or client not in self._answered_before:
            self.holdings[client] = holding
        self._answered_before.add(client)
        if start:
            self._doubted.discard(client)

    def forget(self, client: str) -> None:
        self.holdings.pop(client, None)
        self._answered_before.discard(client)

    def hand_over(self, successors: Mapping[str, str]) -> None:
        self.holdings, self._starts = (
            _renamed(self.holdings, successors),
            _renamed(self._starts, successors),
        )
        self._doubted = {successors[old] for old in self._doubted & successors.keys()}

    def target(self, kept: Kept) -> Holding:
        """The current version, narrowed to a sub-model if `kept` has entries."""
        version, layout = self._shared.version, self._shared.layout
        if kept:
            layout = self._shared.view.channels.layout(version.kept | kept)
        return Holding(version.number, pack_selection(layout))

    def model_at(self, target: Holding) -> QuantisedModel:
        """What a client holds once it has the download for `target`."""
        current = self._shared.version.quantised
        if target.selection == pack_selection(current.layout):
            return current
        return current.moved_to(unpack_selection(target.selection, self._shared.whole))

    def parcel(
        self, held: Holding | None, target: Holding, send_weights: bool, start: Names
    ) -> Parcel:
        if target.version not in self._history:
            self._remember()
        key = held, target, send_weights, start
        if key not in self._parcels:
            while sum(len(parcel.body) for parcel in self._parcels.values()) > self._budget:
                del self._parcels[next(iter(self._parcels))]
            self._parcels[key] = self._build(*key)
        return self._parcels[key]

    def drop_parcels(self) -> None:
        self._parcels.clear()

    def _build(
        self, held: Holding | None, target: Holding, send_weights: bool, start: Names
    ) -> Parcel:
        shared, new = self._shared, self.model_at(target)
        if not send_weights:
            new = new.without_trained()
        if held is None:
            walk, moves = self._moves(new, target, None)
            body = write_model(new, Known(start=start, walk=walk), shared.coded)
            body = padded(body, new.layout, start & new.recipes.keys())
            factors = pack_factors(new.layout, new.factors, {})
            return Parcel(None, pack_names(new.layout), target.selection, moves, body, factors)
        layout, since = unpack_selection(held.selection, shared.whole), shared.version.since
        bases = {
            name
            for name, slot in layout.items()
            if (name not in since or since[name] <= held.version)
            and (shared.coded or slot.role != "trained")
        }
        covered = all(layout[name].covers(new.layout[name]) for name in new.walk)
        walk, moves = self._moves(new, target, held.version if covered else None)
        past = self._history.get(held.version) or _Past(layout, [], b"", {}, {})
        statistics = past.layout.move(past.statistics, layout)
        known = Known(layout, bases, _grid_of(past, layout), start, walk, statistics)
        held_factors = moved(moved(past.factors, past.layout, layout), layout, new.layout)
        factors = pack_factors(new.layout, new.factors, held_factors)
        selection = None if held.selection == target.selection else target.selection
        body = write_model(new, known, shared.coded)
        return Parcel(held.version, None, selection, moves, body, factors)

    def _moves(
        self, new: QuantisedModel, target: Holding, held: int | None
    ) -> tuple[Offset, list[list[Any]]]:
        """The rounds that the client missed in a subspace, if the log has them all."""
        version = self._shared.version
        if not new.walk:
            return Offset.NONE, []
        if held is not None and held >= max(version.logged_after, version.branched_at):
            walk, log = Offset.FROM_HELD, [entry for entry in version.log if entry.version > held]
        elif not version.logged_after:
            walk, log = Offset.NONE, list(version.log)
        else:
            return Offset.WHOLE, []
        return walk, [
            [e.round, None if e.selection == target.selection else e.selection, e.moves]
            for e in log
        ]

    def _remember(self) -> None:
        version, writer = self._shared.version, Writer()
        model, layout = version.quantised, version.layout
        store_quantised(writer, list(model.grid.values()))
        statistics = {n: model.base[n] for pair in pairs(layout, layout) for n in pair}
        past = _Past(layout, list(model.grid), writer.finish(), model.factors, statistics)
        self._history[version.number] = past
        self.drop_parcels()
        while len(self._history) > 1 and (
            len(self._history) > MAX_VERSIONS
            or sum(past.size for past in self._history.values()) > self._budget
        ):
            del self._history[next(iter(self._history))]


def _grid_of(past: _Past, layout: Layout) -> dict[str, Quantised]:
    slots = [past.layout[name] for name in past.names]
    if not slots:
        return {}
    offsets = restore_quantised(Reader(past.coded), [slot.real_shape for slot in slots])
    return {
        slot.name: Quantised(offset.step, slot.move(offset.integers, layout[slot.name]))
        for slot, offset in zip(slots, offsets, strict=True)
    }


def _renamed(by_client: dict[str, Any], successors: Mapping[str, str]) -> dict[str, Any]:
    return {new: by_client[old] for old, new in successors.items() if old in by_client}
