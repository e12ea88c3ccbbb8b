"""Measure the defaults against FedAvg, and rewrite the tables of docs/figures.md.

Each result goes into results.json, as a score and a saving. FedAvg's and the peers' do not change
with our code, so they are kept; FedAvg runs only where it has none.
"""

import argparse
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, harmonic_mean
from typing import NamedTuple

import torch

import fedahp_plugins as ahp
from fedahp_plugins.lab.experiment import workload
from fedahp_plugins.lab.simulation import simulate
from fedahp_plugins.lab.task import Task
from tests.benchmarks import flower_strategies, hard_jobs, lora, new_jobs, other_jobs

RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[2] / "docs" / "figures.md"


class Row(NamedTuple):
    table: str
    job: str
    #: From the job, a seed, the data's folder and options, to a score and a saving.
    run: Callable
    seeds: tuple[int, ...] = (50, 51, 52)
    #: Under "held", both methods train from the same weights, which makes a comparison closer.
    start: str = "held"
    is_loss: bool = False
    #: Too long for the hour that the others take together.
    long: bool = False


def run_workload(name, seed, folder, **options):
    images = {"data": f"{folder}/cifar10-jpeg"} if workload(name).data == "cifar10" else {}
    task = Task(workload(name, data_dir=folder, **images), seed)
    summary = simulate(task, ahp.Config(seed=seed, **options), cores=1)
    return 100 * summary.accuracy, summary.saving


#: One seed's difference from FedAvg is mostly chance, so these get more.
CHAOTIC = "regression", "transformer", "recommender", "experts"
WORKLOAD = partial(Row, "workloads", run=run_workload, start="seed")
ROWS = [
    WORKLOAD("wide", seeds=(20, 21, 22)),
    WORKLOAD("fashion", seeds=(2, 3, 4)),
    WORKLOAD("fashion", seeds=(0,), start="send"),
    WORKLOAD("devices", seeds=(30, 31, 32), long=True),
    WORKLOAD("silos", start="held"),
    WORKLOAD("silos", seeds=(10, 11, 12), start="held"),  # the peers' seeds
    WORKLOAD("finetune", seeds=(0,), start="held", long=True),
    WORKLOAD("resnet", seeds=(0,), long=True),
    Row("workloads", "lora", lora.run, (20,), is_loss=True),
    *(Row("jobs", job, hard_jobs.run, is_loss="regression" in job) for job in hard_jobs.JOBS),
    *(
        Row(
            "jobs",
            job,
            other_jobs.run,
            tuple(range(50, 58 if job in CHAOTIC else 53)),
            is_loss=True,
        )
        for job in other_jobs.QUICK
    ),
    Row("jobs", "segmentation", other_jobs.run, (20,), is_loss=True),
    Row("jobs", "pretrained", other_jobs.run, (20,), is_loss=True, long=True),
    *(Row("new", job, new_jobs.run, is_loss=True) for job in new_jobs.JOBS),
    *(Row("rules", job, flower_strategies.run, (1, 2, 3)) for job in flower_strategies.JOBS),
]


def measure(row, folder, results):
    runs = results.setdefault(row.job, {})
    for seed in row.seeds:
        for key, method, start in ("FedAvg", "fedavg", "send"), (row.start, "fedahp", row.start):
            if method == "fedahp" or str(seed) not in runs.get(key, {}):
                score, saving = row.run(row.job, seed, folder, method=method, start=start)
                runs.setdefault(key, {})[str(seed)] = [float(f"{score:.5g}"), round(saving, 1)]
                print(f"{row.job}, seed {seed}, {method}: {score:.5g}, {saving:.1f}x", flush=True)
                lines = [f"{json.dumps(job)}: {json.dumps(own)}" for job, own in results.items()]
                RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def cells(row, runs):
    """None for a row that has not been measured."""
    if not all(str(seed) in runs.get(row.start, {}) for seed in row.seeds):
        return None
    theirs, ours = ([runs[key][str(s)] for s in row.seeds] for key in ("FedAvg", row.start))
    gaps = [
        100 * (own / other - 1) if row.is_loss else own - other
        for (own, _), (other, _) in zip(ours, theirs, strict=True)
    ]
    form, unit = ("#.4g", "% loss") if row.is_loss else (".2f", "")
    gap = f"{fmean(gaps):+.2f}{unit}"
    if len(gaps) > 1:
        gap += f" ({min(gaps):+.1f} to {max(gaps):+.1f})"
    scores = [format(fmean(score for score, _ in side), form) for side in (theirs, ours)]
    saving = harmonic_mean(saving for _, saving in ours)
    return [f"`{row.job}`", f"`{row.start}`", str(len(gaps)), *scores, gap, f"{saving:,.0f}x"]


def peer_cells(results):
    for job, runs in results.items():
        for name, (score, saving) in runs.get("peers", {}).items():
            yield [f"`{job}`", name, f"{score:.2f}", f"{saving:,.0f}x"]


def rewrite_page(results):
    """A table follows a comment with its name, and keeps its heading."""
    tables = {"peers": list(peer_cells(results))}
    for row in ROWS:
        tables.setdefault(row.table, []).append(cells(row, results.get(row.job, {})))

    def table(match):
        lines = (f"| {' | '.join(line)} |\n" for line in tables[match[2]] if line)
        return match[1] + "".join(lines)

    pattern = r"(<!-- (\w+) -->\n\|.*\n\|.*\n)(?:\|.*\n)*"
    PAGE.write_text(re.sub(pattern, table, PAGE.read_text()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="or tables; default: all but the long jobs")
    parser.add_argument("--data-dir", default="data", help="torchvision's, and cifar10-jpeg")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - {name for row in ROWS for name in row[:2]}:
        parser.error(f"no job or table is called {unknown}")
    torch.set_num_threads(1)
    results = json.loads(RESULTS.read_text())
    for row in ROWS:
        in_table = not row.long and (row.table in arguments.jobs or not arguments.jobs)
        if in_table or row.job in arguments.jobs:
            measure(row, arguments.data_dir, results)
    rewrite_page(results)


if __name__ == "__main__":
    main()
