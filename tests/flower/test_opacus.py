"""Opacus in a handler, as docs/privacy.md shows it."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import fedahp_plugins as ahp
from tests.flower import local

PAGE = Path(__file__).parents[2] / "docs" / "privacy.md"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_ends_where_it_does_without_us_and_goes_on_after_a_prune(monkeypatch):
    names = {}
    exec(re.search(r"```py\n(from opacus.*?)```", PAGE.read_text(), re.DOTALL)[1], names)

    def fit(model, client):
        inputs, labels = local.data(client)
        names["train_privately"](model, DataLoader(TensorDataset(inputs, labels), 16))
        return len(labels), 0.0

    def run(options, rounds, *plugins):
        outcome = app.run(app.grid(), options, rounds, plugins=plugins, central=False)
        return outcome, [
            torch.cat([*map(torch.flatten, s.values())]) for s in outcome.states.values()
        ]

    monkeypatch.setattr(local, "fit", fit)
    app = local.MessageApp(
        load=ahp.load_state_dict, spy=lambda node, number, *_: torch.manual_seed(9 * number + node)
    )
    _, stock = run(None, 3)
    outcome, ours = run({"fedahp-privacy": "local"}, 4, local.Prune(3))
    assert (ours[3] - stock[3]).square().sum() < 0.1 * (stock[3] - stock[0]).square().sum()
    server = outcome.strategy.server
    assert [(r.loss, r.grad_norm) for r in server.run.receipts] == [(None, None)] * 3
    assert not server.run.scores
    assert outcome.train_metrics[4]["fedahp-parameters"] < 7500
    assert server.totals.saving > 5
