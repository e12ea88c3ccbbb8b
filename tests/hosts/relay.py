"""A TCP relay on loopback that counts the bytes that cross it, and can limit their rate.

    relay = Relay(net, server_port, mbit=5)     # `net` is a Loopback
    ...                                         # connect clients to relay.port
    up, down = relay.counts()

It runs as a process of its own, since it must be in the network namespace of those it joins.
"""

from __future__ import annotations

import asyncio
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from tests.hosts.loopback import Loopback

_COUNT = struct.Struct("<Q")
_FAST_CHUNK, _SLOW_CHUNK = 1 << 20, 1 << 14
#: A late wake-up is made up for, so that a busy machine does not slow the link further.
_CATCH_UP_SECONDS = 0.02


class Relay:
    """Stands for one link: all its connections share `mbit` Mbit/s in each direction."""

    def __init__(self, net: Loopback, target_port: int, mbit: float | None = None) -> None:
        from tests.hosts.loopback import free_port  # the relay's process runs this file alone

        self.port = free_port()
        name = f"relay-{self.port}"
        self._counts = net.directory.resolve() / f"{name}.counts"
        self._counts.write_bytes(bytes(2 * _COUNT.size))
        command = [sys.executable, __file__, self.port, target_port, mbit or 0, self._counts]
        net.wait_for_port(self.port, net.start(name, command))

    def counts(self) -> tuple[int, int]:
        """The bytes so far, towards the target and back from it."""
        (up,), (down,) = _COUNT.iter_unpack(self._counts.read_bytes())
        return up, down


class _Direction:
    def __init__(self, counts: BinaryIO, index: int, mbit: float) -> None:
        self._counts, self._offset = counts, index * _COUNT.size
        self._bytes_per_second = mbit * 1e6 / 8
        self._total, self._free_at = 0, 0.0

    async def pump(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        chunk = _SLOW_CHUNK if self._bytes_per_second else _FAST_CHUNK
        with suppress(OSError):
            while data := await source.read(chunk):
                await self._pace(len(data))
                self._total += len(data)
                self._counts.seek(self._offset)
                self._counts.write(_COUNT.pack(self._total))
                sink.write(data)
                await sink.drain()
        with suppress(OSError):
            sink.write_eof()

    async def _pace(self, size: int) -> None:
        if self._bytes_per_second:
            start = max(self._free_at, time.monotonic() - _CATCH_UP_SECONDS)
            self._free_at = start + size / self._bytes_per_second
            await asyncio.sleep(self._free_at - time.monotonic())


async def _serve(port: int, target_port: int, up: _Direction, down: _Direction) -> None:
    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", target_port)
            await asyncio.gather(up.pump(reader, far_writer), down.pump(far_reader, writer))
            far_writer.close()
        writer.close()

    server = await asyncio.start_server(join, "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    with Path(sys.argv[4]).open("r+b", buffering=0) as file:
        directions = [_Direction(file, index, float(sys.argv[3])) for index in range(2)]
        asyncio.run(_serve(int(sys.argv[1]), int(sys.argv[2]), *directions))
