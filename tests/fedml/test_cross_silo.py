"""A server and two client processes, over gRPC and over MQTT and S3, on loopback."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.fedml import task
from tests.fedml.jobs import ROUNDS, MqttSilos, Silos, logged_bytes

assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)
WHOLE = task.size(task.make_model())
OWN_PARTS = {
    "trainer": "Trainer",
    "aggregator": "Aggregator",
    "prune_after": 2,
    "no_lingering": True,
}
#: FedML's first two rounds have the same clients.
SAMPLED = [task.sampled(max(index - 1, 0), 5, 2) for index in range(ROUNDS)]
#: FedML opens a connection for each message, and pickles its own fields.
OVERHEAD = 2000
#: Around a payload in the bucket.
PICKLING = 50
#: In one direction: a message for each round and client, and three more to start and end.
MESSAGES = 2 * (ROUNDS + 3)


@pytest.fixture(params=["GRPC", "MQTT_S3"])
def silos(request, launcher, tmp_path):
    if request.param == "GRPC":
        return Silos(launcher, tmp_path)
    return MqttSilos(launcher, tmp_path, request.getfixturevalue("brokers"))


def test_default_parts_end_as_the_plain_loop_and_send_what_we_report(launcher, tmp_path):
    on = Silos(launcher, tmp_path, counted=True)
    expected = task.plain_loop([[0, 1]] * ROUNDS, 2, 2, guard=False)
    assert expected["4.weight"].shape == (72, 6 * 36)
    for program in on.start_all({"guard": False, "log": "run.jsonl"}, {"prune_after": 2}):
        assert_same(program.weights, expected)
    for counted, reported in zip(on.counts(), logged_bytes(tmp_path / "run.jsonl"), strict=True):
        assert 0 < counted - reported < OVERHEAD * MESSAGES

    off = Silos(launcher, tmp_path, counted=True)
    for program in off.start_all(""):
        assert program.weights["4.weight"].shape == (96, 8 * 36)
    for without, with_us in zip(off.counts(), on.counts(), strict=True):
        assert without > 4 * WHOLE * 2 * ROUNDS > 10 * with_us


def test_the_bucket_holds_what_we_report(launcher, tmp_path, brokers):
    silos = MqttSilos(launcher, tmp_path, brokers)
    expected = task.plain_loop([[0, 1]] * ROUNDS, 2, 2, guard=False)
    app = {"prune_after": 2, "no_lingering": True}
    for program in silos.start_all({"guard": False, "log": "run.jsonl"}, app):
        assert_same(program.weights, expected)
    stored, reported = brokers.stored_bytes(silos.run_id), logged_bytes(tmp_path / "run.jsonl")
    assert stored == pytest.approx(reported, abs=PICKLING * MESSAGES)
    assert sum(stored) < 2 * 4 * WHOLE * 2 * ROUNDS / 10


def test_a_broker_that_restarts_costs_nothing(launcher, tmp_path, brokers):
    app = OWN_PARTS | {"faults": {"train 1 0": "wait"}}
    server, *clients = MqttSilos(launcher, tmp_path, brokers).start_all({"guard": False}, app)
    launcher.process.wait_until((tmp_path / "waiting").exists)
    brokers.restart_mosquitto()
    (tmp_path / "go on").touch()
    expected = task.plain_loop([[0, 1]] * ROUNDS, 2, 2, with_loss=True, guard=False)
    for program in server, *clients:
        assert_same(program.weights, expected)


def test_own_parts_with_some_clients_end_as_the_plain_loop(silos):
    server, *clients = silos.start_all(
        {"guard": False}, OWN_PARTS, client_num_in_total=5, test_on_clients="after_aggregation"
    )
    expected = task.plain_loop(SAMPLED, 5, 2, with_loss=True, guard=False)
    assert_same(server.weights, expected)
    assert server.traced("test", "checksum")[-1] == float(expected["4.weight"].double().sum())
    pruned = server.traced("report", "parameters")[-1]
    assert pruned < WHOLE
    assert 0 in [second for _, second in SAMPLED], "FedML would give it the wrong data"
    for client, served in zip(clients, zip(*SAMPLED, strict=True), strict=True):
        assert_same(client.weights, expected)
        assert client.traced("train", "client") == list(served)
        assert client.traced("train", "size") == [WHOLE] * 2 + [pruned] * 3
        assert client.traced("client test", "round") == list(range(1, ROUNDS))
    assert server.traced("report", "loss") == [None] * ROUNDS, "FedML sends no loss either"
    # A process that serves another client still needs only what has changed.
    first, *later = server.traced("report", "bytes_down")
    assert max(later) < 0.75 * first


def test_a_killed_client_and_then_a_killed_server_lose_nothing(silos):
    section = {"guard": False, "checkpoint": "server.ckpt"}
    faulty = OWN_PARTS | {"faults": {f"train 1 {SAMPLED[1][0]}": "crash", "test 3": "crash"}}
    server, first, second = silos.start_all(section, faulty, client_num_in_total=5)
    assert first.status == 9
    first = silos.start(1, section, OWN_PARTS, client_num_in_total=5)
    assert server.status == 9
    server = silos.start(0, section, OWN_PARTS, client_num_in_total=5)
    expected = task.plain_loop(SAMPLED, 5, 2, with_loss=True, guard=False)
    for program in server, first, second:
        assert_same(program.weights, expected)
    assert server.traced("report", "round") == [4, 5]
    assert second.traced("train", "round") == [0, 1, 2, 3, 3, 4]


def test_a_diverged_client_is_left_out_and_one_that_raises_stops_everyone(silos, tmp_path):
    app = {"trainer": "Trainer", "faults": {"train 0 1": "nan", "train 2 1": "raise"}}
    server, first, second = silos.start_all({"log": "run.jsonl"}, app)
    assert "rank 2 failed" in server.error
    assert "a private detail" in second.error
    assert "a private detail" not in server.error
    assert first.status == 1
    _, *rounds = map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines())
    assert [record["uploads"] for record in rounds] == [1, 2]
    assert "NaN" in rounds[0]["events"][0]["message"]


def test_a_client_without_the_section_is_refused(silos):
    server, client = silos.start(0, {}), silos.start(1, "", {"trainer": "Trainer"})
    assert "rank 1 runs without FedAHP" in server.error
    assert client.status in (0, 1)  # FedML's own farewell may find the server gone
    assert client.traced("train") == []


def test_a_server_without_the_section_is_refused(silos):
    silos.start(0, "")
    for client in [silos.start(rank, {}, {"trainer": "Trainer"}) for rank in (1, 2)]:
        assert "The server runs without FedAHP" in client.error
        assert client.traced("train") == []


def test_a_job_that_had_ended_only_hands_out_its_model(silos, simulate):
    section = {"guard": False, "checkpoint": "server.ckpt"}
    expected = simulate(section, OWN_PARTS).weights
    for program in silos.start_all(section, OWN_PARTS):
        assert_same(program.weights, expected)
        assert program.traced("train") == []


def test_a_client_that_cannot_take_a_download_loses_no_round(silos):
    """Its third download is damaged, and so is its final one."""
    section, expected = {"guard": False}, task.plain_loop([[0, 1]] * ROUNDS, 2, 2, guard=False)
    apps = OWN_PARTS, OWN_PARTS, OWN_PARTS | {"garble": [3, ROUNDS + 2]}
    for program in [silos.start(rank, section, app) for rank, app in enumerate(apps)]:
        assert_same(program.weights, expected)


def test_weights_that_a_client_holds_do_not_travel_to_it(launcher, tmp_path):
    def first_download(section, app, stranger=None):
        silos, app = Silos(launcher, tmp_path), OWN_PARTS | app | {"prune_after": None}
        apps = app, app, app | (stranger or {})
        server, *clients = (
            silos.start(rank, section, app, comm_round=3, client_num_in_total=5)
            for rank, app in enumerate(apps)
        )
        for client in clients:
            assert_same(client.weights, server.weights)
        return server.traced("report", "bytes_down")[0]

    assert first_download({"start": "held"}, {}) < WHOLE / 10
    assert first_download({}, {"frozen": True}) < WHOLE / 5
    assert 2 * WHOLE < first_download({}, {"frozen": True}, {"other_start": True}) < 5 * WHOLE


def test_a_sites_local_layers_outlive_its_process_and_are_exported(launcher, tmp_path):
    silos = Silos(launcher, tmp_path)
    section = {"guard": False, "checkpoint": "job.ckpt", "export": "out"}
    app = OWN_PARTS | {"trainer": "LocalNormTrainer", "aggregator": "LocalNormAggregator"}
    server, first, second = silos.start_all(section, app | {"faults": {"train 3 0": "crash"}})
    assert first.status == 9
    first = silos.start(1, section, app)
    expected = task.federation([[0, 1]] * ROUNDS, 2, 2, guard=False, local_keys=("1.*",))
    for client, program in enumerate([first, second]):
        assert_same(program.weights, expected.site_model(client).state_dict())
        exported = load_file(tmp_path / f"out/client-{client}/model.safetensors")
        assert_same(exported, dict(program.weights))
    assert server.status == 0
    assert not (tmp_path / "out/model.safetensors").exists()


def test_clients_are_not_told_what_an_error_in_the_servers_test_says(launcher, tmp_path):
    app = OWN_PARTS | {"faults": {"test 0": "raise"}}
    server, *clients = Silos(launcher, tmp_path).start_all({}, app)
    assert "a private detail" in server.error
    for client in clients:
        assert "The server stopped" in client.error
        assert "a private detail" not in client.error


def test_a_trainers_other_copies_of_the_weights_follow_a_prune(launcher, tmp_path):
    app = OWN_PARTS | {"trainer": "PersonalTrainer"}
    _, client, _ = Silos(launcher, tmp_path).start_all({"guard": False}, app)
    assert_same(client.weights, task.plain_loop([[0, 1]] * ROUNDS, 2, 2, guard=False))
    assert client.traced("own", "size") == client.traced("train", "size")
    assert client.traced("own", "sum") == [1, 2, 3, 4, 5]
    losses = client.traced("own", "loss")
    assert losses[4] < losses[3] < losses[2]


def test_a_score_from_untrained_local_layers_prunes_nothing(launcher, tmp_path):
    eager = {"method": "fedahp-s", "patience": 1, "r_stab": 1.0}
    for local_keys, prunes in ([], True), (["6.*"], False):
        section, app = eager | {"local_keys": local_keys}, OWN_PARTS | {"prune_after": None}
        server, *clients = Silos(launcher, tmp_path).start_all(section, app, comm_round=3)
        assert [program.status for program in (server, *clients)] == [0] * 3
        assert (server.traced("report", "parameters")[-1] < WHOLE) == prunes
