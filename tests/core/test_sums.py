"""The server is given only the mean of the clients' vectors, or a sum of integers."""

import copy

import numpy as np
import pytest
import torch

import fedahp_plugins as ahp
from fedahp_loop import Federation
from fedahp_plugins.codec.vector import read_vector, write_vector
from tests import support
from tests.core.test_docs import DOCS, run_examples


def play(server, clients, model, evaluate=None, absent=(), train=support.train):
    server.begin_round(clients)
    vectors, weights = {}, []
    for name, client in clients.items():
        ahp.load_state_dict(local := copy.deepcopy(model), client.receive(server.send(name)))
        if name not in absent:
            weights.append(train(name, local)[0])
            vectors[name] = client.send_vector(local, clipping_norm=100)
    server.receive_mean(vectors, np.average([*vectors.values()], 0, weights))
    return server.end_round(evaluate)


def fleet(count=4):
    return {name: ahp.Client(name) for name in range(count)}


def test_the_privacy_page():
    names = run_examples(DOCS / "privacy.md")
    assert names["accuracy"] > 0.85
    assert names["server"].totals.saving > 10


def test_without_the_codec_it_is_fedavg():
    model = support.mlp(norm=True)
    summed, plain = (support.server(model, method="fedavg", privacy=p) for p in ("secure", "none"))
    ours, theirs = fleet(), fleet()
    for _ in range(3):
        play(summed, ours, model), support.play(plain, theirs, model=model)
    torch.testing.assert_close(summed.model.state_dict(), plain.model.state_dict())


@pytest.mark.parametrize("privacy", ["secure", "central"])
def test_both_sides_agree_through_absences_prunes_and_a_restart(privacy, tmp_path):
    model, clients = support.Residual(), fleet()
    options = {"privacy": privacy, "checkpoint": tmp_path / "run", "target_flops": 0.5}
    server = support.server(model, num_rounds=12, **options)
    for number in range(12):
        if number == 6:
            server = support.server(model, num_rounds=12, **options)
        report = play(server, clients, model, support.accuracy, absent=[number % 5])
    assert support.accuracy(server.model) > 0.8
    assert report.parameters < 0.55 * 34_563
    assert server.run.quantised.walk
    assert bool(server.run.scores) == (privacy == "secure")
    support.assert_same(clients[0].receive(server.send_evaluation(0)), server.model.state_dict())
    with pytest.raises(ahp.UsageError, match="another privacy"):
        support.server(model, checkpoint=tmp_path / "run")


def test_the_example_inputs_do_not_reach_a_private_model():
    config = ahp.Config(privacy="central")
    runs = [ahp.Server(support.mlp(), (x,), config).run for x in (support.X, -support.X)]
    assert torch.equal(*(run.example_inputs[0] for run in runs))
    assert runs[0].channels.groups


def test_an_embedding_is_whole_and_a_still_model_stays_still():
    model = torch.nn.Sequential(torch.nn.Embedding(300, 16), torch.nn.Linear(16, 300))
    server = ahp.Server(model, None, ahp.Config(privacy="secure", compression=8, start="held"))
    clients = {0: ahp.Client(start=model)}
    for _ in range(3):
        report = play(server, clients, model, train=lambda *_: [1])
    assert 4800 < report.bytes_up / 4 < 9600
    support.assert_same(server.model.state_dict(), model.state_dict())


@pytest.mark.parametrize(("privacy", "noise"), [("secure", 0.0), ("central", 1.0)])
def test_rare_rows_among_plain_arrays_get_no_noise_that_would_show(privacy, noise):
    rng = np.random.default_rng(0)
    table, config = rng.normal(size=(2000, 8)), ahp.Config(privacy=privacy, compression=8)
    server, client = ahp.Server([table], config=config), ahp.Client()
    for _ in range(3):
        server.begin_round([0])
        (rows,) = client.receive(server.send(0))
        vector = client.send_vector([rows + 0.1 / np.arange(1, 2001)[:, None]], clipping_norm=100)
        server.receive_mean([0], vector + noise * rng.normal(size=len(vector)), noise=noise)
        server.end_round()
    assert len(vector) < table.size / 4 if noise else len(vector) == table.size


def test_noise_is_less_where_successive_means_agree():
    def length(seeds):
        model, client = support.Residual(), ahp.Client()
        server = ahp.Server(model, config=ahp.Config(privacy="secure"))
        for seed in seeds:
            server.begin_round(range(30))
            state = client.receive(server.send(0))
            torch.manual_seed(seed)
            vector = client.send_vector(
                {n: t + 1e-4 * torch.randn_like(t) for n, t in state.items()}
            )
            server.receive_mean([0], vector)
            server.end_round()
        return len(vector)

    assert length([0] * 5) > 2 * length(range(5))


def test_what_would_go_around_the_sum_is_refused():
    server, client = support.server(privacy="secure"), ahp.Client()
    server.begin_round([0, 1])
    state = client.receive(server.send(0))
    with pytest.raises(ahp.UsageError, match="send_vector"):
        client.send(state, num_examples=1)
    vector = client.send_vector(state)
    with pytest.raises(ahp.UsageError, match="receive_mean"):
        server.receive(0, b"")
    wrong = [([0], vector[1:]), ([0], vector + np.nan), ([0], vector.astype(int)), ([1], vector)]
    for clients, mean in wrong:
        with pytest.raises(ahp.MessageError):
            server.receive_mean(clients, mean)
    server.receive_mean([0], vector)
    with pytest.raises(ahp.MessageError, match="already"):
        server.receive_mean([0], vector)
    with pytest.raises(ahp.ModelError, match="all train one model"):
        server.greet(2, ahp.Client(max_parameters=100).greeting())
    for method in "fedahp-paper", "stc", "fedlp", "lotteryfl", "fedlth":
        with pytest.raises(ahp.ConfigError, match="all have one form"):
            support.server(privacy="secure", method=method)
    with pytest.raises(ahp.ConfigError, match="nothing would be private"):
        Federation(support.mlp(), config=ahp.Config(privacy="central"))


def test_central_privacy_asks_for_a_bound_and_keeps_variances_under_unknown_noise():
    server, client = support.server(support.mlp(norm=True), privacy="central"), ahp.Client()
    server.begin_round([0])
    state = client.receive(server.send(0))
    with pytest.raises(ahp.UsageError, match="Give clipping_norm"):
        client.send_vector(state)
    server.receive_mean([0], client.send_vector(state, clipping_norm=1) - 2)
    server.end_round()
    assert server.model[1].running_var.min() == 1


def test_a_frozen_weight_that_changes_is_not_lost_in_silence():
    model = support.mlp()
    model[0].requires_grad_(False)
    server, client = support.server(model, privacy="secure"), ahp.Client()
    server.begin_round([0])
    state = client.receive(server.send(0))
    state["0.bias"] += 1
    with pytest.raises(ahp.ModelError, match="frozen"):
        client.send_vector(state)


@pytest.mark.parametrize("seed", range(20))
def test_a_sum_of_integers_gives_the_weighted_mean(seed):
    rng = np.random.default_rng(seed)
    count, bits = int(rng.integers(1, 40)), int(rng.integers(20, 63))
    code = ahp.FixedPoint(count + int(rng.integers(3)), max_weight=500, bits=bits, max_entry=2)
    vectors, weights = rng.uniform(-2, 2, (count, 50)), rng.integers(100, 501, count)
    vectors[:, :2], weights[0] = (2, -2), 500
    integers = np.array([code.encode(*pair) for pair in zip(vectors, weights, strict=True)])
    assert 0 <= integers.min() <= integers.astype(object).sum(0).max() < 2**bits
    error = code.decode(integers.sum(0)) - np.average(vectors, 0, weights)
    assert np.abs(error).max() < 1e-12 + 60 * code.clients / 2**bits


def test_a_sum_refuses_what_it_cannot_hold():
    code, ones = ahp.FixedPoint(3, max_weight=10), np.ones(5)
    for vector, weight in (ones, 11), (ones, -1), (9 * ones, 10), (np.nan * ones, 1):
        with pytest.raises(ahp.MessageError):
            code.encode(vector, weight)
    one = code.encode(ones, 10)
    for total in 4 * one, one / 2, code.encode(ones, 0), one + 2**31, []:
        with pytest.raises(ahp.MessageError):
            code.decode(total)
    for settings in {"clients": 0}, {"bits": 8}, {"bits": 64}, {"max_weight": np.inf}:
        with pytest.raises(ahp.ConfigError):
            ahp.FixedPoint(**{"clients": 3, "max_weight": 1} | settings)


@pytest.mark.parametrize("length", [1, 255, 256, 3000])
def test_a_coded_vector_has_a_fixed_size_and_keeps_its_norm(length):
    rng = np.random.default_rng(length)
    for vector in np.zeros(length), rng.normal(size=length), 1e9 * rng.standard_cauchy(length):
        data = write_vector(vector)
        decoded, norm = read_vector(data, length), np.linalg.norm(vector)
        assert len(data) == len(write_vector(np.ones(length)))
        assert np.linalg.norm(decoded) == pytest.approx(norm, rel=1e-6)
        assert np.linalg.norm(decoded - vector) <= 0.04 * norm
    with pytest.raises(ahp.MessageError):
        read_vector(data[1:], length)


def test_under_local_privacy_an_upload_has_nothing_that_was_measured_before_the_noise():
    def messages(secret):
        server = support.server(method="fedahp-u", privacy="local")
        server.begin_round([0])
        client, model = ahp.Client(0), support.mlp()
        ahp.load_state_dict(model, client.receive(server.send(0)))
        support.train(0, model)
        server.revise({0: client.preview(model, secret, secret)})
        facts = {"loss": secret, "grad_norm": secret, "metrics": {"accuracy": secret}}
        server.receive(0, client.send(model, num_examples=1, seconds=1.0, **facts))
        server.end_round()
        (receipt,) = server.run.receipts
        return server.run.previews, receipt.loss, receipt.grad_norm, receipt.metrics

    assert messages(0.25) == messages(0.75)
