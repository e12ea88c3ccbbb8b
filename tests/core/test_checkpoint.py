import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fedahp_plugins as ahp
from tests import support

SAMPLES = Path(__file__).parents[1] / "samples"
SCORES = [0.3, 0.6, 0.9, 0.9, 0.9, 0.9, 0.7, 0.7, 0.7, 0.9, 0.9]


def go_on(run, until):
    while (done := run.server.run.round) < until:
        run.round([done % 3, 3], support.train, lambda _: SCORES[done])
    return run


@pytest.mark.parametrize(
    "options",
    [
        *({"method": method} for method in ("fedahp", "fedahp-paper", "fedavg", "stc")),
        {"method": "lotteryfl", "lottery_accuracy": 0.1},
        {"local_keys": ["1.*"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("stop", [2, 7])
def test_a_resumed_loop_ends_bit_for_bit_as_an_unbroken_one(tmp_path, options, stop):
    def build(**more):
        model = support.mlp(128, norm=True)
        return support.federation(model, patience=2, guard_rounds=3, **options, **more)

    go_on(build(checkpoint=tmp_path / "run.ckpt"), stop)
    resumed = build(checkpoint=tmp_path / "run.ckpt")
    assert resumed.server.run.round == stop
    support.assert_same(
        go_on(resumed, 11).finish().state_dict(), go_on(build(), 11).finish().state_dict()
    )


def test_restoring_by_hand_takes_the_loops_clients_back_too(tmp_path):
    run = go_on(support.federation(support.mlp(norm=True), method="stc", local_keys=["1.*"]), 3)
    run.server.save(tmp_path / "a")
    first = support.weights(go_on(run, 6).model)
    run.server.restore(tmp_path / "a")
    support.assert_same(go_on(run, 6).model.state_dict(), first)


def test_a_loop_and_a_bare_server_open_each_others_checkpoints(tmp_path):
    run = support.federation(support.mlp(norm=True))
    run.server.restore(SAMPLES / "v1" / "checkpoint")
    go_on(run, 4).server.save(tmp_path / "a")
    assert support.server(support.mlp(norm=True), checkpoint=tmp_path / "a").run.round == 4


def test_a_complex_local_tensor_is_in_the_checkpoint(tmp_path):
    model = support.mlp()
    model.register_buffer("phase", torch.ones(2, dtype=torch.complex64))
    options = {"local_keys": ["phase", "2.bias"], "checkpoint": tmp_path / "a"}
    go_on(support.federation(model, **options), 1)
    resumed = support.federation(model, **options)
    assert list(resumed.local_states["0"]) == ["phase", "2.bias"]
    assert go_on(resumed, 2).server.run.round == 2


def test_clients_outlive_a_server_that_lost_a_round(tmp_path):
    server, clients = support.server(), {0: ahp.Client()}
    support.play(server, clients)
    server.save(tmp_path / "a")
    support.play(server, clients)
    server.begin_round([0])
    stale = support.trained_upload(clients[0], server.send(0))
    server = support.server()
    server.restore(tmp_path / "a")
    assert support.play(server, clients).uploads == 1
    server.begin_round([0])
    server.send(0)
    with pytest.raises(ahp.MessageError, match="restarted"):
        server.receive(0, stale)


def test_a_kill_in_the_middle_of_a_save_leaves_the_last_checkpoint(tmp_path):
    script = f"""
import os, signal
from tests import support
run = support.federation(checkpoint={str(tmp_path / "a")!r})
run.round([0], support.train)
os.fsync = lambda descriptor: (os.ftruncate(descriptor, 99), os.kill(os.getpid(), signal.SIGKILL))
run.round([0], support.train)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=SAMPLES.parents[1], check=False)
    assert done.returncode == -signal.SIGKILL
    assert support.server(checkpoint=tmp_path / "a").run.round == 1


def test_a_wrong_checkpoint_is_refused_and_changes_nothing(tmp_path):
    go_on(support.federation(), 2).server.save(tmp_path / "good")
    (tmp_path / "short").write_bytes((tmp_path / "good").read_bytes()[:-9])
    for server, name, reason in [
        (support.server(support.mlp(9)), "good", "another model"),
        (support.server(method="fedavg"), "good", "another method"),
        (support.server(), "short", "cut short"),
        (support.server(), "absent", "Cannot read"),
    ]:
        before = support.weights(server.model)
        with pytest.raises(ahp.FedAHPError, match=reason):
            server.restore(tmp_path / name)
        support.assert_same(server.model.state_dict(), before)
        assert server.run.round == 0


def test_the_run_log_has_a_line_for_each_round_and_is_never_overwritten(tmp_path):
    path = tmp_path / "logs" / "run.jsonl"
    for _ in range(2):
        run = support.federation(log=path)
        report = run.round([0], support.train, lambda _: {"accuracy": 0.5, "loss": float("nan")})
        run.finish()
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert [record["record"] for record in records] == ["start", "round", "finish"] * 2
    assert records[4]["bytes_up"] == report.bytes_up
    assert records[4]["metrics"] == {"accuracy": 0.5, "loss": None}


@pytest.mark.parametrize("option", ["log", "checkpoint"])
def test_an_unwritable_path_is_refused_before_any_training(option):
    with pytest.raises(ahp.FedAHPError, match="Cannot write"):
        support.server(**{option: os.devnull + "/file"})
