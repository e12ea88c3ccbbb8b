"""`fedahp compare`."""

from __future__ import annotations

import itertools
import json
import multiprocessing
import re
from argparse import ArgumentParser, Namespace
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from fedahp_plugins import Config, ConfigError, FedAHPError
from fedahp_plugins.lab.commands.flags import add_flags, given, positive
from fedahp_plugins.lab.commands.report import write_report
from fedahp_plugins.lab.display import console
from fedahp_plugins.lab.experiment import WORKLOADS, Experiment, workload
from fedahp_plugins.lab.presets import PRESETS
from fedahp_plugins.lab.simulation import simulate
from fedahp_plugins.lab.task import Task
from fedahp_plugins.lab.workers import available_cores
from fedahp_plugins.options import nearest


@dataclass(frozen=True)
class _Cell:
    folder: Path
    experiment: Experiment
    config: Config


def add_arguments(parser: ArgumentParser) -> None:
    names = ", ".join([*WORKLOADS, *PRESETS])
    parser.add_argument("workload", nargs="?", default="fashion", help=f"or a preset: {names}")
    parser.add_argument("--methods", default="fedavg,fedahp", help="add a plugin as METHOD+PLUGIN")
    parser.add_argument("--seeds", default="0")
    parser.add_argument("--vary", action="append", default=[], metavar="OPTION=A,B,...")
    parser.add_argument("--out", type=Path, help="run again with the same folder to go on")
    parser.add_argument("--cores", type=positive, default=available_cores())
    add_flags(parser, Experiment, "changes to the workload")
    skipped = "method", "seed", "num_rounds", "bounds", "log", "checkpoint"
    add_flags(parser, Config, "options for all methods", *skipped)


def expand(argv: list[str]) -> list[str]:
    """A preset's name stands for its arguments; those after it win."""
    if argv and argv[0] in PRESETS:
        return [*PRESETS[argv[0]].split(), "--out", f"runs/{argv[0]}", *argv[1:]]
    return argv


def main(arguments: Namespace) -> None:
    out = arguments.out or Path("runs", f"compare-{arguments.workload}")
    cells = _cells(arguments, out)
    todo = [cell for cell in cells if not _is_done(cell)]
    console.print(f"{len(cells)} runs, of which {len(cells) - len(todo)} are already done")
    count = max(min(arguments.cores, len(todo)), 1)
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))
    failures = []
    try:
        futures = {pool.submit(_run, cell, arguments.cores // count): cell for cell in todo}
        for future in as_completed(futures):
            name = futures[future].folder.name
            try:
                console.print(f"{name}: {future.result()}", soft_wrap=True)
            except FedAHPError as error:
                failures.append(f"{name}: {error}")
    finally:
        pool.shutdown(cancel_futures=True)
    if failures:
        raise ConfigError("Some runs failed; the others are kept.\n" + "\n".join(failures))
    write_report([cell.folder for cell in cells], out / "report.html")


def _items(text: str) -> list[str]:
    return list(dict.fromkeys(item.strip() for item in text.split(",") if item.strip()))


def _cells(arguments: Namespace, out: Path) -> list[_Cell]:
    varied = {}
    for text in arguments.vary:
        name, _, values = text.partition("=")
        name, known = (
            name.strip().replace("-", "_"),
            [*Experiment.model_fields, *Config.model_fields],
        )
        if name not in known or not _items(values):
            raise ConfigError(
                f"--vary takes OPTION=A,B, not '{text}'. {nearest(name, known, False)}"
            )
        varied[name] = _items(values)
    cells = []
    for seed, method, *values in itertools.product(
        _items(arguments.seeds), _items(arguments.methods), *varied.values()
    ):
        changes = dict(zip(varied, values, strict=True))
        options = Namespace(**vars(arguments) | changes)
        base, *plugins = method.split("+")
        config = Config(**given(options, Config) | {"method": base, "seed": seed})
        name = "_".join(
            [method, *(f"{key}={value}" for key, value in changes.items()), f"seed={seed}"]
        )
        cells.append(
            _Cell(
                out / re.sub(r"[^\w.+=-]", "-", name),
                workload(arguments.workload, **given(options, Experiment)),
                config.replace(plugins=(*config.plugins, *plugins)),
            )
        )
    if not cells:
        raise ConfigError("There is nothing to run. Name at least one method and one seed.")
    return cells


def _is_done(cell: _Cell) -> bool:
    path = cell.folder / "summary.json"
    if not path.exists():
        return False
    stored = json.loads(path.read_text(encoding="utf-8"))
    if Experiment(**stored["experiment"]).model_dump() != cell.experiment.model_dump() or (
        Config(**stored["config"]).model_dump() != cell.config.model_dump()
    ):
        raise ConfigError(f"{cell.folder} holds a run with other settings. Choose a new --out.")
    return True


def _run(cell: _Cell, cores: int) -> str:
    log = cell.folder / "log.jsonl"
    if log.exists():
        log.replace(log.with_suffix(".interrupted"))
    summary = simulate(Task(cell.experiment, cell.config.seed), cell.config, cell.folder, cores)
    reached = f"accuracy {summary.accuracy:.2%} after {summary.seconds:,.0f} s"
    return f"{reached}, {summary.saving:.1f}x fewer bytes"
