"""Each node's time from download to upload. A strategy gets all replies at once, with no times."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median_low
from threading import Event
from typing import Any

from flwr.app import Message
from flwr.superlink.grid import InMemoryGrid

POLL_SECONDS = 0.5
#: By chance a reply can take this much longer than another: a SuperNode polls for a message every
#: 3 s, for a task every 1 s and for the reply every 0.5 s, and then we poll.
JITTER_SECONDS = 5.0
_MAX_THREADS = 32


class Stopwatch:
    def __init__(self) -> None:
        self._measured: dict[int, float] = {}
        self._host_delay = math.inf
        self._simulated = False

    def watching(self, grid: Any) -> Any:
        """A grid to use in the place of this one."""
        # A simulation has no network, and its nodes queue for Ray's workers.
        self._simulated = isinstance(grid, InMemoryGrid)
        if self._simulated or isinstance(grid, _TimedGrid):
            return grid
        return _TimedGrid(grid, self._measured)

    def seconds(self, notes: Mapping[int, Mapping[str, Any]]) -> dict[int, float]:
        """By node, from our clock and the notes of a round's uploads. One with neither has none."""
        own = {node: n["seconds"] for node, n in notes.items() if _is_time(n.get("seconds"))}
        if self._simulated:
            # A worker's first message pays for its imports, whichever node it is for.
            warm = [seconds for node, seconds in own.items() if not notes[node].get("cold")]
            usual = median_low(warm) if warm else math.inf
            return {n: min(s, usual) if notes[n].get("cold") else s for n, s in own.items()}
        measured = {node: self._measured[node] for node in notes if node in self._measured}
        outside = {node: max(total - own.get(node, 0), 0) for node, total in measured.items()}
        if outside:
            self._host_delay = min(self._host_delay, median_low(outside.values()))
        # Flower's polling must not pass for a thin link, so within its reach all delays are alike.
        return own | {
            node: measured[node] - delay + max(self._host_delay, delay - JITTER_SECONDS)
            for node, delay in outside.items()
        }


def _is_time(value: object) -> bool:
    return type(value) is float and 0 <= value < math.inf


class _TimedGrid:
    """Flower's grid, but `send_and_receive` notes how long each node took."""

    def __init__(self, grid: Any, measured: dict[int, float]) -> None:
        self._grid, self._measured = grid, measured

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        ids = [key for key in self._grid.push_messages(list(messages)) if key]
        start, stop, count = time.monotonic(), Event(), min(len(ids), _MAX_THREADS)
        end = math.inf if timeout is None else start + timeout

        def collect(share: Sequence[str]) -> list[Message]:
            awaited, replies = set(share), []
            while time.monotonic() < end:
                for reply in self._grid.pull_messages(set(awaited)):
                    self._measured[reply.metadata.src_node_id] = time.monotonic() - start
                    awaited.discard(reply.metadata.reply_to_message_id)
                    replies.append(reply)
                if not awaited or stop.wait(POLL_SECONDS):
                    break
            return replies

        # A pull waits for an upload that has begun, which must not hold up the other nodes' clocks.
        with ThreadPoolExecutor(count or 1) as pool:
            try:
                shares = pool.map(collect, (ids[first::count] for first in range(count)))
                return [reply for replies in shares for reply in replies]
            finally:
                stop.set()
