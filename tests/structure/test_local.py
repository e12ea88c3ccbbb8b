"""Under FedBN, each client's own norm layers follow a prune, and its undoing."""

import pytest
import torch

import fedahp_plugins as ahp
from fedahp_plugins.structure.local import read_local
from tests import support

LOCAL = ["1.weight", "1.bias", "1.running_mean", "1.running_var"]


class Site:
    """It keeps its module, and its `Client` only as bytes."""

    def __init__(self, name):
        self.name, self.model = name, support.mlp(norm=True)
        self.saved = ahp.Client(name).to_bytes()

    def take_turn(self, server, steps=3):
        client = ahp.Client.from_bytes(self.saved)
        ahp.load_state_dict(self.model, client.receive(server.send(self.name)), strict=False)
        support.train(self.name, self.model.train(), steps) if steps else None
        server.receive(self.name, client.send(self.model.state_dict(), num_examples=1))
        self.saved = client.to_bytes()


def play(server, sites, steps=3):
    server.begin_round([site.name for site in sites])
    for site in sites:
        site.take_turn(server, steps)
    server.end_round()


class Remember:
    name = "remember"

    @ahp.hookimpl
    def on_prune(self, before):
        self.before = before


def test_a_site_keeps_its_values_for_the_channels_that_are_left_whichever_prunes_it_missed():
    server = support.server(support.mlp(norm=True), local_keys="1.*")
    regular, absent, newcomer = Site(0), Site(1), Site(2)
    play(server, [regular, absent])
    assert server.prune(0.25)
    play(server, [regular])
    play(server, [regular])
    assert server.prune(0.5)
    sites, kept = [regular, absent, newcomer], server.run.kept["0"]
    had = [read_local(site.model, LOCAL) for site in sites]
    play(server, sites, steps=0)
    for site, before in zip(sites, had, strict=True):
        assert site.model[1].num_features == len(kept) == 9
        for key in LOCAL:
            assert torch.equal(site.model.state_dict()[key], before[key][kept])
    for _ in range(3):
        play(server, sites)
    assert support.accuracy(newcomer.model) > 0.7


def test_restored_channels_get_the_sites_own_values_back():
    memory, site = Remember(), Site(0)
    server = support.server(support.mlp(norm=True), [memory], local_keys="1.*")
    play(server, [site])
    before = site.model[1].running_mean.clone()
    server.prune(0.5)
    gone = sorted({*range(24)} - {*server.run.kept["0"]})
    play(server, [site])
    trained = site.model[1].running_mean.clone()
    kept = server.run.kept["0"]
    server.run.regrow(memory.before, "a test")
    play(server, [site], steps=0)
    assert torch.equal(site.model[1].running_mean[gone], before[gone])
    assert torch.equal(site.model[1].running_mean[kept], trained)


@pytest.mark.parametrize("load", [ahp.load_state_dict, torch.nn.Module.load_state_dict])
def test_a_site_may_build_a_new_module_each_round_and_store_its_local_layers_itself(load):
    server = support.server(support.mlp(norm=True), local_keys="1.*")
    client, stored = ahp.Client(0), {"1.bias": torch.arange(24.0)}
    for ratio in 0, 0.25, 0, 0.5:
        server.prune(ratio)
        server.begin_round([0])
        model = support.mlp(norm=True)
        ahp.load_state_dict(model, client.receive(server.send(0)), strict=False)
        load(model, stored, strict=False)
        stored = {key: model.state_dict()[key] for key in LOCAL}
        server.receive(0, client.send(model.state_dict(), num_examples=1))
        server.end_round()
        assert stored["1.bias"].tolist() == server.run.kept["0"]
    ahp.load_state_dict(model, support.mlp(norm=True).state_dict())
    assert model(support.X).shape == (2, 3)


def test_the_servers_model_runs_and_is_still_refused_as_an_export(tmp_path):
    server = support.server(support.mlp(norm=True), local_keys="1.*")
    server.prune(0.5)
    server.save(tmp_path / "run")
    server = support.server(support.mlp(norm=True), local_keys="1.*")
    server.restore(tmp_path / "run")
    assert server.model(support.X).shape == (2, 3)
    with pytest.raises(ahp.ModelError, match="local"):
        ahp.export_model(server.model, None, tmp_path)


@pytest.mark.parametrize(("keys", "paddable"), [("3.*", False), ("1.*", True)])
def test_no_prune_reaches_a_local_head_or_a_local_norm_that_would_be_padded(keys, paddable):
    config = ahp.Config(local_keys=keys)
    server = ahp.Server(support.mlp(norm=True), (support.X,), config, paddable=paddable)
    assert not server.prune(0.5)
