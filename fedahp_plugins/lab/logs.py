"""Read run logs, from any host, and sum them up over seeds."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from fedahp_plugins import Config, ConfigError, RoundReport
from fedahp_plugins.methods import METHODS
from fedahp_plugins.policies.run_log import LOG_FORMAT

_NOT_SETTINGS = {"seed", "log", "checkpoint", "num_rounds", "data_dir", "method", "test_every"}


@dataclass
class LoggedRun:
    method: str
    #: The options that differ from the method's defaults, and the experiment if it is known.
    settings: dict[str, Any]
    rounds: dict[int, dict[str, Any]] = field(default_factory=dict)
    finish: dict[str, Any] = field(default_factory=dict)

    @property
    def metric(self) -> str | None:
        names = {name for record in self.rounds.values() for name in record["metrics"]}
        wanted = "test_accuracy", self.settings.get("metric"), "accuracy", "loss"
        return next((name for name in wanted if name in names), None)

    def series(self, *names: str) -> list[float]:
        return [sum(record[name] or 0 for name in names) for record in self.rounds.values()]

    def scores(self) -> list[float | None]:
        metric = self.metric
        return [record["metrics"].get(metric) for record in self.rounds.values()]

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
    """Every run in these files, and in the `*.jsonl` files under these folders."""
    files = [
        f for path in paths for f in (sorted(path.rglob("*.jsonl")) if path.is_dir() else [path])
    ]
    unique = {file.resolve(): file for file in files}.values()
    runs = [run for file in unique for run in _read(file) if run.rounds]
    if not runs:
        raise ConfigError(
            f"No run with a finished round is logged in {', '.join(map(str, paths))}."
        )
    return runs


def _read(path: Path) -> list[LoggedRun]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"Cannot read {path} ({error}). Name run logs, or folders of them."
        ) from error
    runs: list[LoggedRun] = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                _add(runs, json.loads(line), path)
        except (ValueError, LookupError, TypeError) as error:
            if isinstance(error, ConfigError):
                raise
            # A server that was killed while it wrote leaves part of a line, then starts again.
            follows = lines[number : number + 1]
            if not (runs and line.startswith('{"') and all('"start"' in f[:20] for f in follows)):
                raise ConfigError(
                    f"{path}, line {number}, is not a record of a run log ({error!r}). "
                    "Name only files that the option log wrote."
                ) from error
    return runs


def _add(runs: list[LoggedRun], record: dict[str, Any], path: Path) -> None:
    if record["record"] == "round":
        runs[-1].rounds[record["round"]] = {f.name: record[f.name] for f in fields(RoundReport)}
    elif record["record"] == "finish":
        runs[-1].finish = record
    elif record["format"] != LOG_FORMAT:
        raise ConfigError(
            f"{path} has log format {record['format']}, and this release reads {LOG_FORMAT}. "
            "Upgrade it."
        )
    elif not (runs and record["round"]):  # else it resumes the run above
        config, summary = record["config"], path.with_name("summary.json")
        method = config["method"]
        defaults = json.loads(
            Config(method=method if method in METHODS else "fedavg").model_dump_json()
        )
        settings = {key: value for key, value in config.items() if value != defaults.get(key)}
        if summary.exists():
            settings |= json.loads(summary.read_text(encoding="utf-8"))["experiment"]
        runs.append(
            LoggedRun(method, {k: v for k, v in settings.items() if k not in _NOT_SETTINGS})
        )


def grouped(runs: Sequence[LoggedRun]) -> dict[str, list[LoggedRun]]:
    """Runs that differ only in their seed, under a label that shows what sets them apart."""
    keys = sorted({key for run in runs for key in run.settings})
    telling = [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]
    groups: dict[str, list[LoggedRun]] = {}
    for run in runs:
        parts = [f"{key}={run.settings[key]}" for key in telling if key in run.settings]
        groups.setdefault(" ".join([run.method, *parts]), []).append(run)
    return groups


def mean_and_spread(runs: Sequence[LoggedRun]) -> dict[str, tuple[float, float | None]]:
    totals = [run.totals() for run in runs]
    columns = {name: [total[name] for total in totals] for name in totals[0]}
    return {
        name: (
            fmean(values),
            stdev(values) if len(values) > 1 and math.isfinite(sum(values)) else None,
        )
        for name, values in columns.items()
    }
