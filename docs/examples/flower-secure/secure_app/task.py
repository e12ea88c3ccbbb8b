"""The workload that the run config names."""

from flwr.app import Context

from fedahp_plugins.lab.experiment import workload
from fedahp_plugins.lab.task import Task


def task_of(context: Context) -> Task:
    config = context.run_config
    nodes, images, folder = config["nodes"], config["images"], config["data-dir"]
    changes = {"clients": nodes, "cohort": nodes, "train_size": images, "data_dir": folder}
    return Task(workload(str(config["workload"]), **changes), seed=0)
