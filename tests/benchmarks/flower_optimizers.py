"""Do Flower's server optimizers learn as well through our codec as without us?

    python -m tests.benchmarks.flower_optimizers --data-dir data

It runs the example app's nodes in one process, on a cut-down `fashion`, with the same cohorts.
"""

import argparse
import logging
import random
import sys
from statistics import fmean

import torch
from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import strategy as strategies

from fedahp_flower import FedAHPStrategy
from tests.flower.cluster import EXAMPLES
from tests.flower.local import LocalGrid

CLIENTS, ROUNDS = 20, 30
SETTINGS = {
    "FedAvgM": {"server_momentum": 0.7},
    "FedAdam": {"eta": 0.01},
    "FedYogi": {},
    "FedAdagrad": {"eta": 0.02},
}


def run(name, config):
    """Test accuracy in percent over the last tenth of the rounds, and the bytes moved."""
    from workload_app.client_app import app
    from workload_app.task import task_of

    grid = LocalGrid([app] * CLIENTS, config)
    task = task_of(grid.nodes[grid.node_id(0)].context)
    model, accuracies = task.make_model(), []

    def evaluate(number, arrays):
        model.load_state_dict(arrays.to_torch_state_dict())
        if number in task.last_tenth:
            accuracies.append(task.trainer.evaluate(model, task.test)["accuracy"])
        return MetricRecord(task.trainer.evaluate(model, task.validation))

    random.seed(task.seed)
    inner = getattr(strategies, name)(fraction_train=0.5, fraction_evaluate=0, **SETTINGS[name])
    strategy = FedAHPStrategy(inner, model, task.example_inputs, config)
    strategy.start(grid, ArrayRecord(model.state_dict()), ROUNDS, evaluate_fn=evaluate)
    return 100 * fmean(accuracies), grid.bytes["train"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="data")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--strategies", nargs="+", default=list(SETTINGS))
    arguments = parser.parse_args()
    sys.path.append(str(EXAMPLES / "flower"))
    logging.getLogger("flwr").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    config = {
        "workload": "fashion",
        "workload-data-dir": arguments.data_dir,
        "workload-clients": CLIENTS,
        "workload-rounds": ROUNDS,
        "workload-train-size": 6000,
        "workload-validation-size": 500,
        "workload-test-size": 5000,
    }
    print("| strategy | off, by seed | on, by seed | mean change | bytes, on |")
    for name in arguments.strategies:
        off, on = (
            [
                run(name, config | {"fedahp-method": method, "fedahp-seed": seed})
                for seed in range(arguments.seeds)
            ]
            for method in ("off", "fedahp")
        )
        lists = [", ".join(f"{accuracy:.1f}" for accuracy, _ in runs) for runs in (off, on)]
        change = fmean(a for a, _ in on) - fmean(a for a, _ in off)
        megabytes = fmean(size for _, size in on) / 1e6
        print(f"| {name} | {lists[0]} | {lists[1]} | {change:+.1f} | {megabytes:.1f} MB |")


if __name__ == "__main__":
    main()
