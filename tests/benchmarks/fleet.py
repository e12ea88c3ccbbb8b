"""`fedahp run` with a simpler answer to stragglers, to set beside AdaPruneFL's.

    python -m tests.benchmarks.fleet uniform fleet --stragglers    # one ratio for all layers
    python -m tests.benchmarks.fleet drop fleet    # only the quicker half of each cohort

Dropping is given the true speeds, which AdaPruneFL has to learn.
"""

import sys

import numpy as np

from fedahp_plugins.lab.cli import main
from fedahp_plugins.lab.fleet import Fleet
from fedahp_plugins.lab.task import Task
from fedahp_plugins.policies.adaprunefl.solver import Shares

whole_cohort = Task.cohort


def one_ratio(shares, costs, budget, floor):
    for ratio in np.linspace(1, floor, 57):
        ratios = np.full(len(shares.weights), ratio)
        if costs @ shares.left(ratios) <= budget:
            break
    return ratios


def quicker_half(task, round_number):
    fleet = Fleet(task.experiment.fleet, task.experiment.clients, task.seed)
    cohort = whole_cohort(task, round_number)
    cohort.sort(key=lambda client: fleet.slowdown(client) * len(task.shard(client)))
    return sorted(cohort[: (len(cohort) + 1) // 2])


if __name__ == "__main__":
    owner, name, stand_in = {
        "uniform": (Shares, "solve", one_ratio),
        "drop": (Task, "cohort", quicker_half),
    }[sys.argv[1]]
    setattr(owner, name, stand_in)
    main(["run", *sys.argv[2:]])
