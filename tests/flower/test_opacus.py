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
def test_it_learns_through_a_prune_and_no_gradient_norm_goes_around_the_noise(monkeypatch):
    names, norms = {}, []
    exec(re.search(r"```py\n(from opacus.*?)```", PAGE.read_text(), re.DOTALL)[1], names)

    def fit(model, client):
        inputs, labels = local.data(client)
        names["train_privately"](model, DataLoader(TensorDataset(inputs, labels), 16))
        return len(labels), 0.0

    class Look:
        @ahp.hookimpl
        def on_round_end(self, run):
            norms.extend(receipt.grad_norm for receipt in run.receipts)

    monkeypatch.setattr(local, "fit", fit)
    torch.manual_seed(0)
    app, plugins = local.MessageApp(load=ahp.load_state_dict), [local.Prune(3), Look()]
    outcome = app.run(app.grid(), {"fedahp-guard": False}, 12, plugins=plugins, fraction_evaluate=0)
    assert norms == [None] * 36
    assert local.score(local.loaded(local.mlp, outcome.states[12]))["accuracy"] > 0.45
    assert outcome.train_metrics[12]["fedahp-parameters"] < 7500
    assert outcome.train_metrics[12]["fedahp-saving"] > 10
