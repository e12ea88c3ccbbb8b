"""The queue between FedML's gRPC threads and its receive loop."""

from __future__ import annotations

import queue
import time
from typing import Any

from fedml.core.distributed.communication.grpc import grpc_server

_WAIT_SECONDS = 0.1


class Inbox(queue.Queue[Any]):
    """Notes when each message arrived: its wait behind the others is not that client's time."""

    def __init__(self, servicer: Any) -> None:
        super().__init__()
        #: Of the message that was taken last.
        self.arrival = 0.0
        with grpc_server.lock:
            while not servicer.message_q.empty():
                self.put(servicer.message_q.get())
            servicer.message_q = self

    def qsize(self) -> int:
        """FedML's loop spins on this, which takes a core from training and delays arrivals."""
        with self.not_empty:
            return self.not_empty.wait_for(self._qsize, _WAIT_SECONDS)

    def _put(self, item: Any) -> None:
        super()._put((time.monotonic(), item))

    def _get(self) -> Any:
        self.arrival, item = super()._get()
        return item
