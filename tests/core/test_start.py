"""The starting weights: sent, held by the clients, or drawn from a seed."""

import copy

import pytest
import torch
from torch import nn

import fedahp_plugins as ahp
from fedahp_loop import Federation
from tests import support
from tests.support import assert_same, play


def wide():
    torch.manual_seed(0)
    layers = nn.Linear(8, 300), nn.ReLU(), nn.Linear(300, 300), nn.ReLU(), nn.Linear(300, 3)
    return nn.Sequential(*layers)


def first_download(server, client):
    server.begin_round([0])
    download = server.send(0)
    return client.receive(download), len(download)


def test_a_sent_start_moves_the_outputs_little_however_sensitive_the_model():
    inputs = torch.randn(64, 300) + 300
    model = nn.Linear(300, 4)
    model.weight.data -= model.weight.data.mean(1, keepdim=True)  # the offset cancels, if exact
    local = copy.deepcopy(model)
    local.load_state_dict(first_download(ahp.Server(model, (inputs,)), ahp.Client())[0])
    assert (local(inputs) - model(inputs)).norm() < 0.025 * model(inputs).norm()


def test_a_sent_start_takes_a_byte_for_each_weight_if_that_is_harmless():
    assert first_download(support.server(wide()), ahp.Client())[1] < 1.1 * 93_903


def test_what_training_never_changed_is_not_rounded():
    run = support.federation(wide())
    run.round([0, 1], lambda client, model: (1, None))
    assert_same(run.finish().state_dict(), wide().state_dict())


@pytest.mark.parametrize("method", ["fedahp", "fedavg"])
def test_a_held_start_is_exact_and_does_not_travel(method):
    server = support.server(wide(), start="held", method=method)
    state, length = first_download(server, ahp.Client(start=wide().state_dict()))
    assert_same(state, wide().state_dict())
    assert length < 300


@pytest.mark.parametrize("start", [None, support.mlp(), "another draw"])
def test_a_client_without_the_held_start_is_sent_it(start):
    if start == "another draw":
        start = {name: torch.randn_like(tensor) for name, tensor in wide().state_dict().items()}
    server, client = support.server(wide(), start="held"), ahp.Client(start=start)
    with pytest.raises(ahp.MessageError, match="starting weights"):
        first_download(server, client)
    assert_same(client.receive(server.send(0)), wide().state_dict())


def test_after_a_greeting_only_the_tensors_that_differ_travel():
    own = wide()
    own[4].reset_parameters()
    server, client = support.server(wide(), start="held"), ahp.Client(start=own)
    server.greet(0, client.greeting())
    state, length = first_download(server, client)
    assert_same(state, wide().state_dict())
    assert length < 4 * 903 + 300


def test_a_client_may_train_the_model_that_it_gave_as_the_start():
    own, server = wide(), support.server(wide(), start="held")
    client = ahp.Client(start=own.state_dict())
    for _ in range(3):
        server.forget(0)
        own.load_state_dict(first_download(server, client)[0])
        assert_same(own.state_dict(), server.model.state_dict())
        server.receive(0, client.send(own.state_dict(), num_examples=support.train(0, own)[0]))
        server.end_round()


def test_stored_state_leaves_the_held_start_out():
    server, clients = support.server(wide(), start="held"), {0: ahp.Client(start=wide())}
    play(server, clients, model=wide())
    state = clients[0].to_bytes()
    assert len(state) < 1000
    assert play(server, {0: ahp.Client.from_bytes(state, start=wide())}, model=wide()).uploads == 1
    with pytest.raises(ahp.UsageError, match="no model yet"):
        _ = ahp.Client.from_bytes(state).layout


def test_a_frozen_backbone_never_travels_in_a_loop():
    model = wide()
    model[:4].requires_grad_(False)
    run = support.federation(model)
    assert run.round([0, 1], support.train).bytes_down < 2 * 2000


@pytest.mark.parametrize("fill", [nn.init.kaiming_uniform_, nn.init.kaiming_normal_])
def test_a_seed_draws_weights_of_the_same_distribution(fill):
    model = wide()
    fill(model[2].weight)
    server = support.server(model, start="seed")
    state, length = first_download(server, ahp.Client())
    assert_same(state, server.model.state_dict())
    assert length < 1500
    shares = torch.tensor([0.02, 0.2, 0.5, 0.8, 0.98])
    drawn, given = (w.detach().quantile(shares) for w in (state["2.weight"], model[2].weight))
    torch.testing.assert_close(drawn, given, rtol=0.03, atol=2e-3)


def test_a_seed_keeps_what_is_no_independent_draw():
    model = nn.ParameterDict({"ones": torch.ones(400), "ramp": torch.linspace(-1, 1, 400)})
    model["orthogonal"] = nn.init.orthogonal_(torch.empty(100, 100))
    model["low_rank"] = torch.randn(100, 10) @ torch.randn(10, 100)
    model["table"] = torch.randn(100, 50).index_fill(0, torch.tensor([3]), 0)
    model["teacher"] = nn.Parameter(model["table"].detach().clone(), requires_grad=False)
    state = Federation(model, None, ahp.Config(start="seed")).model.state_dict()
    for name in "ones", "ramp", "orthogonal", "low_rank":
        assert torch.equal(state[name], model[name])
    assert not torch.equal(state["table"], model["table"])
    assert not state["table"][3].any()
    assert torch.equal(state["table"], state["teacher"])
