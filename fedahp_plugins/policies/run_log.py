"""The run log: JSON Lines, only ever appended to. docs/formats.md describes the records."""

from __future__ import annotations

import json
import logging
import math
import os
import sys
import zlib
from collections import deque
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedahp_plugins import Run, UsageError, hookimpl

LOG_FORMAT = 1
logger = logging.getLogger("fedahp")


class RunLog:
    name = "run-log"

    @hookimpl
    def on_start(self, run: Run) -> None:
        report, path = run.report(), Path(str(run.config.log)).absolute()
        start = {
            "format": LOG_FORMAT,
            "round": run.round,
            "config": run.config.model_dump(),
            "job": _job(run),
            "parameters": report.parameters,
            "flops": report.flops,
        }
        self._file = _LogFile(path, start)
        try:
            self._file.flush()
        except OSError as error:
            raise UsageError(
                f"Cannot write the run log {path}: {error.strerror}. "
                "Point the option log elsewhere."
            ) from error

    @hookimpl(trylast=True)
    def on_round_end(self, run: Run) -> None:
        self._file.append("round", asdict(run.report()))

    @hookimpl(trylast=True)
    def on_finish(self, run: Run) -> None:
        report = asdict(run.report())
        fields = "round", "bytes_up", "bytes_down", "bytes_float32", "parameters", "flops", "events"
        self._file.append("finish", {name: report[name] for name in fields})


def _job(run: Run) -> dict[str, str]:
    """What the seeds of one job share, and other jobs are unlikely to."""
    tensors = [(slot.name, slot.full_shape, str(slot.dtype)) for slot in run.layout.values()]
    program = Path(*sys.argv[:1])
    return {
        "model": f"{zlib.crc32(json.dumps(tensors).encode()):08x}",
        "program": program.parent.name if program.stem == "__main__" else program.name,
    }


class _LogFile:
    """Records wait here while the file cannot be written, so that training goes on."""

    def __init__(self, path: Path, start: dict[str, Any]) -> None:
        self._path, self._start = path, start
        self._writer = os.urandom(4).hex()  # servers may share a file
        self._waiting: deque[bytes] = deque()
        self._intact = False

    def append(self, record: str, fields: dict[str, Any]) -> None:
        self._waiting.append(self._line(record, fields))
        try:
            self.flush()
        except OSError as error:
            logger.warning(
                "Cannot write the run log %s: %s. Training is not affected. Make it writable, and "
                "the waiting records (%d) are written at the end of a round or of the run.",
                self._path,
                error.strerror,
                len(self._waiting),
            )

    def flush(self) -> None:
        """After a failure, or in a file that was moved away, the start record comes again."""
        intact, self._intact = self._intact, False
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b") as log:
            log.seek(max(log.tell() - 1, 0))
            last = log.read(1)
            if not intact or last != b"\n":  # a kill or a full disk can cut a line short
                log.write(b"\n" * (last not in (b"", b"\n")) + self._line("start", self._start))
            while self._waiting:
                log.write(self._waiting[0])
                log.flush()
                self._waiting.popleft()
        self._intact = True

    def _line(self, record: str, fields: dict[str, Any]) -> bytes:
        plain = _plain({"record": record, **fields, "writer": self._writer})
        return json.dumps(plain, default=repr).encode() + b"\n"


def _plain(value: Any) -> Any:
    """JSON has no NaN, and only text for keys."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
