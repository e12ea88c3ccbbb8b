"""Clients and networks that misbehave."""

import math
import random

import pytest
import torch

import fedahp_plugins as ahp
from fedahp_plugins.server import downloads
from tests import support
from tests.support import assert_same, play, trained_upload


def test_byte_counts_are_the_lengths_of_the_messages():
    server, client = support.server(), ahp.Client()
    server.begin_round([0])
    download = server.send(0)
    upload = trained_upload(client, download)
    server.receive(0, upload)
    report = server.end_round()
    assert (report.bytes_down, report.bytes_up) == (len(download), len(upload))
    assert report.bytes_float32 == 2 * 4 * report.parameters == 8 * 291


@pytest.mark.parametrize("history", [64, 2])
def test_every_client_holds_the_servers_model_whatever_it_missed(monkeypatch, history):
    monkeypatch.setattr(downloads, "MAX_VERSIONS", history)
    model = support.mlp(64, norm=True)
    server, clients = support.server(model, guard_rounds=3), [ahp.Client() for _ in range(7)]
    events = []
    for number in range(1, 15):
        cohort = [name for name in range(1, 7) if number % name == 0]
        server.begin_round(cohort)
        for name in cohort:
            download = server.send(name)
            if number > 1:
                assert_same(clients[name].receive(download), server.model.state_dict())
            server.receive(name, trained_upload(clients[name], download, name, model))
        events += support.kinds(server.end_round(lambda _, n=number: 0.9 if n < 5 else 0.8))
        if number in (4, 5):
            server.prune(0.3)
    assert (events.count("prune"), events.count("restore")) == (2, 1)


def test_a_restarted_client_loses_one_round():
    server = support.server()
    play(server, {0: ahp.Client()})
    restarted = ahp.Client()
    server.begin_round([0])
    with pytest.raises(ahp.MessageError, match="does not hold"):
        restarted.receive(server.send(0))
    server.end_round()
    assert play(server, {0: restarted}).uploads == 1


def test_a_client_that_keeps_nothing_loses_one_round_in_all():
    server, taken = support.server(), []
    for _ in range(6):
        try:
            taken.append(play(server, {0: ahp.Client()}).uploads)
        except ahp.MessageError:
            taken.append(server.end_round().uploads)
    assert taken == [1, 0, 1, 1, 1, 1]


def flip(data, bit):
    return data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :]


def test_bad_uploads_are_refused_with_the_reason_and_change_nothing():
    server, clean, stranger = support.server(), support.server(), support.server()
    clients = {name: ahp.Client() for name in range(3)}
    server.begin_round([0])
    late = trained_upload(clients[0], server.send(0))
    server.end_round()
    stranger.begin_round([0])
    foreign = trained_upload(ahp.Client(), stranger.send(0))
    server.begin_round(clients)
    good = {n: trained_upload(client, server.send(n), n) for n, client in clients.items()}
    server.receive(1, good[1])
    bad = [(0, late, "late"), (0, foreign, "another run"), (1, good[1], "repeat")]
    bad += [(0, good[2], "written by client 2"), (0, "text", "no FedAHP"), (0, None, "no FedAHP")]
    bad += [(0, good[0][:length], "cut short") for length in range(2, len(good[0]))]
    bad += [(0, flip(good[0], bit), "checksum") for bit in range(16, 8 * len(good[0]))]
    for name, upload, reason in bad:
        with pytest.raises(ahp.MessageError, match=reason):
            server.receive(name, upload)
    for name in 2, 0:
        server.receive(name, good[name])
    server.end_round()
    play(clean, {})
    play(clean, {name: ahp.Client() for name in range(3)})
    assert_same(server.model.state_dict(), clean.model.state_dict())


@pytest.mark.parametrize("method", ["fedahp", "fedavg"])
@pytest.mark.parametrize(
    ("poison", "count", "loss"),
    [
        (math.nan, 5, 1),
        (math.inf, 5, 1),
        (1e30, 5, 1),
        (0, 0, 1),
        (0, -3, 1),
        (0, None, 1),
        (0, 5, math.nan),
    ],
)
def test_an_unusable_result_costs_only_that_client(method, poison, count, loss, caplog):
    def train(client, model):
        if client == 0:
            return support.train(client, model)
        model[0].weight.data[0, 0] += poison
        return count, loss

    run = support.federation(method=method)
    assert run.round([0, 1], train).uploads == 1
    assert "client 1 is left out" in caplog.text
    assert all(p.isfinite().all() and p.abs().max() < 10 for p in run.model.parameters())


def test_a_round_without_uploads_changes_nothing():
    server = support.server()
    for _ in range(2):
        before = support.weights(server.model)
        play(server, {})
        assert_same(server.model.state_dict(), before)
        play(server, {0: ahp.Client()} if server.run.round == 1 else {})


@pytest.mark.parametrize(("cohort", "rounds"), [(1, 20), (2, 20), (500, 1)])
def test_any_cohort_reaches_fedavgs_accuracy(cohort, rounds):
    scores = []
    for method in "fedavg", "fedahp":
        run = support.federation(method=method)
        for _ in range(rounds):
            run.round(
                range(cohort), lambda c, model: support.train(c, model, 3 if rounds > 1 else 12)
            )
        scores.append(support.accuracy(run.model))
    assert scores[1] > scores[0] - 0.01 > 0.75


@pytest.mark.parametrize("method", ["fedahp", "stc", "lotteryfl"])
def test_it_converges_when_a_third_of_all_messages_go_wrong(method):
    chance, held_back = random.Random(0), {"down": {}, "up": {}}

    def network(way, name, message):
        arriving = held_back[way].pop(name, [])
        fate = chance.choice(["lost", "repeated", "delayed", "damaged"] + ["fine"] * 8)
        if fate == "delayed":
            held_back[way][name] = [message]
        damaged = flip(message, chance.randrange(8 * len(message)))
        now = {"fine": [message], "repeated": [message] * 2, "damaged": [damaged]}.get(fate, [])
        return chance.sample(arriving + now, len(arriving + now))

    server = support.server(method=method, stc_share=0.2, lottery_accuracy=1, rho_total=0)
    clients, meant, accepted = {name: ahp.Client() for name in range(5)}, {}, 0
    for number in range(40):
        server.begin_round(clients)
        for name in clients:
            if chance.random() < 0.1:
                clients[name] = ahp.Client()
            download = server.send(name)
            meant[download] = support.weights(server.model) if accepted else None
            for message in network("down", name, download):
                try:
                    state = clients[name].receive(message)
                except ahp.MessageError:
                    continue
                if meant[message] and server.run.version:
                    assert_same(state, meant[message])
                for upload in network("up", name, trained_upload(clients[name], message, name)):
                    try:
                        server.receive(name, upload)
                    except ahp.MessageError:
                        continue
        accepted += server.end_round().uploads
        if number == 15:
            server.prune(0.25)
    assert accepted > 80
    assert support.accuracy(server.model) > 0.8


def test_one_absurd_client_does_not_steer_the_others_prefixes():
    def bounds(loss):
        server = support.server(rho_max=0.5)
        server.begin_round(range(7))
        for name in range(7):
            client, value = ahp.Client(), loss if name == 6 else 1 + name / 10
            state = client.receive(server.send(name))
            server.receive(name, client.send(state, num_examples=1, loss=value, grad_norm=value))
        server.end_round()
        return server._plugins.states["prefix"]["bounds"]

    assert bounds(1e30) == bounds(1e3)
    assert max(bounds(1e30)[0]) < 2


def test_one_download_serves_a_cohort_whose_clients_round_independently():
    shared, single = support.server(support.mlp(300)), support.server(support.mlp(300))
    clients, others = ({name: ahp.Client(name) for name in range(3)} for _ in range(2))
    sizes = []
    for cohort in [0, 1], [0, 1], [0, 1, 2], [1], [0, 1]:
        shared.begin_round(cohort)
        download = shared.send_cohort()
        sizes.append(len(download))
        for name in cohort:
            upload = trained_upload(clients[name], download, name)
            shared.receive(ahp.sender(upload), upload)
        assert shared.end_round().bytes_down == len(cohort) * len(download)
        play(single, {name: others[name] for name in cohort})
    assert_same(shared.model.state_dict(), single.model.state_dict())
    assert sizes[1] < sizes[2] > sizes[4]
    shared.begin_round([0, 1])
    download = shared.send_cohort()
    first, second = (trained_upload(clients[name], download, 0) for name in (0, 1))
    assert first[-200:-4] != second[-200:-4]


def test_clients_scores_drive_the_trigger_and_confirm_what_they_hold():
    server = support.server(support.mlp(128), patience=2)
    clients, reports = {name: ahp.Client() for name in range(3)}, []
    for score in [0.3, 0.6] + [0.9] * 6:
        reports.append(play(server, clients))
        for name, client in clients.items():
            assert_same(client.receive(server.send_evaluation(name)), server.model.state_dict())
            value = 1e9 if name == 2 and score == 0.3 else score
            server.receive_score(name, client.send_score(value, num_examples=10))
    assert reports[0].accuracy is None
    assert reports[1].accuracy == pytest.approx(1e9 / 3)
    assert server.run.scores[0][1] < 0.6
    assert reports[2].accuracy == pytest.approx(0.6)
    assert "prune" in support.kinds(reports[6])
    server.begin_round([0])
    assert len(server.send(0)) < 250


def test_calls_out_of_order_say_what_to_do():
    server, client = support.server(), ahp.Client()
    for call, remedy in [
        (lambda: server.send(0), "begin_round"),
        (server.end_round, "begin_round"),
        (lambda: client.send({}, num_examples=1), "receive"),
        (lambda: server.begin_round([1, "1"]), "twice"),
        (lambda: server.prune(30), "0.3"),
    ]:
        with pytest.raises(ahp.UsageError, match=remedy):
            call()
    server.begin_round([0])
    for call, remedy in (
        (lambda: server.prune(0.1), "end_round"),
        (lambda: server.send(1), "cohort"),
    ):
        with pytest.raises(ahp.UsageError, match=remedy):
            call()


def test_a_failing_evaluation_can_be_tried_again():
    server, clean = support.server(), support.server()
    before = support.weights(server.model)
    server.begin_round([0])
    server.receive(0, trained_upload(ahp.Client(), server.send(0)))
    with pytest.raises(ahp.UsageError, match="mapping"):
        server.end_round(lambda _: (0.1, 0.9))
    assert_same(server.model.state_dict(), before)
    assert server.end_round(lambda _: torch.tensor(0.5)).accuracy == 0.5
    play(clean, {0: ahp.Client()})
    assert_same(server.model.state_dict(), clean.model.state_dict())


@pytest.mark.parametrize("method", ["fedahp", "fedahp-paper", "stc", "lotteryfl"])
def test_a_large_models_way_of_saving_memory_gives_the_same_weights(method, monkeypatch):
    def trained():
        run = support.federation(support.mlp(256, norm=True), method=method)
        for _ in range(3):
            run.round(range(3), support.train)
        return run.model.state_dict()

    usual = trained()
    monkeypatch.setattr("fedahp_plugins.codec.heap._LARGE_MODEL", 0)
    monkeypatch.setattr("fedahp_plugins.codec.rotated.CHUNK", 512)
    monkeypatch.setattr("fedahp_plugins.codec.grid.IN_CACHE", 512)
    support.assert_same(trained(), usual)


@pytest.mark.parametrize("one", [5, "alice"])
def test_one_id_in_place_of_a_cohort_is_refused(one):
    with pytest.raises(ahp.UsageError, match="Put it in a list"):
        support.server().begin_round(one)
