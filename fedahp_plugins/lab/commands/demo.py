"""`fedahp demo`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from fedahp_plugins import Config
from fedahp_plugins.lab.commands.flags import add_flags, given
from fedahp_plugins.lab.display import console, print_summaries, progress
from fedahp_plugins.lab.experiment import Experiment, workload
from fedahp_plugins.lab.simulation import simulate
from fedahp_plugins.lab.task import Task


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, Experiment, "changes to the workload")


def main(arguments: Namespace) -> None:
    task = Task(workload("digits", **given(arguments, Experiment)), seed=0)
    console.print(f"scikit-learn's digits, dealt out unevenly to {task.experiment.clients} clients")
    summaries = []
    for method in "fedavg", "fedahp":
        with progress(method, task.experiment.rounds) as show:
            summaries.append(simulate(task, Config(method=method), on_round=show))
    print_summaries(summaries)
