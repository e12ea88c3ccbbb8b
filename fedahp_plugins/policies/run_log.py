"""The run log: JSON Lines, only ever appended to. docs/formats.md describes the records."""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedahp_plugins import Run, UsageError, hookimpl

LOG_FORMAT = 1


class RunLog:
    name = "run-log"

    @hookimpl
    def on_start(self, run: Run) -> None:
        report = run.report()
        _append(
            run,
            "start",
            format=LOG_FORMAT,
            round=run.round,
            config=run.config.model_dump(),
            parameters=report.parameters,
            flops=report.flops,
        )

    @hookimpl(trylast=True)
    def on_round_end(self, run: Run) -> None:
        _append(run, "round", **asdict(run.report()))

    @hookimpl(trylast=True)
    def on_finish(self, run: Run) -> None:
        report = asdict(run.report())
        fields = "round", "bytes_up", "bytes_down", "bytes_float32", "parameters", "flops", "events"
        _append(run, "finish", **{name: report[name] for name in fields})


def _append(run: Run, record: str, **fields: Any) -> None:
    path = Path(str(run.config.log))
    line = json.dumps(_finite({"record": record, **fields}), default=repr)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as log:
            log.seek(max(log.tell() - 1, 0))
            cut_short = log.read(1) not in (b"", b"\n")  # by a kill, in the middle of a line
            log.write(b"\n" * cut_short + line.encode() + b"\n")
    except OSError as error:
        raise UsageError(
            f"Cannot write the run log {path}: {error.strerror}. Point the option log elsewhere."
        ) from error


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
