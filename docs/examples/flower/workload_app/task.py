"""The workload that the run config names."""

from functools import lru_cache

from flwr.app import Context

from fedahp_plugins.lab.experiment import Experiment, workload
from fedahp_plugins.lab.task import Task


def task_of(context: Context) -> Task:
    config = context.run_config
    changes = {
        key.removeprefix("workload-").replace("-", "_"): value
        for key, value in config.items()
        if key.startswith("workload-") and value != ""
    }
    return _load(workload(str(config["workload"]), **changes), int(config["fedahp-seed"]))


@lru_cache(maxsize=1)  # a simulation's worker serves many nodes
def _load(experiment: Experiment, seed: int) -> Task:
    return Task(experiment, seed)
