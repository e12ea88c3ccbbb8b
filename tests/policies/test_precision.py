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
