"""Many clients in one process."""

import gc

import pytest
import torch
from torch import nn

import fedahp_plugins as ahp
from fedahp_plugins.hosting import clients
from fedahp_plugins.hosting.shelf import Shelf
from tests import support


def tensor_bytes():
    gc.collect()
    storages = (
        x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor and not x.is_sparse
    )
    return sum({s.data_ptr(): s.nbytes() for s in storages}.values())


@pytest.mark.parametrize("method", ["fedahp", "stc"])
def test_memory_does_not_follow_the_number_of_clients(method, monkeypatch):
    monkeypatch.setattr(clients, "_MAX_MODELS", 4)
    federation, sizes = support.federation(support.Residual(64), method=method), []
    for first in range(0, 36, 3):
        federation.round(range(first, first + 3), support.train)
        if first in (15, 33):
            sizes.append(tensor_bytes())
    one_model = sum(weight.nbytes for weight in federation.model.parameters())
    assert sizes[1] - sizes[0] < one_model


@pytest.mark.parametrize("method", ["fedahp", "stc"])
def test_a_shelved_client_goes_on_as_if_it_had_stayed(method, monkeypatch, tmp_path):
    def run(**options):
        federation = support.federation(method=method, **options)
        reports = [federation.round([n % 4, (n + 1) % 4], support.train) for n in range(6)]
        return federation, [(r.bytes_up, r.bytes_down) for r in reports]

    live, traffic = run()
    monkeypatch.setattr(clients, "_MAX_CLIENTS", 1)
    shelved, same_traffic = run(checkpoint=tmp_path / "a")
    assert traffic == same_traffic
    resumed = support.federation(method=method, checkpoint=tmp_path / "a")
    for federation in live, shelved, resumed:
        federation.round(range(4), support.train)
        support.assert_same(federation.model.state_dict(), live.model.state_dict())


def test_the_shelf_keeps_a_shared_model_until_its_last_client_goes():
    server, shelf, saved = support.server(), Shelf(), {}
    server.begin_round(["a", "b"])
    for name in "ab":
        client = ahp.Client(name)
        client.receive(server.send(name))
        saved[name] = client.to_bytes()
        shelf.put(name, saved[name])
    shelf.discard("a")
    assert (shelf.get("a"), shelf.get("b")) == (None, saved["b"])


def test_a_client_that_lacks_what_its_download_builds_on_loses_no_round():
    federation = support.federation()
    federation.round([0, 1], support.train)
    federation.server.hand_over({0: 2})
    assert federation.round([2], support.train).uploads == 1


def first_download(model, **options):
    return support.federation(model, **options).round([0], support.train).bytes_down


def test_weights_that_clients_hold_do_not_travel():
    model = support.Residual()
    weights = sum(weight.numel() for weight in model.parameters())
    assert first_download(model, start="held") < weights / 20 < first_download(model) / 4
    model.branch.requires_grad_(False)
    assert first_download(model) < weights / 5


def diverge(_, model):
    nn.init.constant_(next(model.parameters()), torch.nan)
    return 1, None


def test_frozen_weights_do_not_travel_after_a_turn_without_an_upload():
    model = support.Residual()
    model.branch.requires_grad_(False)
    federation = support.federation(model)
    first = federation.round([0], diverge)
    assert federation.round([0], support.train).bytes_down < 1.1 * first.bytes_down


def test_a_run_in_which_every_client_diverges_stops_with_their_reason():
    federation = support.federation()
    with pytest.raises(ahp.FedAHPError, match="NaN"):
        for _ in range(5):
            federation.round([0, 1], diverge)
