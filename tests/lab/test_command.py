"""The `fedahp` command, on real data that needs no download."""

import csv
import json
import re
import shutil
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from fedahp_plugins import Config
from fedahp_plugins.lab import data
from fedahp_plugins.lab.cli import main
from fedahp_plugins.lab.commands import compare
from fedahp_plugins.lab.experiment import workload
from fedahp_plugins.lab.partition import partition
from fedahp_plugins.lab.presets import PRESETS
from fedahp_plugins.lab.simulation import simulate
from fedahp_plugins.lab.task import Task
from tests import support

SMALL = "digits --rounds 3 --clients 4 --cohort 2 --epochs 1 --cores 1"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    torch.set_num_threads(1)


def records(path, kind="round"):
    return [r for r in map(json.loads, path.read_text().splitlines()) if r["record"] == kind]


def test_a_run_learns_logs_and_saves_its_model(tmp_path, capsys):
    assert main(f"run {SMALL} --rounds 8 --epochs 3 --prune-at 2:0.2".split()) == 0
    out = tmp_path / "runs" / "digits-fedahp-1"
    rounds = records(out / "log.jsonl")
    assert [r["round"] for r in rounds] == list(range(1, 9))
    assert rounds[-1]["flops"] < rounds[0]["flops"]
    assert json.loads((out / "summary.json").read_text())["accuracy"] > 0.7
    assert torch.export.load(out / "model.pt2").module()(torch.ones(3, 1, 16, 16)).shape == (3, 10)
    assert "pruned from 6,840 parameters" in capsys.readouterr().out
    assert main(f"run {SMALL} --out {out}".split()) == 2
    assert records(out / "log.jsonl") == rounds


def test_the_result_does_not_depend_on_the_number_of_workers():
    task = Task(workload("digits", rounds=2, clients=4), seed=0, device="cpu")
    one, two = (simulate(task, Config(), cores=cores) for cores in (1, 2))
    assert (one.accuracy, one.bytes_up, one.bytes_down) == (
        two.accuracy,
        two.bytes_up,
        two.bytes_down,
    )


def test_resnet18_trains_through_two_prunes_with_clients_that_join_late(tmp_path):
    options = "--model resnet18 --image-size 32 --train-size 96 --validation-size 20 --test-size 20"
    assert (
        main(f"run {SMALL} {options} --clients 12 --prune-at 1:0.3,2:0.3 --guard off".split()) == 0
    )
    rounds = records(tmp_path / "runs" / "digits-fedahp-1" / "log.jsonl")
    assert [r["uploads"] for r in rounds] == [2, 2, 2]
    assert [round(r["flops"] / rounds[0]["flops"], 1) for r in rounds] == [1, 0.5, 0.2]


def test_the_demo_ends_with_a_table_of_both_methods(capsys):
    assert main(["demo", "--rounds", "2", "--cohort", "1"]) == 0
    table = capsys.readouterr().out.rpartition("accuracy ┃")[2]
    assert "fedavg" in table
    assert "fedahp" in table
    assert re.search(r"ends with [45]\d% of the FLOPs", table)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("run fashon", "Did you mean 'fashion'"),
        ("run digits --rho-max 2", "'rho_max' cannot be '2'"),
        ("run digits --cohort 50", "cannot be drawn"),
        ("run digits --prune-at 5", "as in 10:0.3"),
        ("run digits --model nowhere:net", "Cannot load"),
        ("run digits --data minst", "Did you mean 'mnist'"),
        ("run digits --fleet absent.csv", "Cannot read the fleet"),
        ("compare digits --vary alfa=1", "Did you mean 'alpha'"),
        ("report .", "No run"),
        ("check cnn", "--input"),
    ],
)
def test_a_wrong_argument_is_explained_and_leaves_nothing_behind(arguments, said, capsys, tmp_path):
    assert main(arguments.split()) == 2
    assert said in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_an_unknown_flag_names_the_nearest(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--rho-mx", "1"])
    assert "Did you mean '--rho-max'" in capsys.readouterr().err


def test_a_users_model_is_checked_and_trained(tmp_path, capsys):
    (tmp_path / "own_net.py").write_text(
        "from torch import nn\n"
        "def net(num_classes=10):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(256, 40), nn.ReLU(),"
        " nn.Linear(40, num_classes))\n"
    )
    assert main(["check", "own_net:net", "--input", "1,16,16"]) == 0
    said = capsys.readouterr().out
    assert "now: 10,690 parameters, 10,640 FLOPs" in said
    assert "after prune 1: 8,287 parameters, 8,246 FLOPs" in said
    assert "at rho_total=0.85: 1,612 parameters, 1,596 FLOPs" in said
    assert "3 is left whole: it is an output" in said
    assert "target_flops=0.05 and target_parameters=0.051" in said
    check = "check own_net:net --input 1,16,16 --num-rounds 40 --target-flops"
    assert main(f"{check} 0.5".split()) == 0
    said = capsys.readouterr().out
    assert "reached after round 5" in said
    assert "at the target: 5,350 parameters, 5,320 FLOPs" in said
    assert main(f"{check} 0.01".split()) == 2
    refusal = capsys.readouterr()
    assert "is left whole" in refusal.out
    assert "nearest is target_flops=0.05." in refusal.err
    assert main(f"run {SMALL} --model own_net.py:net".split()) == 0
    assert "10,690" in capsys.readouterr().out


def test_check_expects_shorter_uploads_from_a_larger_cohort(capsys):
    def upload(cohort):
        assert main(f"check mlp --input 1,28,28 --cohort {cohort}".split()) == 0
        return float(re.search(r"an upload: ([\d.]+) kB", capsys.readouterr().out)[1])

    assert upload(10) < upload(1) / 2


def test_compare_goes_on_after_an_interruption_and_reports(tmp_path, capsys):
    command = (
        f"compare {SMALL} --methods fedavg+fedlp --seeds 0,1 --vary lr=0.01,0.02 --out c".split()
    )
    assert main(command) == 0
    unfinished = tmp_path / "c" / "fedavg+fedlp_lr=0.02_seed=1"
    (unfinished / "summary.json").unlink()
    assert main(command) == 0
    assert "4 runs, of which 3 are already done" in capsys.readouterr().out
    rows = list(csv.DictReader((tmp_path / "c" / "report.csv").open()))
    assert [(row["method"], row["runs"]) for row in rows] == [
        ("fedavg lr=0.01", "2"),
        ("fedavg lr=0.02", "2"),
    ]
    stored = [json.loads(p.read_text()) for p in tmp_path.glob("c/*lr=0.01*/summary.json")]
    assert float(rows[0]["score"]) == pytest.approx(np.mean([s["accuracy"] for s in stored]))
    assert main([*command, "--epochs", "2"]) == 2
    assert "other settings" in capsys.readouterr().err


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_has_the_papers_settings(preset, monkeypatch):
    cells = []
    monkeypatch.setattr(compare, "main", lambda a: cells.extend(compare._cells(a, a.out)))
    assert main(["compare", preset]) == 0
    assert {cell.config.seed for cell in cells} == set(range(5))
    assert {(c.experiment.rounds, c.experiment.epochs, c.experiment.clients) for c in cells} == {
        (200, 5, 100)
    }


def test_a_report_keeps_users_text_as_text_and_joins_a_resumed_run(tmp_path):

    name = "=1+1<script>$x$"
    for _ in range(2):
        run = support.federation(log="a.jsonl", checkpoint="a.ckpt", metric=name, metric_goal="max")
        run.round([0], support.train, lambda _: {name: 0.5})
        with (tmp_path / "a.jsonl").open("a") as log:
            log.write('{"record": "rou')
    assert main(["report", "a.jsonl"]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page
    assert page.count("<svg") == 5
    (row,) = csv.DictReader((tmp_path / "report.csv").open())
    assert (row["metric"], row["runs"], row["score"]) == ("'" + name, "1", "0.5")


def test_a_virtual_clock_adds_link_time_and_sub_models_shorten_it(tmp_path):
    (tmp_path / "fleet.csv").write_text("slowdown,up,down\n1,1,1\n1,1,1\n1,1,1\n1,0.001,0.001\n")
    assert (
        main(f"run {SMALL} --cohort 4 --method adaprunefl --fleet fleet.csv --out o".split()) == 0
    )
    seconds = [r["seconds"] for r in records(tmp_path / "o" / "log.jsonl")]
    assert 2 * 27.4 / 1.4 < seconds[0] < 2 * 27.7 / 0.6
    assert seconds[2] < seconds[0] / 3


@pytest.mark.parametrize(
    ("kind", "classes"), [("iid", (10, 10)), ("two-class", (2, 2)), ("dirichlet", (1, 9))]
)
def test_a_partition_deals_each_example_once(kind, classes):
    labels = np.arange(6000) % 10
    shards = partition(labels, 30, kind, 0.1, np.random.default_rng(0))
    assert sorted(np.concatenate(shards)) == list(range(6000))
    assert all(classes[0] <= len(set(labels[shard])) <= classes[1] for shard in shards)
    assert min(map(len, shards)) >= 2


def test_a_folder_of_images_as_users_keep_them(tmp_path):
    for part in "Train", "val":
        for shade, name in enumerate(["cat", "dog"]):
            (folder := tmp_path / part / name).mkdir(parents=True)
            Image.new("L", (20, 30), 100 * shade).save(folder / "a.PNG")
            Image.new("RGB", (40, 40), (100 * shade,) * 3).save(folder / "b.bmp")
            (folder / "._a.png").write_text("resource fork")
            (folder / "notes.txt").write_text("x")
    shutil.rmtree(tmp_path / "val" / "cat")
    train, test = data.load(str(tmp_path), "", None)
    assert (train.pixels.shape, train.labels.tolist()) == ((4, 3, 20, 20), [0, 0, 1, 1])
    assert test.labels.tolist() == [1, 1]
    assert (test.pixels == 100).all()


def test_torchvisions_files_are_read_in_place(tmp_path):
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for part in "train", "t10k":
        (raw / f"{part}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, 2, 2, 2) + bytes(range(8))
        )
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 2) + bytes([7, 3]))
    train, _ = data.load("MNIST", str(tmp_path), None)
    assert (train.pixels[1].tolist(), train.labels.tolist()) == ([[[4, 5], [6, 7]]], [7, 3])
