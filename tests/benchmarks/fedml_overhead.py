"""Processor time of a round in FedML's simulator, with training left out, with us and without.

    .venv-fedml/bin/python -m tests.benchmarks.fedml_overhead

Two clients, on one core. Cross-silo has no such baseline: FedML alone spins while it waits.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import yaml

from tests.fedml.jobs import SETTINGS, flags, offline
from tests.hosts.overhead import CLIENTS, HEADING, MODELS, Meter


def measure():
    import fedml  # only where it cannot call its maker's cloud
    from fedml.ml.trainer.my_model_trainer_classification import ModelTrainerCLS

    from fedahp_fedml import FedAHPRunner

    fedml.core.mlops.fetch_config = lambda *_: None
    args = fedml.init(check_env=False, should_init_logs=False)
    torch.set_num_threads(1)
    (model, example), meter = MODELS[args.model][0](), Meter()
    # FedML's own simulator takes no trainer but this one.
    ModelTrainerCLS.train = lambda self, *_: meter.train(self.model)
    ModelTrainerCLS.test = lambda *_: {"test_correct": 1, "test_loss": 1, "test_total": 1}
    batches = [(example, torch.zeros(1))]
    local, sizes = dict.fromkeys(range(CLIENTS), batches), dict.fromkeys(range(CLIENTS), 1)
    dataset = [CLIENTS, CLIENTS, batches, batches, sizes, local, local, 10]
    FedAHPRunner(args, torch.device("cpu"), dataset, model).run()
    print(meter.row(args.model, args.fedahp["method"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--methods", nargs="+", default=["off", "fedahp"])
    arguments = parser.parse_args()
    print(HEADING)
    with tempfile.TemporaryDirectory() as scratch, offline(Path(scratch)) as net:
        for name in arguments.models:
            for method in arguments.methods:
                # A constant score must not pass for convergence, and bring a prune.
                section = {"method": method, "rho_total": 0}
                settings = SETTINGS | {"model": name, "comm_round": MODELS[name][1]}
                config = Path(scratch, "job.yaml")
                config.write_text(
                    yaml.safe_dump({"common_args": settings, "fedahp_args": {"fedahp": section}})
                )
                command = [sys.executable, "-m", __spec__.name, *flags(config, 0)]
                print(net.run("job", command, 3600).splitlines()[-1], flush=True)


if __name__ == "__main__":
    measure() if "--cf" in sys.argv else main()
