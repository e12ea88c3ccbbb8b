import pytest
import torch
from torch import nn

from fedahp_loop import Federation


def played(changes, rounds):
    """A run whose clients add `change(weight)` to each layer, for each of `changes`."""
    model = nn.Sequential(*(nn.Linear(200, 200, bias=False) for _ in changes))
    for layer in model:
        nn.init.zeros_(layer.weight)

    def train(client, local):
        for layer, change in zip(local, changes, strict=True):
            layer.weight.data += change(layer.weight.data)
        return 1, None

    run = Federation(model, (torch.ones(1, 200),))
    return run, [run.round([0, 1], train) for _ in range(rounds)]


def progress(weight, drift):
    return float((weight.detach() * drift).sum() / drift.square().sum())


def test_clients_are_a_little_ahead_in_steady_progress():
    drift = torch.randn(200, 200) * torch.rand(200, 1) ** 2
    run, _ = played([lambda _: drift], 12)
    assert progress(run.server.run.weights["0.weight"], drift) == pytest.approx(12, abs=0.1)
    assert progress(run.model[0].weight, drift) == pytest.approx(12.4, abs=0.25)


def test_updates_that_ask_for_what_is_held_back_get_a_finer_grid_than_jitter():
    def held_back(change):
        run, _ = played([change], 15)
        exact = run.server.run.weights["0.weight"]
        return (run.model[0].weight - exact).square().sum() / exact.square().sum()

    optimum = torch.randn(200, 200)
    assert held_back(lambda weight: 0.2 * (optimum - weight)) < 0.03
    assert 0.15 < held_back(torch.randn_like) < 0.45


def test_a_tensor_that_hardly_moves_costs_few_bytes_and_the_server_loses_none_of_it():
    drift = torch.randn(200, 200)
    _, even = played([lambda _: drift, lambda _: drift], 10)
    run, uneven = played([lambda _: drift, lambda _: drift / 100], 10)
    assert uneven[-1].bytes_up < 0.7 * even[-1].bytes_up
    assert progress(run.server.run.weights["1.weight"], drift) == pytest.approx(0.1, rel=0.15)


def test_a_large_tensor_that_has_hardly_moved_waits_until_it_has():
    model = nn.Sequential(nn.Linear(200, 2000, bias=False), nn.Linear(2000, 10, bias=False))
    body, head = (torch.randn_like(layer.weight) for layer in model)
    run, start = Federation(model, (torch.ones(1, 200),)), model[0].weight.detach()

    def play(rate):
        def train(client, local):
            local[0].weight.data += rate * body
            local[1].weight.data += head
            return 1, None

        return [run.round(range(5), train) for _ in range(4)][-1]

    faint = play(0.005)
    assert faint.bytes_down < 0.2 * play(1).bytes_down
    assert progress(run.model[0].weight - start, body) == pytest.approx(4.4, rel=0.05)


def test_a_model_that_is_all_embeddings_gets_its_updates_more_exactly():
    change = torch.randn(200, 200)

    def train(client, local):
        local.weight.data += change
        return 1, None

    def error(model, example):
        nn.init.zeros_(model.weight)
        run = Federation(model, (example,))
        run.round(range(5), train)
        return (run.model.weight - change).square().mean()

    assert error(nn.Embedding(200, 200), torch.tensor([1])) < 0.02
    assert error(nn.Linear(200, 200, bias=False), torch.ones(1, 200)) > 0.3
