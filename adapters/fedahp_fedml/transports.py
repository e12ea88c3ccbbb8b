"""FedML's transports, made alike: each receives on its own threads, and we work on the main one."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from fedml.core.distributed.communication.grpc import grpc_server
from fedml.core.distributed.communication.message import Message

_WAIT_SECONDS = 0.1
_FAREWELL_SECONDS = 10


class Inbox(queue.Queue[Any]):
    """Notes when each message arrived: its wait behind the others is not that client's time."""

    #: Of the message that was taken last.
    arrival = 0.0

    def qsize(self) -> int:
        """FedML's gRPC loop spins on this, which takes a core from training and delays arrivals."""
        with self.not_empty:
            return self.not_empty.wait_for(self._qsize, _WAIT_SECONDS)

    def _put(self, item: Any) -> None:
        super()._put((time.monotonic(), item))

    def _get(self) -> Any:
        self.arrival, item = super()._get()
        return item


def attach_inbox(manager: Any) -> Inbox:
    """Have all that reaches this server or client manager pass through an inbox."""
    inbox = Inbox()
    if manager.backend == "MQTT_S3":
        manager.com_manager = _MqttS3(manager.com_manager, inbox)
        return inbox
    servicer = manager.com_manager.grpc_servicer
    with grpc_server.lock:
        while not servicer.message_q.empty():
            inbox.put(servicer.message_q.get())
        servicer.message_q = inbox
    return inbox


class _MqttS3:
    """FedML trains inside the MQTT client's callback, where nothing is sent, not even a sign of
    life. The broker then drops the connection, and a process's last message never leaves."""

    def __init__(self, transport: Any, inbox: Inbox) -> None:
        self._transport, self._mqtt, self._inbox = transport, transport.mqtt_mgr, inbox
        self._running, self._sent, self._confirmed = True, 0, threading.Semaphore(0)
        self._mqtt.add_published_listener(lambda *_: self._confirmed.release())
        transport._on_message = self._deferred(transport._on_message)
        transport._notify_connection_ready = self._deferred(transport._notify_connection_ready)

    def send_message(self, message: Message) -> None:
        self._transport.send_message(message)
        self._sent += 1

    def handle_receive_message(self) -> None:
        self._mqtt.loop_start()
        while self._running:
            self._inbox.get()()

    def stop_receive_message(self) -> None:
        while self._sent and self._confirmed.acquire(timeout=_FAREWELL_SECONDS):
            self._sent -= 1
        self._running = False
        self._mqtt.disconnect()

    def _deferred(self, handler: Callable[..., None]) -> Callable[..., None]:
        return lambda *arguments: self._inbox.put(partial(handler, *arguments))
