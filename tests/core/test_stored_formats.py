"""Files as each format version wrote them. They must open for ever: never make them again."""

from pathlib import Path

import torch
from safetensors.torch import load_file

import fedahp_plugins as ahp
from fedahp_plugins.lab.logs import read_runs
from tests import support

V1 = Path(__file__).parents[1] / "samples" / "v1"


def test_a_checkpoint_in_the_middle_of_a_guards_trial():
    server = support.server(support.mlp(norm=True))
    server.restore(V1 / "checkpoint")
    support.assert_same(server.model.state_dict(), load_file(V1 / "model.safetensors"))
    report = support.play(server, {0: ahp.Client()}, lambda _: 0.1, support.mlp(norm=True))
    assert report.round == 4
    assert server.finish()[0].out_features == 24


def test_a_clients_state_and_a_download_that_builds_on_it():
    client = ahp.Client.from_bytes((V1 / "client").read_bytes())
    state = client.receive((V1 / "download").read_bytes())
    support.assert_same(state, load_file(V1 / "model.safetensors"))
    assert torch.equal(state["1.num_batches_tracked"], torch.tensor(9))


def test_a_run_log():
    (run,) = read_runs([V1 / "log.jsonl"])
    assert (run.method, run.scores(), run.widths()) == ("fedahp", [0.5, 0.6, 0.7], {"0": 12})
