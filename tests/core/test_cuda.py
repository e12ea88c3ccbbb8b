"""Models that live on a GPU. Without one, these are skipped."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import fedahp_plugins as ahp
from fedahp_loop import Federation
from fedahp_plugins.lab.cli import main
from fedahp_plugins.methods import METHODS
from tests import support

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICE = "cuda"


def train(client, model):
    inputs, labels = (tensor.to(DEVICE) for tensor in support.blobs(client))
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for _ in range(3):
        optimizer.zero_grad()
        loss = cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
    return len(labels), loss


def federation(**options):
    model = support.mlp(256, norm=True).to(DEVICE)
    return Federation(model, (support.X.to(DEVICE),), ahp.Config(**options))


@pytest.mark.parametrize("options", [{"method": name} for name in METHODS] + [{"rho_max": 0.3}])
def test_every_method_learns_through_a_prune(options):
    run = federation(**options)
    for number in range(8):
        run.round(range(4), train)
        if number == 2:
            run.prune(0.25)
    model = run.finish()
    assert {tensor.device.type for tensor in model.state_dict().values()} == {DEVICE}
    assert model[0].out_features <= 192
    assert support.accuracy(model.cpu()) > 0.75


def test_an_upload_coded_on_the_gpu_is_the_one_coded_on_the_processor():
    def learned(device):
        server, client = support.server(support.mlp(4096), rho_max=0.3), ahp.Client()
        start, draws = support.weights(server.model), torch.Generator().manual_seed(0)
        for _ in range(2):
            server.begin_round([0])
            state = client.receive(server.send(0))
            trained = {n: w + torch.randn(w.shape, generator=draws) for n, w in state.items()}
            upload = client.send({n: w.to(device) for n, w in trained.items()}, num_examples=1)
            server.receive(0, upload)
            server.end_round()
        return torch.cat([(server.run.weights[name] - start[name]).flatten() for name in start])

    assert torch.cosine_similarity(learned(DEVICE), learned("cpu"), 0) > 0.99


def test_a_checkpoint_opens_on_a_processor(tmp_path):
    run = federation(checkpoint=tmp_path / "state")
    run.round(range(4), train)
    run.prune(0.25)
    run.round(range(4), train)
    resumed = support.federation(support.mlp(256, norm=True), checkpoint=tmp_path / "state")
    support.assert_same(resumed.model.state_dict(), run.model.cpu().state_dict())


def test_the_command_trains_a_fleet_and_exports_for_a_processor(tmp_path):
    flags = "--rounds 4 --stragglers --fleet mixed --prune-at 2:0.3 --guard off --cores 1"
    main(["run", "digits", *flags.split(), "--device", DEVICE, "--out", str(tmp_path)])
    program = torch.export.load(tmp_path / "model.pt2").module()
    assert program(torch.randn(3, 1, 16, 16)).shape == (3, 10)
