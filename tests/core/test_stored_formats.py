"""Files as each format version wrote them. They must open for ever: never make them again."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fedahp_plugins as ahp
from fedahp_plugins.lab.logs import read_runs
from tests import support

V1, V2 = (Path(__file__).parents[1] / "samples" / version for version in ("v1", "v2"))


def wide():
    """Wide enough for its gaps to go in bulk."""
    model = torch.nn.Linear(160, 160, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model


def test_a_checkpoint_in_the_middle_of_a_guards_trial():
    server = support.server(support.mlp(norm=True))
    server.restore(V1 / "checkpoint")
    support.assert_same(server.model.state_dict(), load_file(V1 / "model.safetensors"))
    report = support.play(server, {0: ahp.Client()}, lambda _: 0.1, support.mlp(norm=True))
    assert report.round == 4
    assert server.finish()[0].out_features == 24


def test_an_old_clients_state_opens_but_an_old_message_does_not():
    client = ahp.Client.from_bytes((V1 / "client").read_bytes())
    support.assert_same(client._held.edition.weights, load_file(V1 / "client.safetensors"))
    with pytest.raises(ahp.MessageError, match=r"version 1.*version 2"):
        client.receive((V1 / "download").read_bytes())


def test_a_checkpoint_a_clients_state_and_a_download_that_builds_on_it():
    server = ahp.Server(wide(), (torch.ones(1, 160),))
    server.restore(V2 / "checkpoint")
    client = ahp.Client.from_bytes((V2 / "client").read_bytes())
    support.assert_same(client.receive((V2 / "download").read_bytes()), server.model.state_dict())
    assert server.model.weight.sum().item() == pytest.approx(272.5312, abs=1e-3)


def test_a_run_log():
    (run,) = read_runs([V1 / "log.jsonl"])
    assert (run.method, run.scores(), run.widths()) == ("fedahp", [0.5, 0.6, 0.7], {"0": 12})
