"""The entries of a state dict that stay with each client: local layers, and what is no tensor."""

from __future__ import annotations

import copy
import io
import logging
import pickle
import pkgutil
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from fedahp_plugins.codec.layout import Layout, is_dense
from fedahp_plugins.codec.packing import DTYPES
from fedahp_plugins.errors import MessageError, UsageError
from fedahp_plugins.structure.copies import copy_model
from fedahp_plugins.structure.local import read_local, write_local
from fedahp_plugins.values import ClientId

logger = logging.getLogger("fedahp")

Entries = dict[str, Any]
_NUMPY_TYPES = [type(np.dtype(code)) for code in np.typecodes["All"] if code != "O"]


class LocalEntries:
    """`start` is the state dict that every client begins with. Nothing here changes it."""

    def __init__(self, start: Mapping[str, Any]) -> None:
        self._start = start
        #: By client: the entries that are no longer as in `start`.
        self.changed: dict[str, Entries] = {}

    @property
    def any_trained(self) -> bool:
        """Whether a client has weights of its own, without which the shared model is incomplete."""
        return any(hasattr(e, "shape") for own in self.changed.values() for e in own.values())

    def of(self, client_id: ClientId | None, layout: Layout) -> Entries:
        """All of a client's entries, for `write_local`. With None, a new client's."""
        own = {} if client_id is None else self.changed.get(str(client_id), {})
        return _unshared(_outside(layout, self._start) | own)

    def mean(self, client_ids: Iterable[ClientId], layout: Layout) -> Entries:
        """For scoring one model in place of these clients': the server's own are never trained."""
        sites = [self.of(c, layout) for c in client_ids if str(c) in self.changed]
        sites = sites or [self.of(None, layout)]
        return {name: _mean([site[name] for site in sites if name in site]) for name in sites[0]}

    def require_known(self, client_id: ClientId) -> None:
        """Before a site's model is handed out: it must not pass for trained if it is not."""
        if str(client_id) not in self.changed and self.any_trained:
            raise UsageError(
                f"Client {client_id!r} has not trained, so it has no local layers of its own. "
                f"Name one that has, such as {list(self.changed)[:3]}."
            )

    def keep(self, client_id: ClientId, entries: Entries) -> None:
        """Take over what `local_part` gave."""
        self.changed[str(client_id)] = {
            name: entry.cpu() if is_dense(entry) else entry
            for name, entry in entries.items()
            if not _same_tensor(entry, self._start.get(name))  # a frozen backbone is kept once
        }

    def dump(self, client_id: ClientId) -> Entries:
        """Tensors that our files hold stay as they are. Any other entry becomes bytes."""
        dumped = {}
        for name, entry in self.changed.get(str(client_id), {}).items():
            try:
                dumped[name] = self._dumped(name, entry)
            except Exception as error:  # the user's objects can raise anything
                logger.warning("'%s' of client %s cannot be stored: %s", name, client_id, error)
        return dumped

    def parse(self, dumped: Mapping[str, Any]) -> Entries:
        return {n: self._read(n, e) if isinstance(e, bytes) else e for n, e in dumped.items()}

    def _dumped(self, name: str, entry: Any) -> Any:
        if is_dense(entry) and entry.dtype in DTYPES.values():
            return entry
        saved = _saved(entry).getvalue()
        self._read(name, saved)  # what cannot be read back would make the whole file useless
        return saved

    def _read(self, name: str, saved: bytes) -> Any:
        """A file must not run code, so it may name only classes that the entry started with."""
        like = _saved([self._start.get(name), np.zeros(1), np.float32(0)])
        names = torch.serialization.get_unsafe_globals_in_checkpoint(like)
        try:
            with torch.serialization.safe_globals(
                [*map(pkgutil.resolve_name, names), *_NUMPY_TYPES]
            ):
                return torch.load(io.BytesIO(saved), weights_only=True)
        except pickle.UnpicklingError as error:
            raise MessageError(
                f"'{name}' holds an object that cannot be read from a file without running code. "
                "Use tensors and plain data, or allow it with torch.serialization.add_safe_globals."
            ) from error


def copies(entries: Mapping[str, Any]) -> Entries:
    return {n: e.detach().clone() if is_dense(e) else copy.deepcopy(e) for n, e in entries.items()}


def local_part(model: nn.Module | Mapping[str, Any], layout: Layout) -> Entries:
    """Copies of the entries that are not shared. A layer that follows prunes comes out whole."""
    if not isinstance(model, nn.Module):
        return copies(_outside(layout, model))
    return _unshared(read_local(model, _outside(layout, model.state_dict())))


def with_local(shared: nn.Module, entries: Entries) -> nn.Module:
    """A site's model: a copy of `shared` with the site's entries."""
    model = copy_model(shared)
    write_local(model, entries)
    return model


def _unshared(entries: Entries) -> Entries:
    """A module copies the tensors that it loads, but may adopt any other value, and edit it."""
    return {name: e if is_dense(e) else copy.deepcopy(e) for name, e in entries.items()}


def _outside(layout: Layout, state: Mapping[str, Any]) -> Entries:
    shared = {name for slot in layout.values() for name in (slot.name, *slot.aliases)}
    return {name: entry for name, entry in state.items() if name not in shared}


def _mean(entries: list[Any]) -> Any:
    """The first, where they are all one, or have no mean."""
    first = entries[0]
    in_numpy = isinstance(first, np.ndarray) and first.dtype.kind == "f"
    if not (in_numpy or (is_dense(first) and first.is_floating_point())):
        return first
    if all(e is first for e in entries) or any(e.shape != first.shape for e in entries):
        return first
    return sum((e if in_numpy else e.cpu()) / len(entries) for e in entries)


def _same_tensor(first: object, second: object) -> bool:
    return is_dense(first) and is_dense(second) and torch.equal(first.to(second.device), second)


def _saved(entry: object) -> io.BytesIO:
    file = io.BytesIO()
    torch.save(entry, file)
    file.seek(0)
    return file
