"""The server's knowledge of what each client holds, and the shortest download for each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from fedahp_plugins.codec.editions import Edition, read_edition, write_edition
from fedahp_plugins.codec.layout import Layout, Tensors
from fedahp_plugins.protocol.layouts import (
    entries,
    pack_names,
    pack_selection,
    padded,
    unpack_selection,
)
from fedahp_plugins.protocol.messages import ORIGINS_ONLY
from fedahp_plugins.server.shared_model import SharedModel
from fedahp_plugins.structure.channels import Kept

_MAX_VERSIONS = 64
_MIN_HISTORY_BYTES = 1 << 26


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
    body: bytes


@dataclass(frozen=True)
class _Past:
    layout: Layout
    offsets: bytes
    values: Tensors

    def size(self) -> int:
        buffers = self.layout.with_role("buffer", "exact")
        return len(self.offsets) + sum(self.values[slot.name].nbytes for slot in buffers)


class Downloads:
    def __init__(self, shared: SharedModel) -> None:
        self._shared = shared
        self.holdings: dict[str, Holding] = {}
        self._answered_before: set[str] = set()
        self._budget = max(_MIN_HISTORY_BYTES, 2 * entries(shared.whole))
        self._history: dict[int, _Past] = {}
        self._parcels: dict[tuple[Holding | None, Holding, bool], Parcel] = {}

    def confirm(self, client: str, holding: Holding, remembered: bool) -> None:
        """A client answered. One that forgets between rounds gets the whole model every time."""
        if remembered or client not in self._answered_before:
            self.holdings[client] = holding
        self._answered_before.add(client)

    def forget(self, client: str) -> None:
        self.holdings.pop(client, None)
        self._answered_before.discard(client)

    def hand_over(self, successors: Mapping[str, str]) -> None:
        held = self.holdings
        self.holdings = {new: held[old] for old, new in successors.items() if old in held}

    def target(self, kept: Kept) -> Holding:
        """The current version, narrowed to a sub-model if `kept` has entries."""
        version, layout = self._shared.version, self._shared.layout
        if kept:
            layout = self._shared.channels.layout(version.kept | kept)
        return Holding(version.number, pack_selection(layout))

    def edition(self, target: Holding) -> Edition:
        """What a client holds once it has the download for `target`."""
        current = self._shared.version.edition
        if target.selection == pack_selection(current.layout):
            return current
        return current.moved_to(unpack_selection(target.selection, self._shared.whole))

    def parcel(self, held: Holding | None, target: Holding, send_weights: bool) -> Parcel:
        if target.version not in self._history:
            self._remember()
        key = held, target, send_weights
        if key not in self._parcels:
            while sum(len(parcel.body) for parcel in self._parcels.values()) > self._budget:
                del self._parcels[next(iter(self._parcels))]
            self._parcels[key] = self._build(*key)
        return self._parcels[key]

    def _build(self, held: Holding | None, target: Holding, send_weights: bool) -> Parcel:
        new = self.edition(target)
        if not send_weights:
            new = new.without_trained()
        if held is None:
            body = padded(write_edition(new, None), new.layout)
            return Parcel(None, pack_names(new.layout), target.selection, body)
        base = held.version if held.version in self._history else ORIGINS_ONLY
        selection = None if held.selection == target.selection else target.selection
        return Parcel(base, None, selection, write_edition(new, self._recall(held)))

    def _recall(self, held: Holding) -> Edition:
        layout = unpack_selection(held.selection, self._shared.whole)
        past = self._history.get(held.version)
        if past is None:
            # Frozen weights never change, so any version has them.
            current = self._shared.version.edition
            frozen = [
                s.name for s in layout.with_role("frozen") if current.layout[s.name].covers(s)
            ]
            known = Edition(current.layout, values={name: current.values[name] for name in frozen})
        else:
            known = read_edition(past.offsets, past.layout, self._origins_only(past.layout))
            known = Edition(past.layout, offsets=known.offsets, values=past.values)
        known = known.moved_to(layout)
        return Edition(layout, self._shared.origins, known.offsets, known.values)

    def _origins_only(self, layout: Layout) -> Edition:
        return Edition(layout, self._shared.whole.move(self._shared.origins, layout))

    def _remember(self) -> None:
        number, edition = self._shared.version.number, self._shared.version.edition
        grid = Edition(edition.layout, edition.origins, edition.offsets)
        offsets = write_edition(grid, Edition(edition.layout, edition.origins), hurry=True)
        self._history[number] = _Past(edition.layout, offsets, edition.without_trained().values)
        self._parcels.clear()
        while len(self._history) > 1 and (
            len(self._history) > _MAX_VERSIONS
            or sum(past.size() for past in self._history.values()) > self._budget
        ):
            del self._history[next(iter(self._history))]
