"""Accuracy against bytes, and the bytes and time that it takes to reach FedAvg's accuracy.

    python -m tests.benchmarks.frontier runs/fashion runs/peers --plot docs/frontier.svg

It reads the run logs of one workload, ours and those of `peers`; FedAvg must be among them. The
target is FedAvg's accuracy less one point. Seeds are averaged round by round.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from fedahp_plugins.lab.grouping import grouped, mean_and_spread
from fedahp_plugins.lab.logs import read_runs


def to_target(runs, target):
    """Round, megabytes and seconds at the first test that reaches the target."""
    scores = np.array([run.scores() for run in runs], dtype=float).mean(0)
    reached = np.flatnonzero(scores >= target)
    if not len(reached):
        return None
    rounds = int(reached[0]) + 1
    moved, seconds = (
        np.mean([sum(run.series(*names)[:rounds]) for run in runs])
        for names in (("bytes_up", "bytes_down"), ("seconds", "server_seconds"))
    )
    return rounds, moved / 1e6, seconds


def plot(points, level, path):
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.axhline(level, color="grey", linewidth=0.8, linestyle=":")
    for method, settings in sorted(points.items()):
        megabytes, accuracy = np.array(sorted(settings)).T
        best = accuracy >= np.maximum.accumulate(accuracy)  # the others are beaten on both counts
        (line,) = axes.plot(megabytes[best], accuracy[best], "o-", label=method)
        axes.plot(megabytes[~best], accuracy[~best], "o", color=line.get_color(), alpha=0.35)
    axes.set(xscale="log", xlabel="megabytes, both ways", ylabel="test accuracy, %")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False, loc="lower right")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    groups = grouped(read_runs(arguments.logs))
    fedavg = next(runs for runs in groups.values() if runs[0].method == "fedavg")
    level, points = mean_and_spread(fedavg)["score"][0], defaultdict(list)
    for label, runs in groups.items():
        totals = {name: mean for name, (mean, _) in mean_and_spread(runs).items()}
        points[runs[0].method].append((totals["megabytes"], 100 * totals["score"]))
        reached = to_target(runs, level - 0.01)
        print(
            f"{label}\n  {len(runs)} seeds: {totals['score']:.2%}, {totals['megabytes']:,.2f} MB, "
            f"{totals['saving']:.1f}x, {totals['seconds']:,.0f} s; target: "
            + ("round {}, {:,.2f} MB, {:,.0f} s".format(*reached) if reached else "not reached")
        )
    if arguments.plot:
        plot(points, 100 * level, arguments.plot)


if __name__ == "__main__":
    main()
