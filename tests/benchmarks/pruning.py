"""A target against its honest alternatives: `python -m tests.benchmarks.pruning JOB ARMS [SEEDS]`.

JOB is `resnet` (the workload; DATA_DIR holds cifar10-jpeg) or `encoder`. ARMS, joined by commas:
fedavg, target, narrow (uniformly, from the start), late (one uniform cut), fedahp-paper.
"""

import ast
import os
import sys
import time
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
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
        self.cohort = self.task.cohort

    def train(self, client, model, number):
        shard = self.task.shard(client)
        return len(shard), self.task.trainer.train(model, shard, client, number)["loss"]

    def test(self, model):
        return self.task.trainer.evaluate(model, self.task.test)["accuracy"]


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
        shards = partition(self.labels[rows].numpy(), 4, "dirichlet", 5.0, rng)
        self.shards = [rows[shard] for shard in shards]
        torch.manual_seed(seed)
        build = transformers.AutoModelForSequenceClassification.from_pretrained
        self.model, self.example = build(self.name, num_labels=4), self.batch(rows[:2])
        self.model.bert.embeddings.requires_grad_(False)

    def batch(self, rows):
        return {name: tokens[rows] for name, tokens in self.tokens.items()}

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

    @torch.no_grad()
    def test(self, model):
        logits = [model(**self.batch(rows)).logits for rows in np.split(self.held_out, 40)]
        return (torch.cat(logits).argmax(1) == self.labels[self.held_out]).float().mean().item()


def _summaries(package):
    """The first lines of its docstrings, shuffled."""
    lines = set()
    for path in sorted(Path(__import__(package).__file__).parent.rglob("*.py"))[:400]:
        for node in ast.walk(ast.parse(path.read_bytes())) if "test" not in path.name else ():
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                lines.add((ast.get_docstring(node) or "").partition("\n")[0])
    lines = sorted(line for line in lines if len(line.split()) > 4)
    return np.random.default_rng(0).permutation(lines).tolist()


def cut_uniformly(server, job):
    """By the least ratio that meets the target, keeping the filters of largest norm."""
    run = server.run
    for ratio in np.arange(0.4, 1, 0.01):
        widths = {name: round(len(kept) * (1 - ratio)) for name, kept in run.kept.items()}
        if count_flops(run.narrowed(widths), job.example).total <= job.target * run.flops.total:
            return run.narrow(widths)


def measure(job, arm, seed):
    options = {"method": arm if arm.startswith("fed") else "fedavg"}
    if arm == "target":
        options = {"target_flops": job.target}
    config = ahp.Config(seed=seed, num_rounds=job.rounds, **options)
    federation, training, accuracies = Federation(job.model, job.example, config), [], []
    whole = federation.server.run.flops.total
    for number in range(1, job.rounds + 1):
        if number == {"narrow": 1, "late": round(0.85 * job.rounds)}.get(arm):
            cut_uniformly(federation.server, job)

        def train(client, model, number=number):
            start = time.process_time()
            result = job.train(client, model, number)
            training.append(time.process_time() - start)
            return result

        scored = arm == "fedahp-paper"  # a target needs no score
        report = federation.round(job.cohort(number), train, job.test if scored else None)
        if number > 0.9 * job.rounds:
            model, start = ahp.copy_model(federation.model).eval(), time.process_time()
            accuracies.append(job.test(model))
            inference = time.process_time() - start
    print(
        f"{arm}, seed {seed}: accuracy {fmean(accuracies):.2%}, {report.flops / whole:.1%} of the "
        f"FLOPs, training {sum(training):.0f} s, test set {inference:.2f} s",
        flush=True,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for seed in map(int, sys.argv[3:] or ["0"]):
        job = {"resnet": ResNet, "encoder": Encoder}[sys.argv[1]](seed)
        for arm in sys.argv[2].split(","):
            measure(job, arm, seed)
