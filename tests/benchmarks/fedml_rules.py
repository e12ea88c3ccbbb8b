"""Accuracy and bytes of FedML's defences and of a user's own median, with one faulty client.

    .venv-fedml/bin/python -m tests.benchmarks.fedml_rules

The example's model and digits, in the simulator. FedML's own simulator ignores aggregators, so the
reference is `method: fedavg`, which hands each rule the exact weights.
"""

import argparse
import json
import runpy
import sys
import tempfile
from collections import OrderedDict
from pathlib import Path
from statistics import fmean

import torch
import yaml

from tests.fedml.jobs import EXAMPLE, Launcher, flags, offline

CLIENTS, FAULTY, ROUNDS = 7, 3, 30
RULES = {
    "mean": {},
    "own median": {"own_median": True},
    "krum": {"defense_type": "krum", "byzantine_client_num": 1},
    "multikrum": {"defense_type": "multikrum", "byzantine_client_num": 1, "krum_param_m": 3},
    "norm_diff_clipping": {"defense_type": "norm_diff_clipping", "norm_bound": 0.5},
}


def job():
    import fedml  # only where it cannot call its maker's cloud
    from fedml.ml.aggregator.default_aggregator import DefaultServerAggregator
    from fedml.ml.trainer.my_model_trainer_classification import ModelTrainerCLS

    from fedahp_fedml import FedAHPRunner

    class Trainer(ModelTrainerCLS):
        def train(self, *arguments):
            before = [weight.detach().clone() for weight in self.model.parameters()]
            super().train(*arguments)
            for weight, old in zip(self.model.parameters(), before, strict=True):
                if self.id == FAULTY:
                    weight.data.lerp_(old, 11)  # ten times its update, the wrong way

    class Median(DefaultServerAggregator):
        def aggregate(self, models):
            return OrderedDict(
                (name, torch.stack([state[name] for _, state in models]).median(0).values)
                for name in models[0][1]
            )

    fedml.core.mlops.fetch_config = lambda *_: None
    args, example = (
        fedml.init(check_env=False, should_init_logs=False),
        runpy.run_path(str(EXAMPLE / "main.py")),
    )
    dataset, model = example["load_data"](args), example["make_model"]()
    aggregator = Median(model, args) if hasattr(args, "own_median") else None
    runner = FedAHPRunner(
        args, torch.device("cpu"), dataset, model, Trainer(model, args), aggregator
    )
    runner.run()
    accuracy = fmean(report.accuracy for report in runner.reports[-5:])
    print(json.dumps([accuracy, sum(r.bytes_up + r.bytes_down for r in runner.reports)]))


def measure(launcher, rule, method, seed):
    settings = yaml.safe_load((EXAMPLE / "simulation.yaml").read_text())
    settings["common_args"]["random_seed"] = seed
    settings["train_args"] |= RULES[rule] | {
        "enable_defense": "defense_type" in RULES[rule],
        "client_num_in_total": CLIENTS,
        "client_num_per_round": CLIENTS,
        "comm_round": ROUNDS,
        "epochs": 1,
        "learning_rate": 0.2,
    }
    settings["fedahp_args"]["fedahp"] = {"method": method}
    config = launcher.net.directory / "job.yaml"
    config.write_text(yaml.safe_dump(settings))
    program = launcher.start(config.parent, Path(__file__).resolve(), *flags(config, 0))
    return json.loads(program.output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    arguments = parser.parse_args()
    print("| rule | exact | with us | exact, MB | with us, MB |")
    with tempfile.TemporaryDirectory() as scratch, offline(Path(scratch)) as net:
        launcher = Launcher(net)
        for rule in arguments.rules:
            exact, ours = (
                torch.tensor([measure(launcher, rule, method, s) for s in arguments.seeds]).mean(0)
                for method in ("fedavg", "fedahp")
            )
            cells = f"{exact[0]:.3f} | {ours[0]:.3f} | {exact[1] / 1e6:.1f} | {ours[1] / 1e6:.1f}"
            print(f"| {rule} | {cells} |", flush=True)


if __name__ == "__main__":
    job() if "--cf" in sys.argv else main()
