import torch
from torch import nn

from fedahp_loop import Federation


def published_share(change):
    """How much of the exact change clients have been told after some rounds of `change()`."""
    model = nn.Linear(200, 200, bias=False)
    nn.init.zeros_(model.weight)

    def train(client, local):
        local.weight.data += change()
        return 1, None

    run = Federation(model, (torch.ones(1, 200),))
    for _ in range(15):
        run.round([0, 1], train)
    exact = run.server.run.weights["weight"]
    return 1 - (run.model.weight - exact).square().sum() / exact.square().sum()


def test_steady_progress_gets_a_finer_grid_than_jitter():
    drift = torch.randn(200, 200)
    assert published_share(lambda: drift) > 0.97
    assert 0.6 < published_share(lambda: torch.randn(200, 200)) < 0.85
