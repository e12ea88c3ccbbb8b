"""Each answer to stragglers, by the counted clock.

    python -m tests.benchmarks.fleet tiers --data-dir data --answers fedavg,everything --seeds 0,1,2

FedAvg runs its rounds first, and sets the target. Runs are kept under --out, and not made twice.
Dropping is given the true speeds, which the others have to learn.
"""

import argparse
import json
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

import fedahp_plugins as ahp
from fedahp_plugins.lab.experiment import WORKLOADS, workload
from fedahp_plugins.lab.simulation import simulate
from fedahp_plugins.lab.target import first_to_reach
from fedahp_plugins.lab.task import Task
from fedahp_plugins.policies.adaprunefl import deadline

HERE, MODELS = Path(__file__).parent, "tests.benchmarks.fleet"
COMMON = {"clients": 50, "cohort": 10, "train_size": 32000, "validation_size": 500}
COMMON |= {"test_size": 2500, "test_every": 1, "clock": "counted", "rounds": 100}
FLEETS = {
    "tuning": {"fleet": "mixed", "model": f"{MODELS}:normed_mlp"},
    "tiers": {"fleet": str(HERE / "tiers.csv"), "model": f"{MODELS}:residual_cnn"},
    "labels": {"fleet": "mixed", "slow_classes": 3, "model": f"{MODELS}:small_mlp"},
    "resnet": {"fleet": "mixed", "model": f"{MODELS}:quarter_resnet18", "data": "cifar10"}
    | {"train_size": None, "validation_size": 1000, "test_size": 2000, "rounds": 40},
}
FLEETS["fleet"] = WORKLOADS["fleet"] | {"train_size": None, "test_every": 1}
ANSWERS = {
    "fedavg": {"method": "fedavg"},
    "longer": {"method": "fedavg"},  # for as many rounds as the others
    "adaprunefl": {"method": "adaprunefl"},
    "codec": {},
    "drop": {},
    "widths": {"stragglers": True, "min_steps": 1},
    "steps": {"stragglers": True, "min_keep": 1},
    "everything": {"stragglers": True},
}


def small_mlp(norm=nn.Identity):
    layers = nn.Linear(196, 128), norm(128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()
    return nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), *layers, nn.Linear(64, 10))


def normed_mlp():
    return small_mlp(nn.BatchNorm1d)


class Block(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


def residual_cnn():
    def normed(*shape, **options):
        return nn.Conv2d(*shape, bias=False, **options), nn.BatchNorm2d(shape[1])

    stem = nn.Sequential(*normed(1, 16, 4, stride=4), nn.ReLU())
    block = Block(*normed(16, 16, 3, padding=1), nn.ReLU(), *normed(16, 16, 1))
    head = nn.Sequential(nn.Flatten(), nn.Linear(16 * 49, 32), nn.ReLU(), nn.Linear(32, 10))
    return nn.Sequential(OrderedDict(stem=stem, block=block, head=head))


def quarter_resnet18():
    """With a quarter of the channels: a sixteenth of the weights and of the work alike."""
    layers = [nn.Conv2d(3, 16, 7, 2, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    layers += [nn.MaxPool2d(3, 2, 1), BasicBlock(16, 16), BasicBlock(16, 16)]
    for width in 32, 64, 128:
        skip = nn.Sequential(nn.Conv2d(width // 2, width, 1, 2, bias=False), nn.BatchNorm2d(width))
        layers += [BasicBlock(width // 2, width, 2, skip), BasicBlock(width, width)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


class Scored(Task):
    """With each class's recall."""

    @torch.no_grad()
    def evaluate(self, model, round_number, last=False):
        labels = torch.from_numpy(self.test.labels)
        hits = (model.eval()(self.trainer.inputs(self.test)).argmax(1).cpu() == labels).float()
        recalls = (labels.bincount(hits) / labels.bincount()).tolist()
        tests = {f"class_{label}": recall for label, recall in enumerate(recalls)}
        tests["test_accuracy"] = hits.mean().item()
        return self.trainer.evaluate(model, self.validation) | tests


class QuickerHalf(Scored):
    def cohort(self, round_number):
        cohort = super().cohort(round_number)
        cohort.sort(key=lambda client: self.fleet.slowdown(client) * len(self.shard(client)))
        return sorted(cohort[: (len(cohort) + 1) // 2])


def curve(folder, answer, seed, **changes):
    """A row for each round: the time, the accuracy, and the recalls."""
    path = folder / f"{answer}-{seed}-{changes['rounds']}.json"
    if not path.exists():
        task = (QuickerHalf if answer == "drop" else Scored)(workload("fashion", **changes), seed)
        reports = []
        simulate(task, ahp.Config(seed=seed, **ANSWERS[answer]), cores=1, on_round=reports.append)
        names = ["test_accuracy", *(f"class_{label}" for label in range(10))]
        rows = [[r.seconds + r.server_seconds, *(r.metrics[n] for n in names)] for r in reports]
        path.write_text(json.dumps(rows))
    rows = np.array(json.loads(path.read_text()))
    rows[:, 0] = rows[:, 0].cumsum()
    return rows


def end(rows):
    return 100 * rows[-len(rows) // 10 :, 1:].mean(0)


def seconds_to(rows, target):
    index = first_to_reach((100 * rows[:, 1]).tolist(), target)
    return np.nan if index is None else rows[index, 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fleet", choices=FLEETS)
    parser.add_argument("--answers", default=",".join(ANSWERS))
    parser.add_argument("--seeds", default="0")
    parser.add_argument("--rounds", type=int, help="for all but FedAvg")
    parser.add_argument("--data", help="a folder of images")
    parser.add_argument("--data-dir", default="data")
    parser.add_argument("--out", type=Path, default="runs/fleets")
    arguments = parser.parse_args()
    folder, seeds = arguments.out / arguments.fleet, [*map(int, arguments.seeds.split(","))]
    folder.mkdir(parents=True, exist_ok=True)
    job = COMMON | FLEETS[arguments.fleet] | {"data_dir": arguments.data_dir}
    job |= {"data": arguments.data} if arguments.data else {}
    deadline._WORTH_SECONDS = 0  # these models take milliseconds, and this clock has no jitter
    bases = [curve(folder, "fedavg", seed, **job) for seed in seeds]
    print("| answer | sooner to target | sooner to end | accuracy | against FedAvg | worst class |")
    for answer in arguments.answers.split(","):
        rounds = job["rounds"] if answer == "fedavg" else arguments.rounds or job["rounds"]
        runs = [curve(folder, answer, seed, **job | {"rounds": rounds}) for seed in seeds]
        sooner, shorter, ends, gaps = [], [], [], []
        for base, run in zip(bases, runs, strict=True):
            target = end(base)[0] - 1
            sooner.append(f"{seconds_to(base, target) / seconds_to(run, target):.1f}x")
            shorter.append(base[-1, 0] / run[-1, 0])
            ends.append(end(run)[0])
            gaps.append(end(run) - end(base))
        gap = np.mean(gaps, 0)
        cells = [answer, ", ".join(sooner).replace("nanx", "never"), f"{np.mean(shorter):.1f}x"]
        cells += [f"{np.mean(ends):.2f}", f"{gap[0]:+.2f}", f"{gap[1:].min():+.1f}"]
        print("|", " | ".join(cells), "|", flush=True)
    scatter = np.mean([100 * base[-len(base) // 10 :, 2:].std(0) for base in bases], 0)
    print("FedAvg's recalls scatter over its last tenth by", scatter.round(1))


if __name__ == "__main__":
    main()
