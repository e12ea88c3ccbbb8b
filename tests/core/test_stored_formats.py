"""Files as each format version wrote them. They must open for ever: never make them again."""

import json
import sys
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fedahp_plugins as ahp
from fedahp_plugins.lab.logs import read_runs
from tests import support

V1, V2, V3 = (Path(__file__).parents[1] / "samples" / version for version in ("v1", "v2", "v3"))


def expected(folder):
    """What the release that wrote each sample had in memory, mostly as `checksums`."""
    return json.loads((folder / "expected.json").read_text())


def checksums(tensors):
    flat = {name: tensor.detach().contiguous().reshape(-1) for name, tensor in tensors.items()}
    return {name: zlib.crc32(values.view(torch.uint8).numpy()) for name, values in flat.items()}


def held_by(client):
    return client._held.model.weights


def wide():
    model = torch.nn.Linear(160, 160, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model


def convolutional():
    """Large enough for long lists. Its weights come from no library's random numbers."""
    layers = torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.Linear(64, 520)
    model = torch.nn.Sequential(*layers)
    for weight in (*layers[0].parameters(), *layers[2].parameters()):
        noise = [zlib.crc32(b"%d" % (n * n)) % 257 - 128 for n in range(weight.numel())]
        weight.data = torch.tensor(noise).view(weight.shape) / 1024
    return model


def test_a_checkpoint_in_the_middle_of_a_guards_trial():
    server = support.server(support.mlp(norm=True))
    server.restore(V1 / "checkpoint")
    support.assert_same(server.model.state_dict(), load_file(V1 / "model.safetensors"))
    model = support.mlp(norm=True)
    report = support.play(server, {0: ahp.Client()}, lambda m: m[0].out_features / 120, model)
    assert report.round == 4
    assert server.finish()[0].out_features == 24


def test_a_trial_can_still_go_back_to_the_model_from_before_its_prune():
    federation = support.federation(support.mlp(norm=True))
    federation.server.restore(V2 / "trial")
    assert checksums(federation.model.state_dict()) == expected(V2)["trial"]
    report = federation.round([0, 1], support.train, lambda model: model[0].out_features / 30)
    assert (report.round, report.uploads) == (5, 2)
    assert checksums(federation.finish().state_dict()) == expected(V2)["before-trial"]


def test_an_old_clients_state_opens_but_an_old_message_does_not():
    client = ahp.Client.from_bytes((V1 / "client").read_bytes())
    support.assert_same(held_by(client), load_file(V1 / "client.safetensors"))
    for number, folder in (1, V1), (2, V2):
        with pytest.raises(ahp.MessageError, match=rf"version {number}.*version 3"):
            client.receive((folder / "download").read_bytes())


@pytest.mark.parametrize("sample", ["client", "client-conv"])
def test_a_client_holds_its_exact_model_and_then_needs_no_old_coder(sample, monkeypatch):
    client = ahp.Client.from_bytes((V2 / sample).read_bytes())
    assert checksums(held_by(client)) == expected(V2)[sample]
    monkeypatch.setitem(sys.modules, "constriction", None)
    assert checksums(held_by(ahp.Client.from_bytes(client.to_bytes()))) == expected(V2)[sample]


def test_only_old_client_state_needs_the_old_coder(monkeypatch):
    monkeypatch.setitem(sys.modules, "constriction", None)
    support.server(support.mlp(norm=True)).restore(V2 / "trial")
    with pytest.raises(ahp.UsageError, match=r"fedahp-plugins\[migrate\]"):
        ahp.Client.from_bytes((V2 / "client").read_bytes())


def test_an_old_server_and_an_old_client_go_on_together():
    server = ahp.Server(wide(), (torch.ones(1, 160),))
    server.restore(V2 / "checkpoint")
    assert server.model.weight.sum().item() == pytest.approx(272.5312, abs=1e-3)
    client = ahp.Client.from_bytes((V2 / "client").read_bytes())
    name = 0 if client.client_id is None else client.client_id
    server.begin_round([name])
    support.assert_same(client.receive(server.send(name)), server.model.state_dict())


def test_a_federation_keeps_its_clients_residuals_and_local_layers():
    federation = support.federation(
        support.mlp(norm=True), method="stc", stc_share=0.1, local_keys=["1.*"]
    )
    federation.server.restore(V2 / "federation")
    then = expected(V2)["federation"]
    assert checksums(federation.model.state_dict()).items() >= then["model"].items()
    assert checksums(federation.local_states["2"]) == then["local"]
    residuals = federation._clients._wake(2)._plugins.states["stc"]["residuals"]
    assert checksums(residuals) == then["residuals"]

    def train(client, model):
        assert torch.equal(model[0].weight, federation.model[0].weight)
        return support.train(client, model)

    # Client 2 had missed two rounds, whose patches the checkpoint holds in the old coding.
    assert [federation.round([0, 2], train).uploads for _ in range(2)] == [2, 2]


@pytest.mark.parametrize("start", ["send", "seed", "held"])
def test_a_clients_state_from_each_kind_of_start_and_a_download_that_builds_on_it(start):
    own = convolutional().state_dict() if start == "held" else None
    client = ahp.Client.from_bytes((V3 / f"client-{start}").read_bytes(), start=own)
    assert checksums(held_by(client)) == expected(V3)[start]["before"]
    received = client.receive((V3 / f"download-{start}").read_bytes())
    assert checksums(received) == expected(V3)[start]["after"]


def test_a_pruned_federation_with_local_layers():
    federation = support.federation(support.mlp(norm=True), local_keys=["1.*"])
    federation.server.restore(V3 / "federation")
    assert checksums(federation.site_model(1).state_dict()) == expected(V3)["federation"]
    report = federation.round([0, 1], support.train)
    assert (report.round, report.uploads) == (5, 2)


def test_an_export():
    model = support.mlp(norm=True)
    ahp.load_state_dict(model, load_file(V2 / "export" / "model.safetensors"))
    assert model.eval()(torch.ones(1, 8))[0].tolist() == pytest.approx(
        expected(V2)["export"], abs=1e-5
    )


@pytest.mark.parametrize(("folder", "rounds", "width"), [(V1, 3, 12), (V2, 4, 24), (V3, 4, 12)])
def test_a_run_log(folder, rounds, width):
    (run,) = read_runs([folder / "log.jsonl"])
    assert (run.method, run.scores()) == ("fedahp", [0.5, 0.6, 0.7, 0.4][:rounds])
    assert run.widths() == {"0": width}


def normalised():
    model = torch.nn.Sequential(torch.nn.Linear(96, 96, bias=False), torch.nn.BatchNorm1d(96))
    torch.nn.init.zeros_(model[0].weight)
    return model


def test_factors_and_rounded_statistics_in_a_checkpoint_a_client_and_a_download():
    then, server = json.loads((V3 / "factors.json").read_text()), ahp.Server(normalised())
    server.restore(V3 / "checkpoint-factors")
    assert server.run.quantised.factors
    assert checksums(server.model.state_dict()) == then["after"]
    client = ahp.Client.from_bytes((V3 / "client-factors").read_bytes())
    assert checksums(held_by(client)) == then["before"]
    assert checksums(client.receive((V3 / "download-factors").read_bytes())) == then["after"]
