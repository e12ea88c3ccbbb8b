"""`fedahp demo`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from fedahp_plugins import Config
from fedahp_plugins.lab.commands.flags import add_flags, given
from fedahp_plugins.lab.display import console, print_summaries, progress
from fedahp_plugins.lab.experiment import Experiment, workload
from fedahp_plugins.lab.simulation import simulate
from fedahp_plugins.lab.task import Task

_TARGET_FLOPS = 0.5


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, Experiment, "changes to the workload")


def main(arguments: Namespace) -> None:
    task = Task(workload("digits", **{"model": "mlp"} | given(arguments, Experiment)), seed=0)
    console.print(f"scikit-learn's digits, dealt out unevenly to {task.experiment.clients} clients")
    summaries = []
    for config in Config(method="fedavg"), Config(target_flops=_TARGET_FLOPS):
        with progress(config.method, task.experiment.rounds) as show:
            summaries.append(simulate(task, config, on_round=show))
    print_summaries(summaries)
    theirs, ours = summaries
    share = f"{ours.flops / theirs.flops:.0%} of the" if ours.flops and theirs.flops else "fewer"
    console.print(
        f"Asked for target_flops={_TARGET_FLOPS}, FedAHP ends with {share} FLOPs, at "
        f"{ours.accuracy:.1%} accuracy to FedAvg's {theirs.accuracy:.1%}, and sends "
        f"{ours.saving:.0f}x fewer bytes.",
        soft_wrap=True,
    )
