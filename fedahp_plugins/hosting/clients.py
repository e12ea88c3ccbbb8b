"""Many clients in one process, as in a simulation."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from fedahp_plugins.client.client import Client
from fedahp_plugins.errors import ConfigError, MessageError
from fedahp_plugins.hosting.local import Entries, LocalEntries
from fedahp_plugins.hosting.replies import deliver
from fedahp_plugins.hosting.shelf import Shelf
from fedahp_plugins.hosting.turn import Reply, Turn, revive
from fedahp_plugins.protocol.greeting import Greeting, as_limit
from fedahp_plugins.values import ClientId

if TYPE_CHECKING:
    from fedahp_plugins.server.server import Server

#: The most that clients in memory may hold. Shelving the others costs time.
_MAX_MODELS, _MAX_WEIGHTS, _MAX_CLIENTS = 16, 1 << 28, 256


class Clients:
    """They all hold the state dict `start`. As an `attachment`, they join checkpoints.

    `max_parameters` has the limit of each client that cannot hold the whole model.
    """

    def __init__(
        self,
        start: Mapping[str, Any],
        plugins: Iterable[object] = (),
        max_parameters: Mapping[ClientId, int] | None = None,
    ) -> None:
        if not isinstance(max_parameters, Mapping | None):
            raise ConfigError(
                f"max_parameters is {max_parameters!r}, which does not say whose limit that is. "
                "Give a mapping from client ids to numbers, or order target_parameters for all."
            )
        self._limits = {str(key): as_limit(n) for key, n in (max_parameters or {}).items()}
        self._start, self._plugins = start, list(plugins)
        self.local = LocalEntries(start)
        self.shelf = Shelf()
        #: Longest idle first, each with the round of its last download.
        self._live: dict[str, tuple[Client, int]] = {}
        #: In a turn, or left in one by an error.
        self._busy: dict[str, tuple[Client, int]] = {}
        self._shelved_with_state: set[str] = set()
        self._checksums: list[int] | None = None
        self._greeted: set[str] = set()

    def download(self, server: Server, client_id: ClientId) -> bytes:
        """`Server.send`, once the server knows what this client started with."""
        if str(client_id) not in self._greeted:
            if self._checksums is None:
                self._checksums = Greeting.unseal(Client(start=self._start).greeting()).checksums
            greeting = Greeting(self._checksums, self._limits.get(str(client_id)))
            server.greet(client_id, greeting.seal())
        self._greeted.discard(str(client_id))  # the server doubts a start that brings no answer
        return server.send(client_id)

    def begin_turn(self, server: Server, client_id: ClientId) -> tuple[Turn, Any]:
        """A client that has its download, and the weights in it."""
        download, client = self.download(server, client_id), self._wake(client_id)
        self._busy[str(client_id)] = client, server.run.round
        turn = Turn(client)
        try:
            return turn, client.receive(download)
        except MessageError:  # it does not hold what the server thought
            server.forget(client_id)
            return turn, client.receive(server.send(client_id))

    def end_turn(
        self,
        server: Server,
        client_id: ClientId,
        reply: Reply,
        local: Entries,
        seconds: float | None,
    ) -> None:
        """Deliver the reply. Local entries count only with it, as they may have diverged too."""
        key = str(client_id)
        if deliver(server, client_id, reply, seconds):
            if local:  # else each client would have an empty entry in each checkpoint
                self.local.keep(client_id, local)
            self._greeted.add(key)
        if key in self._busy:  # else its turn was in another process
            self._live[key] = self._busy.pop(key)
        self._make_room()

    def dump(self) -> dict[str, Any]:
        """A client that has only the model is left out: its next download replaces that."""
        shelved = {key: self.shelf.get(key) for key in self._shelved_with_state}
        live = {
            key: client.to_bytes()
            for key, (client, _) in (self._live | self._busy).items()
            if client.has_state
        }
        local = {key: self.local.dump(key) for key in self.local.changed}
        return {"clients": shelved | live, "local_states": local}

    def load(self, data: Mapping[str, Any]) -> None:
        shelf = Shelf()
        local = {key: self.local.parse(own) for key, own in data["local_states"].items()}
        for key, saved in data["clients"].items():
            Client.from_bytes(saved, self._plugins, start=self._start)  # fail now, if at all
            shelf.put(key, saved)
        self.shelf, self._shelved_with_state, self.local.changed = shelf, {*data["clients"]}, local
        self._live, self._busy, self._greeted = {}, {}, set()

    def _wake(self, client_id: ClientId) -> Client:
        key = str(client_id)
        if awake := self._live.pop(key, None) or self._busy.get(key):
            return awake[0]
        client = revive(self.shelf.get(key), client_id, self._plugins, start=self._start)
        self.shelf.discard(key)
        self._shelved_with_state.discard(key)
        return client

    def _make_room(self) -> None:
        """Shelve the clients that have been idle longest, until the rest fit."""
        while self._too_many():
            key, (client, _) = next(iter(self._live.items()))
            self.shelf.put(key, client.to_bytes())
            if client.has_state:
                self._shelved_with_state.add(key)
            del self._live[key]

    def _too_many(self) -> bool:
        """One round's clients share their model, but a plugin's state may be one for each."""
        live = list(self._live.values())
        if len(live) < 2:
            return False
        models = len({number for _, number in live}) + sum(client.has_state for client, _ in live)
        weights = models * sum(slot.size for slot in live[-1][0].layout.values())
        return models > _MAX_MODELS or weights > _MAX_WEIGHTS or len(live) > _MAX_CLIENTS
