"""A target against its honest alternatives: `python -m tests.benchmarks.pruning JOB ARMS [SEEDS]`.

JOB is `resnet` (the workload; DATA_DIR holds cifar10-jpeg) or `encoder`. ARMS, joined by commas:
fedavg, target, narrow (uniformly, from the start), late (one cut; after fedavg), and on `resnet`
fedahp-paper.

`resnet` trains on a GPU if there is one, where a narrow model's step is no quicker. So a step of
each shape is also timed on one core, and weighted by the examples that clients trained it on.
"""

import ast
import os
import sys
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from timeit import timeit

import numpy as np
import torch
import torch_pruning as tp
from torch.nn.functional import cross_entropy

import fedahp_plugins as ahp
from fedahp_loop import Federation
from fedahp_plugins.lab.experiment import workload
from fedahp_plugins.lab.partition import partition
from fedahp_plugins.lab.task import Task
from fedahp_plugins.structure.flops import count_flops


class ResNet:
    target, rounds = 0.25, 40

    def __init__(self, seed):
        data = Path(os.environ.get("DATA_DIR", "data"), "cifar10-jpeg")
        self.task = Task(workload("resnet", data=str(data)), seed)
        self.model, self.example = self.task.make_model(), self.task.example_inputs
        self.test_labels = torch.from_numpy(self.task.test.labels)
        self.cohort, self.paces = self.task.cohort, {}

    def train(self, client, model, number):
        shard = self.task.shard(client)
        return len(shard), self.task.trainer.train(model, shard, client, number)["loss"]

    def pace(self, model):
        """The time of a step on a processor, as a share of the whole model's. They take turns."""
        shapes = tuple(weight.shape for weight in model.parameters())
        if shapes not in self.paces:
            trainer = replace(self.task.trainer, device="cpu")
            pair = [ahp.copy_model(each).cpu() for each in (model, self.model)]
            steps = [partial(trainer.train, each, self.task.test[:128], 0, 0) for each in pair]
            times = [
                [timeit(step, timer=time.process_time, number=1) for step in steps]
                for _ in range(3)
            ]
            self.paces[shapes] = np.divide(*np.min(times, 0))
        return self.paces[shapes]

    @torch.no_grad()
    def hits(self, model):
        batches = self.task.trainer.inputs(self.task.test).split(250)
        return torch.cat([model(batch).argmax(1).cpu() for batch in batches]) == self.test_labels

    def validate(self, model):
        return self.task.trainer.evaluate(model, self.task.validation)["accuracy"]

    def stays_whole(self, name, _):
        return name == "fc"


class Encoder:
    """MiniLM learns which of four packages a line of documentation is from."""

    target, rounds = 0.5, 8
    name = "sentence-transformers/all-MiniLM-L6-v2"

    def __init__(self, seed):
        import transformers

        packages = ["sklearn", "scipy", "matplotlib", "torch"]
        texts = [line for package in packages for line in _summaries(package)[:900]]
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        options = {"padding": "max_length", "truncation": True, "max_length": 16}
        self.tokens = dict(tokenizer(texts, return_tensors="pt", **options))
        self.labels, self.seed = torch.arange(4).repeat_interleave(900), seed
        rng = np.random.default_rng(seed)
        self.held_out, rows = np.split(rng.permutation(len(texts)), [2000])
        self.test_labels = self.labels[self.held_out]
        shards = partition(self.labels[rows].numpy(), 4, "dirichlet", 5.0, rng)
        self.shards = [rows[shard] for shard in shards]
        torch.manual_seed(seed)
        build = transformers.AutoModelForSequenceClassification.from_pretrained
        self.model, self.example = build(self.name, num_labels=4), self.batch(rows[:2])
        self.model.bert.embeddings.requires_grad_(False)

    def batch(self, rows):
        return {name: tokens[rows] for name, tokens in self.tokens.items()}

    def stays_whole(self, name, layer):
        """Only the feed-forward blocks shrink."""
        return hasattr(layer, "weight") and not name.endswith("intermediate.dense")

    def cohort(self, number):
        return range(4)

    def train(self, client, model, number):
        torch.manual_seed(self.seed * 10_000 + number * 10 + client)
        shard = self.shards[client]
        optimizer = torch.optim.AdamW(model.parameters(), 2e-4, fused=True)
        for rows in np.array_split(shard[torch.randperm(len(shard))][:160], 10):
            optimizer.zero_grad()
            loss = cross_entropy(model(**self.batch(rows)).logits, self.labels[rows])
            loss.backward()
            optimizer.step()
        return len(shard), loss.item()

    def pace(self, model):
        return np.nan  # it trains on a processor, so the clock says it all

    @torch.no_grad()
    def hits(self, model):
        logits = [model(**self.batch(rows)).logits for rows in np.split(self.held_out, 40)]
        return torch.cat(logits).argmax(1) == self.test_labels


def _summaries(package):
    """The first lines of its docstrings, shuffled."""
    lines = set()
    for path in sorted(Path(__import__(package).__file__).parent.rglob("*.py"))[:400]:
        for node in ast.walk(ast.parse(path.read_bytes())) if "test" not in path.name else ():
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                lines.add((ast.get_docstring(node) or "").partition("\n")[0])
    lines = sorted(line for line in lines if len(line.split()) > 4)
    return np.random.default_rng(0).permutation(lines).tolist()


def cut_uniformly(model, job):
    """With torch-pruning's magnitude pruner, by the least ratio that meets the target."""
    whole = count_flops(model, job.example).total
    for ratio in np.arange(0.45, 1, 0.01):
        cut = ahp.copy_model(model).eval()
        ignored = [layer for name, layer in cut.named_modules() if job.stays_whole(name, layer)]
        importance = tp.importance.GroupMagnitudeImportance()
        options = {"pruning_ratio": ratio, "ignored_layers": ignored, "round_to": 8}
        tp.pruner.BasePruner(cut, job.example, importance, **options).step()
        if count_flops(cut, job.example).total <= job.target * whole:
            return cut.train()


class Arms:
    def __init__(self, job, seed):
        self.job, self.seed, self.late_round = job, seed, round(0.85 * job.rounds)
        #: FedAvg's model before the late cut, and what training took until then.
        self.branch = None

    def measure(self, arm):
        job, model, first, spent = self.job, self.job.model, 1, Counter()
        options = {"method": arm if arm.startswith("fed") else "fedavg"}
        if arm == "target":
            options = {"target_flops": job.target}
        elif arm == "late":
            (model, spent), first = self.branch, self.late_round
        if arm in ("narrow", "late"):
            model = cut_uniformly(model, job)
        config = ahp.Config(seed=self.seed, num_rounds=job.rounds, **options)
        federation, tests = Federation(model, job.example, config), []

        def train(number, client, model):
            pace, start = job.pace(model), time.process_time()
            examples, loss = job.train(client, model, number)
            spent.update(seconds=time.process_time() - start, whole=examples, paced=pace * examples)
            return examples, loss

        for number in range(first, job.rounds + 1):
            if arm == "fedavg" and number == self.late_round:
                self.branch = ahp.copy_model(federation.model), spent.copy()
            evaluate = job.validate if arm == "fedahp-paper" else None  # a target needs no score
            report = federation.round(job.cohort(number), partial(train, number), evaluate)
            if number > 0.9 * job.rounds:
                model, start = ahp.copy_model(federation.model).eval(), time.process_time()
                tests.append(job.hits(model).float())
                inference = time.process_time() - start
        share = report.flops / count_flops(job.model, job.example).total
        hits, labels = torch.stack(tests).mean(0), job.test_labels
        recalls = (100 * labels.bincount(hits) / labels.bincount()).numpy().round(1)
        print(
            f"{arm}, seed {self.seed}: accuracy {hits.mean():.2%}, {share:.1%} of the FLOPs, "
            f"training {spent['seconds']:.0f} s ({spent['paced'] / spent['whole']:.0%} by steps "
            f"on one core), test set {inference:.2f} s, recalls {recalls}",
            flush=True,
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for seed in map(int, sys.argv[3:] or ["0"]):
        arms = Arms({"resnet": ResNet, "encoder": Encoder}[sys.argv[1]](seed), seed)
        for arm in sys.argv[2].split(","):
            arms.measure(arm)
