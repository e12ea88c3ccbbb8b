"""Runs to a time or to an accuracy, on the counted clock."""

import csv

import numpy as np
import pytest

from fedahp_plugins import Config, ConfigError
from fedahp_plugins.lab.cli import main
from fedahp_plugins.lab.experiment import workload
from fedahp_plugins.lab.simulation import simulate
from fedahp_plugins.lab.target import first_to_reach
from fedahp_plugins.lab.task import Task

SMALL = {"clients": 10, "cohort": 2, "epochs": 1, "fleet": "mixed", "clock": "counted"}


def run(log=None, **changes):
    task, reports = Task(workload("digits", **SMALL | changes), 0, "cpu"), []
    summary = simulate(task, Config(method="fedavg", log=log), None, 1, on_round=reports.append)
    return summary, reports


def test_one_lucky_test_reaches_no_target():
    assert first_to_reach([0.1, 0.9, 0.1, 0.1, 0.1, 0.1], 0.5) is None
    assert first_to_reach([0.1, None, 0.5, 0.5, None, 0.5, 0.6, 0.6], 0.5) == 5


def test_a_run_stops_at_its_time_with_a_test_and_the_counted_clock_repeats():
    summary, reports = run(seconds=0.2, test_every=1000)
    assert summary.seconds - reports[-1].seconds < 0.2 <= summary.seconds
    assert summary.accuracy == reports[-1].metrics["test_accuracy"]
    assert run(seconds=0.2, test_every=1000)[0] == summary


def test_a_run_stops_at_its_accuracy_and_the_report_says_when(tmp_path):
    summary, reports = run(tmp_path / "log.jsonl", target_accuracy=0.3, partition="iid", lr=0.1)
    assert np.mean([r.metrics["test_accuracy"] for r in reports[-5:]]) >= 0.3
    assert np.mean([r.metrics["test_accuracy"] for r in reports[-6:-1]]) < 0.3
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "r.html")]) == 0
    (row,) = csv.DictReader((tmp_path / "r.csv").read_text().splitlines())
    later = sum(report.seconds + report.server_seconds for report in reports[-2:])
    assert float(row["seconds_to_target"]) == pytest.approx(summary.seconds - later)


def test_slow_classes_are_on_the_slowest_clients_alone():
    task = Task(workload("digits", **SMALL, slow_classes=3), 0, "cpu")
    holders = {client for client in range(10) if task.shard(client).labels.max() >= 7}
    assert holders == set(sorted(range(10), key=task.fleet.slowdown)[-3:])
    with pytest.raises(ConfigError, match="Name a fleet"):
        workload("digits", slow_classes=3)
