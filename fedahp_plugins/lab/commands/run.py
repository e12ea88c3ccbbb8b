"""`fedahp run`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from itertools import count
from pathlib import Path

from fedahp_plugins import Config, ConfigError
from fedahp_plugins.lab.commands.flags import add_flags, given, positive
from fedahp_plugins.lab.display import console, print_summaries, progress
from fedahp_plugins.lab.experiment import WORKLOADS, Experiment, workload
from fedahp_plugins.lab.simulation import simulate
from fedahp_plugins.lab.task import Task


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("workload", nargs="?", default="fashion", help=", ".join(WORKLOADS))
    parser.add_argument("--out", type=Path, help="a new folder for the log and the model")
    parser.add_argument("--cores", type=positive, help="default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    parser.add_argument("--prune-at", default="", metavar="ROUND:RATIO,...", help="force prunes")
    add_flags(parser, Experiment, "changes to the workload")
    add_flags(parser, Config, "the method (docs/options.md)", "num_rounds", "bounds", "checkpoint")


def main(arguments: Namespace) -> None:
    experiment = workload(arguments.workload, **given(arguments, Experiment))
    config = Config(**given(arguments, Config))
    prune_at = _forced_prunes(arguments.prune_at, experiment.rounds)
    out = _unused_folder(arguments.out, f"{arguments.workload}-{config.method}")
    task = Task(experiment, config.seed, arguments.device)
    with progress(config.method, None if experiment.open_ended else experiment.rounds) as show:
        summary = simulate(task, config, out, arguments.cores, prune_at, show)
    print_summaries([summary])
    if experiment.fleet:
        console.print(f"On the virtual clock, the run took {summary.seconds:,.0f} s")
    console.print(f"The log and the final model are in {out}", soft_wrap=True)


def _forced_prunes(text: str, rounds: int) -> dict[int, float]:
    problem = ConfigError(
        f"--prune-at cannot be '{text}'. Give rounds from 1 to {rounds}, each with a ratio "
        "between 0 and 1, as in 10:0.3,20:0.3."
    )
    try:
        pairs = [item.split(":") for item in text.split(",") if item.strip()]
        prunes = {int(number): float(ratio) for number, ratio in pairs}
    except ValueError:
        raise problem from None
    if not all(1 <= number <= rounds and 0 < ratio < 1 for number, ratio in prunes.items()):
        raise problem
    return prunes


def _unused_folder(chosen: Path | None, name: str) -> Path:
    if chosen is None:
        return next(path for n in count(1) if not (path := Path("runs", f"{name}-{n}")).exists())
    if chosen.exists() and (not chosen.is_dir() or any(chosen.iterdir())):
        raise ConfigError(
            f"{chosen} is not empty, and a run would overwrite it. Choose a new --out."
        )
    return chosen
