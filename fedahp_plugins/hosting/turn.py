"""A client's turn: a download arrives, the user's code trains, and a reply leaves."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from fedahp_plugins.client.budget import applying
from fedahp_plugins.client.client import Client
from fedahp_plugins.client.gradients import GradientMeter
from fedahp_plugins.errors import MessageError
from fedahp_plugins.values import ClientId

#: An upload, or the reason why there is none.
Reply = bytes | str


class Turn:
    """Make one when a download arrives. Its times go by `clock`."""

    def __init__(self, client: Client, clock: Callable[[], float] | None = None) -> None:
        self.client = client
        self._clock = clock or time.perf_counter
        self._arrival = self._clock()
        #: Of the training alone.
        self.seconds: float | None = None
        #: As `training` measured it. A host that must not reveal it sets it to None.
        self.grad_norm: float | None = None

    @property
    def elapsed(self) -> float:
        """Seconds since the download arrived, decoding and coding included."""
        return self._clock() - self._arrival

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around the user's code: times it, sets its budget, and watches its gradients if asked."""
        meter, start = GradientMeter(), self._clock()
        with meter if self.client.wants_grad_norm else nullcontext(), applying(self.client.budget):
            yield
        self.seconds, self.grad_norm = self._clock() - start, meter.mean

    def preview(self, state: Any, loss: float | None) -> bytes:
        return self.client.preview(state, loss, self.grad_norm)

    def send(self, state: Any, **facts: Any) -> bytes:
        """`Client.send`, with what `training` measured."""
        return self.client.send(state, grad_norm=self.grad_norm, seconds=self.seconds, **facts)

    def reply(self, state: Any, **facts: Any) -> Reply:
        """As `send`, but an unusable result, such as diverged weights, gives the reason."""
        try:
            return self.send(state, **facts)
        except MessageError as error:
            return str(error)


def revive(
    saved: object,
    client_id: ClientId | None = None,
    plugins: Iterable[object] = (),
    start: Any = None,
) -> Client:
    """The client that `to_bytes` saved, or else a new one: damage must not cost every round."""
    plugins = list(plugins)
    if isinstance(saved, bytes):
        with suppress(MessageError):
            return Client.from_bytes(saved, plugins, start=start)
    return Client(client_id, plugins, start=start)
