"""Run logs: what is written when things go wrong, and which runs a report puts together."""

import json
import math
import sys
from pathlib import Path

import pytest
from torch import nn

from fedahp_plugins import ConfigError
from fedahp_plugins.lab.cli import main
from fedahp_plugins.lab.grouping import grouped, mean_and_spread
from fedahp_plugins.lab.logs import read_runs
from tests import support

LOG = Path("a.jsonl")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def score(federation, value, clients=(0,), metric="accuracy"):
    return federation.round(clients, support.train, lambda _: {metric: value})


def log(path, value=0.5, model=None, rounds=1, seed=0, **how):
    federation = support.federation(model, method="fedavg", log=path, seed=seed)
    for _ in range(rounds):
        score(federation, value, **how)
    federation.finish()


def rewrite(path, change):
    records = map(json.loads, Path(path).read_text().splitlines())
    Path(path).write_text("".join(json.dumps(change(record)) + "\n" for record in records))


def without(*names):
    return lambda record: {key: value for key, value in record.items() if key not in names}


def means():
    groups = grouped(read_runs([Path()]))
    return {label: mean_and_spread(runs)["score"][0] for label, runs in groups.items()}


def test_seeds_of_one_job_are_averaged():
    log("a.jsonl", 0.25)
    log("b.jsonl", 0.75, seed=1)
    assert means() == {"fedavg": 0.5}


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(
    ("other", "said"),
    [
        ({"model": support.mlp(30)}, "parameters=363"),
        ({"rounds": 2}, "rounds_logged=2"),
        ({"clients": [0, 1]}, "most_uploads=2"),
        ({"metric": "loss"}, "metrics=loss"),
    ],
)
def test_other_jobs_are_kept_apart(other, said, old):
    log("a.jsonl", 0.25)
    log("b.jsonl", 0.75, seed=1, **other)
    for path in ("a.jsonl", "b.jsonl") if old else ():
        rewrite(path, without("job", "writer"))
    assert sorted(means().values()) == [0.25, 0.75]
    assert means()[f"fedavg {said}"] == 0.75


def test_another_model_of_the_same_size_or_another_program_is_another_job(monkeypatch):
    log("a.jsonl", 0.25)
    log("b.jsonl", 0.5, nn.Sequential(support.mlp()), seed=1)
    monkeypatch.setattr(sys, "argv", ["jobs/other.py"])
    log("c.jsonl", 0.75, seed=2)
    assert sorted(means().values()) == [0.25, 0.5, 0.75]


def test_runs_that_share_a_seed_are_not_taken_for_seeds():
    for folder, value in ("cats", 0.25), ("dogs", 0.75):
        for seed in 0, 1:
            log(f"{folder}/{seed}.jsonl", value, seed=seed)
    assert means() == {"fedavg in cats": 0.25, "fedavg in dogs": 0.75}
    log("cats/0.jsonl", 0.5)
    assert len(means()) == 5


@pytest.mark.parametrize(
    "summary",
    [
        b'{"best": 1}',
        b"[1]",
        b"\xff not JSON",
        b'{"experiment": "mine"}',
        b'{"experiment": {"lr": 1}, "bytes_up": 1, "bytes_down": 1}',
    ],
)
def test_other_peoples_files_beside_a_log_change_nothing(summary):
    log("a/log.jsonl", 0.25)
    log("b/log.jsonl", 0.75, seed=1)
    Path("a/summary.json").write_bytes(summary)
    Path("a/data.jsonl").write_bytes(summary)
    assert means() == {"fedavg": 0.5}
    with pytest.raises(ConfigError, match=r"data\.jsonl, line 1"):
        read_runs([Path("a/data.jsonl")])


def test_the_command_names_its_experiment_in_the_log_or_else_in_its_summary():
    for seed, lr in enumerate([0.01, 0.02]):
        small = "digits --rounds 1 --clients 2 --epochs 1 --cores 1 --method fedavg"
        assert main(f"run {small} --seed {seed} --lr {lr} --out {seed}".split()) == 0
    Path("0/summary.json").rename("aside")  # as if it had not finished
    assert list(means()) == ["fedavg lr=0.01", "fedavg lr=0.02"]
    Path("aside").rename("0/summary.json")
    for seed in 0, 1:
        rewrite(f"{seed}/log.jsonl", without("events"))
    assert list(means()) == ["fedavg lr=0.01", "fedavg lr=0.02"]


def test_a_log_opens_with_fewer_fields_or_more_but_not_with_wrong_ones():
    log(LOG)
    rewrite(LOG, without("loss", "train_seconds", "server_seconds"))
    rewrite(LOG, lambda record: record | {"from_the_future": 1})
    assert main(["report", str(LOG)]) == 0
    assert means() == {"fedavg": 0.5}
    rewrite(LOG, lambda record: record | {"bytes_up": "many"})
    with pytest.raises(ConfigError, match=r"line 2.*bytes_up"):
        means()


def test_no_line_is_passed_over_in_silence(caplog):
    log(LOG)
    whole = LOG.read_text()
    LOG.write_text(whole[:-9])
    assert means() == {"fedavg": 0.5}
    assert "line 3, is incomplete" in caplog.text
    for wrong in '"record": "Round"', '"record": "round",':
        LOG.write_text(whole.replace('"record": "round"', wrong))
        with pytest.raises(ConfigError, match="line 2"):
            means()


def test_the_score_is_the_metric_that_steers_the_run():
    support.federation(log=LOG).round([0], support.train, lambda _: {"a": 9, "eval_acc": 0.5})
    assert means() == {"fedahp": 0.5}


def test_a_diverged_round_does_not_drop_out_of_the_score():
    log(LOG, rounds=11)
    rewrite(LOG, lambda r: r | {"metrics": {"accuracy": None}} if r["round"] == 11 else r)
    assert math.isnan(means()["fedavg"])


def test_servers_that_share_a_file_are_told_apart_and_each_resumes_its_own_run():
    def start(seed):
        return support.federation(log=LOG, checkpoint=f"{seed}.ckpt", seed=seed)

    first, second = start(0), start(1)
    for federation, value in (first, 0.1), (second, 0.5), (first, 0.2), (second, 0.6):
        score(federation, value)
    score(start(0), 0.3)
    assert [run.scores() for run in read_runs([LOG])] == [[0.1, 0.2, 0.3], [0.5, 0.6]]


def test_rounds_that_a_restore_undid_are_not_reported():
    federation = support.federation(log=LOG)
    score(federation, 0.1)
    federation.server.save("saved")
    for value in 0.2, 0.3:
        score(federation, value)
    federation = support.federation(log=LOG)
    federation.server.restore("saved")
    score(federation, 0.4)
    assert [run.scores() for run in read_runs([LOG])] == [[0.1, 0.4]]


def test_a_log_that_fails_for_a_while_costs_nothing(caplog):
    federation = support.federation(log=LOG)
    score(federation, 0.1)
    LOG.rename("aside")
    LOG.mkdir()
    assert [score(federation, value).round for value in (0.2, 0.3)] == [2, 3]
    assert "Cannot write the run log" in caplog.text
    LOG.rmdir()
    LOG.write_text(Path("aside").read_text() + '{"record": "round", "rou')  # as a full disk ends it
    federation.finish()
    (run,) = read_runs([LOG])
    assert (run.scores(), run.finish["round"]) == ([0.1, 0.2, 0.3], 3)


def test_a_log_that_fails_for_good_costs_neither_the_checkpoint_nor_the_model():
    federation = support.federation(log=LOG, checkpoint="saved")
    LOG.unlink()
    LOG.mkdir()
    score(federation, 0.1)
    model = federation.finish()
    support.assert_same(model.state_dict(), support.server(checkpoint="saved").model.state_dict())


def test_a_log_that_is_moved_away_goes_on_where_it_was_asked_for(tmp_path, monkeypatch):
    federation = support.federation(log=LOG)
    score(federation, 0.1)
    LOG.rename("rotated")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    score(federation, 0.2)
    assert read_runs([tmp_path / LOG])[0].scores() == [0.2]
