"""What stays with each client of a `Federation`."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import fedahp_plugins as ahp
from tests import support


@dataclass
class Visits:
    count: int = 0


class Diary(nn.Identity):
    """A layer whose state is no tensor."""

    def __init__(self):
        super().__init__()
        self.notes = {"seen": (), "visits": Visits(), "sums": np.zeros(2)}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def write_diary(client, model):
    notes = model[-1].notes
    notes["seen"] += (client,)
    notes["visits"].count += 1
    notes["sums"] += client
    return support.train(client, model)


def test_entries_that_are_no_tensors_stay_with_their_client_and_are_resumed(tmp_path):
    def start():
        return support.federation(support.mlp().append(Diary()), checkpoint=tmp_path / "a")

    first = start()
    for cohort in [1, 2], [2]:
        first.round(cohort, write_diary)
    resumed = start()
    resumed.round([2, 3], write_diary)
    for client, turns in (1, 1), (2, 3), (3, 1):
        notes = resumed.site_model(client)[-1].notes
        assert (notes["seen"], notes["visits"]) == ((client,) * turns, Visits(turns))
        assert notes["sums"].tolist() == [client * turns] * 2


def shifted(client):
    inputs, labels = support.blobs(client, 200)
    return 3 * inputs + 20 * client, labels


def train_at_site(client, model):
    (inputs, labels), optimizer = shifted(client), torch.optim.SGD(model.parameters(), 0.2)
    for _ in range(20):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return len(labels), None


def fedbn(**options):
    model = nn.Sequential(nn.BatchNorm1d(8), *support.mlp(norm=True))
    return support.federation(model, local_keys=["0.*", "2.*"], **options)


def test_each_site_exports_a_model_that_works_there(tmp_path):
    federation = fedbn(guard=False)
    for _ in range(2):
        federation.round([1, 2], train_at_site)
    assert federation.prune(0.25)
    federation.round([1, 2], train_at_site)
    with pytest.raises(ahp.ModelError, match="site_model"):
        ahp.export_model(federation.finish(), (support.X,), tmp_path)
    ahp.export_model(federation.site_model(1), (support.X,), tmp_path)
    models = {1: torch.export.load(tmp_path / "model.pt2").module()}
    models[2] = federation.site_model("2").eval()
    assert models[2][1].out_features == 18
    for client, model in models.items():
        inputs, labels = shifted(client)
        assert (model(inputs).argmax(1) == labels).float().mean() > 0.8
    with pytest.raises(ahp.UsageError, match="has not trained"):
        federation.site_model(3)


def test_evaluate_gets_the_mean_of_the_cohorts_local_layers():
    federation, seen = fedbn(), []
    federation.round([1, 3], train_at_site, lambda model: seen.append(model[0].running_mean))
    sites = [federation.site_model(client)[0].running_mean for client in (1, 3)]
    torch.testing.assert_close(seen[0], sum(sites) / 2)
    assert seen[0].min() > 30


def test_lazy_layers_may_be_shared_or_local():
    model = nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d(), nn.ReLU(), nn.Linear(16, 3))
    federation = support.federation(model, local_keys=["1.*"])
    for _ in range(8):
        assert federation.round([0, 1], support.train).uploads == 2
    assert support.accuracy(federation.site_model(0)) > 0.7


def test_a_turn_that_does_not_count_leaves_the_local_layers_as_they_were():
    def diverge(_, model):
        for weight in model.parameters():
            nn.init.constant_(weight, torch.nan)
        return 1, None

    federation = fedbn()
    federation.round([1], train_at_site)
    before = federation.local_states["1"]
    assert federation.round([1], diverge).uploads == 0
    with pytest.raises(ZeroDivisionError):
        federation.round([1], train_at_site, lambda _: 1 / 0)
    support.assert_same(federation.local_states["1"], before)
