"""Read run logs, from any host and any release."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel, ValidationError

from fedahp_plugins import Config, ConfigError, Event
from fedahp_plugins.lab.target import first_to_reach
from fedahp_plugins.methods import METHODS
from fedahp_plugins.metrics import best_known
from fedahp_plugins.policies.run_log import LOG_FORMAT

logger = logging.getLogger("fedahp")
_NOT_SETTINGS = {"seed", "log", "checkpoint", "num_rounds", "data_dir", "method", "test_every"}
_OPENING = '{"record": "'


class _Start(BaseModel):
    round: int
    config: dict[str, Any]
    job: dict[str, Any] = {}
    parameters: int | None = None
    flops: int | None = None


class _Step(BaseModel):
    """What a report reads of a round, or of the finish. Releases differ in the other fields."""

    round: int
    bytes_up: int
    bytes_down: int
    bytes_float32: int
    parameters: int
    flops: int | None = None
    uploads: int = 0
    metrics: dict[str, float | None] = {}
    seconds: float | None = None
    server_seconds: float | None = None
    events: list[Event] = []


class _Summary(BaseModel):
    """Of `summary.json`, where earlier releases of the command kept the experiment."""

    bytes_up: int
    bytes_down: int
    experiment: dict[str, Any]


class _NoLogError(ConfigError):
    """The file does not even begin as a run log."""


@dataclass(eq=False)
class LoggedRun:
    start: _Start
    path: Path
    line: int
    #: The options that differ from the method's defaults, and the experiment if it is known.
    settings: dict[str, Any] = field(default_factory=dict)
    rounds: dict[int, dict[str, Any]] = field(default_factory=dict)
    finish: dict[str, Any] = field(default_factory=dict)

    @property
    def method(self) -> str:
        return str(self.start.config.get("method"))

    @property
    def seed(self) -> str:
        return str(self.start.config.get("seed"))

    @property
    def metric(self) -> str | None:
        names = self._metric_names()
        wanted = "test_accuracy", self.settings.get("metric"), best_known(names), *names
        return next((name for name in wanted if name in names), None)

    def traits(self) -> dict[str, Any]:
        """What tells jobs apart where their options do not, the most readable first."""
        job = self.start.job
        traits = {
            "parameters": self.start.parameters,
            "flops": self.start.flops,
            "rounds_logged": len(self.rounds),
            "most_uploads": max(self.series("uploads")),
            "metrics": ",".join(self._metric_names()),
            "program": None if "data" in self.settings else job.get("program"),
            "model_hash": job.get("model"),
        }
        return {name: value for name, value in traits.items() if value is not None}

    def _metric_names(self) -> list[str]:
        return sorted({name for record in self.rounds.values() for name in record["metrics"]})

    def series(self, *names: str) -> list[float]:
        return [sum(record[name] or 0 for name in names) for record in self.rounds.values()]

    def scores(self) -> list[float | None]:
        """None for a round without a score. One that was not finite is logged as null."""
        metric = self.metric
        scores = [record["metrics"].get(metric, "none") for record in self.rounds.values()]
        return [None if s == "none" else math.nan if s is None else s for s in scores]

    def clock(self) -> list[float]:
        """The seconds from the start to the end of each round."""
        return [*accumulate(self.series("seconds", "server_seconds"))]

    def seconds_to(self, target: float) -> float:
        """NaN if the smoothed score never reaches it."""
        index = first_to_reach(self.scores(), target)
        return math.nan if index is None else self.clock()[index]

    def totals(self) -> dict[str, float]:
        scores = self.scores()
        last = [s for s in scores[-math.ceil(len(scores) / 10) :] if s is not None]
        records = [*self.rounds.values(), self.finish]
        moved = sum(r.get("bytes_up", 0) + r.get("bytes_down", 0) for r in records)
        final = self.finish or records[-2]
        return {
            "score": fmean(last) if last else math.nan,
            "megabytes": moved / 1e6,
            "saving": sum(r.get("bytes_float32", 0) for r in records) / max(moved, 1),
            "seconds": sum(self.series("seconds", "server_seconds")),
            "parameters": final["parameters"],
            "flops": final["flops"] or math.nan,
        }

    def widths(self) -> dict[str, int]:
        """The channels left in each group at the end, if the model ever changed shape."""
        events = [e for r in [*self.rounds.values(), self.finish] for e in r.get("events", ())]
        changes = [e["details"]["kept"] for e in events if e["kind"] in ("prune", "restore")]
        return {name: len(kept) for name, kept in changes[-1].items()} if changes else {}


def read_runs(paths: Sequence[Path]) -> list[LoggedRun]:
    """Every run in these files, and in the logs among the `*.jsonl` files under these folders."""
    files = [
        f for path in paths for f in (sorted(path.rglob("*.jsonl")) if path.is_dir() else [path])
    ]
    runs = []
    for file in {file.resolve(): file for file in files}.values():
        try:
            runs += [run for run in _read(file) if run.rounds]
        except _NoLogError:
            if file in paths:
                raise
            logger.warning("%s is no run log, and is left out", file)
    if not runs:
        raise ConfigError(
            f"No run with a finished round is logged in {', '.join(map(str, paths))}."
        )
    for run in runs:
        settings = _changed_options(run) | _experiment(run)
        run.settings = {key: value for key, value in settings.items() if key not in _NOT_SETTINGS}
    return runs


def _read(path: Path) -> list[LoggedRun]:
    runs: list[LoggedRun] = []
    by_writer: dict[str | None, LoggedRun] = {}
    for number, record in _records(path):
        try:
            kind, writer = record["record"], record.get("writer")
            if kind == "start":
                _check_format(record["format"], path)
                if writer is None or writer not in by_writer:
                    runs.append(LoggedRun(_Start(**record), path, number))
                    by_writer[writer] = runs[-1]
            elif kind == "round":
                step = _Step(**record)
                by_writer[writer].rounds[step.round] = step.model_dump()
            elif kind == "finish":
                by_writer[writer].finish = _Step(**record).model_dump()
            else:
                raise _not_a_record(path, number, f"there is no kind {kind!r}")
        except ValidationError as error:
            first = error.errors()[0]
            raise _not_a_record(path, number, f"{first['loc'][0]}: {first['msg']}") from error
        except (LookupError, TypeError) as error:
            raise _not_a_record(path, number, "it belongs to no run's start") from error
    return _joined(runs)


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """A server that was killed while it wrote leaves part of a line, and then starts again."""
    cut_short, any_yet = None, False
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(map(str.strip, file), 1):
                if not line:
                    continue
                try:
                    record = json.loads(line)
                except ValueError:
                    record = None
                if isinstance(record, dict) and "record" in record:
                    if cut_short and record["record"] != "start":
                        raise _not_a_record(path, cut_short, "it is cut short")
                    cut_short, any_yet = None, True
                    yield number, record
                elif record is None and _OPENING.startswith(line[: len(_OPENING)]) and any_yet:
                    logger.warning("%s, line %d, is incomplete, and is left out", path, number)
                    cut_short = number
                else:
                    raise _not_a_record(
                        path,
                        number,
                        "it is no JSON object with the key 'record'",
                        first=not any_yet,
                    )
    except OSError as error:
        raise ConfigError(
            f"Cannot read {path} ({error}). Name run logs, or folders of them."
        ) from error


def _not_a_record(path: Path, number: int, reason: str, first: bool = False) -> ConfigError:
    return (_NoLogError if first else ConfigError)(
        f"{path}, line {number}, is not a record of a run log ({reason}). "
        "Name only files that the option log wrote, as it wrote them."
    )


def _check_format(version: object, path: Path) -> None:
    if version != LOG_FORMAT:
        raise ConfigError(
            f"{path} has log format {version!r}, and this release reads {LOG_FORMAT}. Upgrade it."
        )


def _joined(parts: list[LoggedRun]) -> list[LoggedRun]:
    """A resumed run goes on from the latest one of its job that got as far as its checkpoint."""
    runs: list[LoggedRun] = []
    for part in parts:
        resumed_at = min(part.rounds, default=1) - 1
        earlier = [run for run in runs if _resumes(part, run, part.start.round or resumed_at)]
        if earlier and part.rounds:
            kept = {n: record for n, record in earlier[-1].rounds.items() if n <= resumed_at}
            earlier[-1].rounds, earlier[-1].finish = kept | part.rounds, part.finish
        else:
            runs.append(part)
    return runs


def _resumes(part: LoggedRun, run: LoggedRun, after: int) -> bool:
    models = {of.start.job.get("model") for of in (part, run)} - {None}
    same_job = len(models) < 2 and (part.method, part.seed) == (run.method, run.seed)
    same_file = part.start.config.get("checkpoint") == run.start.config.get("checkpoint")
    return same_job and same_file and after in run.rounds


def _changed_options(run: LoggedRun) -> dict[str, Any]:
    method = run.method if run.method in METHODS else "fedavg"
    defaults = json.loads(Config(method=method).model_dump_json())
    return {key: value for key, value in run.start.config.items() if value != defaults.get(key)}


def _experiment(run: LoggedRun) -> dict[str, Any]:
    """From the log, or else from a summary beside it that is of this very run."""
    for event in run.rounds[min(run.rounds)]["events"]:
        if event["kind"] == "experiment":
            return dict(event["details"])
    try:
        summary = _Summary.model_validate_json(run.path.with_name("summary.json").read_bytes())
    except (OSError, ValidationError):
        return {}
    moved = sum(run.series("bytes_up")), sum(run.series("bytes_down"))
    return summary.experiment if (summary.bytes_up, summary.bytes_down) == moved else {}
