"""Arrays in place of a model, and tensors that are not what their flags say."""

import numpy as np
import pytest
import torch
from torch import nn

import fedahp_plugins as ahp
from fedahp_loop import Federation
from tests import support

KINDS = {
    "numpy list": lambda named: list(named.values()),
    "numpy mapping": dict,
    "tensor list": lambda named: [torch.from_numpy(array) for array in named.values()],
    "tensor mapping": lambda named: {k: torch.from_numpy(array) for k, array in named.items()},
}


def entries(arrays):
    return list(arrays.values() if isinstance(arrays, dict) else arrays)


def rounds(server, change, count, clients=3):
    ends = [ahp.Client() for _ in range(clients)]
    for _ in range(count):
        server.begin_round(range(clients))
        for name, client in enumerate(ends):
            trained = change(client.receive(server.send(name)))
            server.receive(name, client.send(trained, num_examples=1 / 3))
        server.end_round()
    return server.finish()


@pytest.mark.parametrize("kind", KINDS)
def test_arrays_train_and_keep_their_kind_and_types(kind):
    rng = np.random.default_rng(0)
    target = {
        "matrix": rng.normal(size=(40, 30)).astype(np.float32),
        "double": rng.normal(size=7),
        "scalar": np.array(-2.0),
        "spectrum": (rng.normal(size=(20, 20)) + 1j).astype(np.complex64),
        "key": np.array([7, 2**32 - 1], np.uint32),
    }
    start = KINDS[kind]({k: v if k == "key" else np.zeros_like(v) for k, v in target.items()})

    def change(arrays):
        assert type(arrays) is type(start)
        pairs = zip(target.items(), map(np.asarray, entries(arrays)), strict=True)
        return KINDS[kind]({k: x if k == "key" else np.asarray((x + t) / 2) for (k, t), x in pairs})

    final = rounds(ahp.Server(start), change, 25)
    for got, first, wanted in zip(entries(final), entries(start), target.values(), strict=True):
        assert (type(got), got.dtype) == (type(first), first.dtype)
        np.testing.assert_allclose(np.asarray(got), wanted, atol=0.02)


@pytest.mark.parametrize("first_variance", [0.0, 1.0])
def test_running_statistics_stay_valid_though_nothing_names_them(first_variance):
    variances, means = np.logspace(-6, 3, 300), np.linspace(-50, 50, 300)
    start = [np.ones((300, 8)) * np.arange(-4, 4), np.zeros(300), np.full(300, first_variance)]

    def change(arrays):
        assert (arrays[2] >= 0).all()
        return [arrays[0] + np.random.default_rng(0).normal(size=(300, 8)), means, variances]

    final = rounds(ahp.Server(start), change, 3)
    np.testing.assert_allclose(final[2], variances, rtol=1e-4)
    if first_variance:
        np.testing.assert_allclose(final[1], means, rtol=1e-4)


@pytest.mark.parametrize(
    ("arrays", "reason"),
    [
        ({"layer": {"kernel": np.ones(3)}}, "flat mapping"),
        ([np.ones(3), "text"], "numeric arrays"),
        ({}, "nothing to learn"),
        (np.ones(3), "mapping or list"),
    ],
)
def test_what_cannot_be_trained_is_refused(arrays, reason):
    with pytest.raises(ahp.ModelError, match=reason):
        ahp.Server(arrays)


def test_a_model_without_example_inputs_trains_and_is_not_pruned():
    run = Federation(support.mlp())
    reports = [run.round([0, 1], support.train) for _ in range(8)]
    assert reports[-1].loss < reports[0].loss / 2
    assert reports[-1].flops is None
    assert not run.prune(0.5)


def test_keys_that_a_partial_upload_lacks_stay_unchanged():
    server, client = ahp.Server({"a": -np.ones(3), "b": -np.ones(4)}), ahp.Client()
    server.begin_round([0])
    trained = {"a": client.receive(server.send(0))["a"] - 1}
    with pytest.raises(ahp.ModelError, match="lacks 1"):
        client.send(trained, num_examples=1)
    server.receive(0, client.send(trained, num_examples=1, partial=True))
    server.end_round()
    np.testing.assert_allclose(server.model["a"], -2, rtol=0.05)
    assert (server.model["b"] == -1).all()


@pytest.mark.parametrize("method", ["fedahp", "fedavg", "fedahp-paper", "fedlp", "stc"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_frozen_tensor_that_one_client_changes_gets_that_clients_share(method, dtype):
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 3)).to(dtype)
    model[0].requires_grad_(False)

    def train(client, local):
        local[0].bias.data += 1.0 * (client == 0 and run.server.run.round > 1)
        return 1 + 2 * client, None

    run = Federation(model, None, ahp.Config(method=method, stc_share=1))
    for _ in range(5):
        run.round([0, 1], train)
    torch.testing.assert_close(run.model[0].bias, model[0].bias + 1, atol=0.1, rtol=0)
    assert torch.equal(run.model[0].weight, model[0].weight)


def test_clients_that_hold_one_version_share_its_memory():
    server, clients = support.server(support.mlp(300)), {name: ahp.Client() for name in range(3)}
    for _ in range(2):
        support.play(server, clients)
    first, *others = (client._held.model for client in clients.values())
    assert all(other.base["0.weight"] is first.base["0.weight"] for other in others)
    assert all(o.grid["0.weight"].integers is first.grid["0.weight"].integers for o in others)
