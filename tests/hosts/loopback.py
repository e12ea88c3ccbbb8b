"""Run a host's processes where they can reach nothing but each other, and end them all after.

    with Loopback(tmp_path, env={"HOME": str(tmp_path)}) as net:
        port = free_port()
        server = net.start("server", [sys.executable, "server.py", port])
        net.wait_for_port(port, server)
        output = net.run("client", [sys.executable, "client.py", port], timeout=60)

Where the system allows it, the processes share a network namespace that has only loopback, and a
PID namespace, whose end also ends daemons. Elsewhere they run as plain process groups.
"""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc"]
_LOOPBACK_UP = "ip link set lo up"
_LISTENING = "0A"
_given_ports: set[int] = set()


@cache
def can_isolate() -> bool:
    try:
        probe = subprocess.run([*_UNSHARE, "sh", "-c", _LOOPBACK_UP], capture_output=True)
    except FileNotFoundError:
        return False
    return probe.returncode == 0


def free_port() -> int:
    """A port that nothing listens on, and that no earlier call gave."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port: int = probe.getsockname()[1]
        if port not in _given_ports:
            _given_ports.add(port)
            return port


@dataclass(frozen=True)
class Process:
    name: str
    popen: subprocess.Popen[bytes]
    log: Path

    @property
    def output(self) -> str:
        """All that it has printed so far, on both streams."""
        return self.log.read_text(errors="replace")

    def wait(self, timeout: float) -> str:
        """Its output, once it has ended well."""
        try:
            status = self.popen.wait(timeout)
        except subprocess.TimeoutExpired:
            raise self._failure(f"did not end in {timeout} s") from None
        if status:
            raise self._failure(f"ended with status {status}")
        return self.output

    def wait_until(self, condition: Callable[[], object], timeout: float = 120) -> None:
        """Wait for something that this process should bring about."""
        deadline = time.monotonic() + timeout
        while not condition():
            if self.popen.poll() is not None and not condition():
                raise self._failure(f"ended early, with status {self.popen.returncode}")
            if time.monotonic() > deadline:
                raise self._failure(f"did not get there in {timeout} s")
            time.sleep(0.1)

    def kill(self) -> None:
        """End it and its process group at once, as a crash would."""
        if self.popen.returncode is None:  # once it is reaped, its id may be someone else's
            with suppress(ProcessLookupError):
                os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.wait()

    def _failure(self, problem: str) -> RuntimeError:
        return RuntimeError(f"{self.name} {problem}. Its output ends:\n{self.output[-6000:]}")


class Loopback:
    """Processes run in `directory`, and print to NAME.log there. `env` adds to ours."""

    def __init__(self, directory: Path, env: Mapping[str, str] | None = None) -> None:
        self.directory = directory
        self._env = {**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})}
        self._processes: list[Process] = []
        self._holder: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Loopback:
        self.directory.mkdir(parents=True, exist_ok=True)
        if can_isolate():
            # The namespaces last until this pipe closes, so they end even if we are killed.
            script = f"{_LOOPBACK_UP} && echo ready && read -r _"
            self._holder = subprocess.Popen(
                [*_UNSHARE, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            assert self._holder.stdout and self._holder.stdout.readline() == b"ready\n"
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self._processes):
            process.kill()
        if self._holder:
            self._holder.communicate()

    def start(
        self, name: str, command: Sequence[object], env: Mapping[str, str] | None = None
    ) -> Process:
        log = self.directory / f"{name}.log"
        with log.open("wb") as output:
            popen = subprocess.Popen(
                [*self._entry(), *map(str, command)],
                cwd=self.directory,
                env=self._env | dict(env or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._processes.append(Process(name, popen, log))
        return self._processes[-1]

    def run(
        self,
        name: str,
        command: Sequence[object],
        timeout: float,
        env: Mapping[str, str] | None = None,
    ) -> str:
        return self.start(name, command, env).wait(timeout)

    def wait_for_port(self, port: int, process: Process, timeout: float = 120) -> None:
        process.wait_until(lambda: self._is_listening(port), timeout)

    def _entry(self) -> list[str]:
        if not self._holder:
            return []
        spaces = f"/proc/{self._holder.pid}/ns"
        return [
            "nsenter",
            "--preserve-credentials",
            f"--user={spaces}/user",
            f"--net={spaces}/net",
            f"--mount={spaces}/mnt",
            f"--pid={spaces}/pid_for_children",
            "env",
            f"--chdir={self.directory.resolve()}",
        ]

    def _is_listening(self, port: int) -> bool:
        if not self._holder:
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0
        tables = Path(f"/proc/{self._holder.pid}/net").glob("tcp*")
        rows = [line.split() for table in tables for line in table.read_text().splitlines()]
        return any(row[1].endswith(f":{port:04X}") and row[3] == _LISTENING for row in rows)
