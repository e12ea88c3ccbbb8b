import pytest
import torch
from torch import nn

import fedahp_plugins as ahp
from fedahp_plugins.methods import METHODS
from tests import support


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_through_a_prune_and_restarts(method):
    server = support.server(support.mlp(64), method=method, stc_share=0.2, guard=False)
    states = {name: ahp.Client().to_bytes() for name in range(4)}
    for number in range(12):
        clients = {name: ahp.Client.from_bytes(states[name]) for name in (number % 2, 2, 3)}
        support.play(server, clients)
        states |= {name: client.to_bytes() for name, client in clients.items()}
        if number == 5:
            server.prune(0.25)
        if number == 8:
            states[2] = ahp.Client().to_bytes()
            server.begin_round([2])
            server.send(2)
            server.end_round()
    assert server.model[0].out_features <= 48
    assert support.accuracy(server.model) > 0.8


def shift(server, client, name, delta, **facts):
    received = client.receive(server.send(name))
    state = {"weight": received["weight"] + torch.tensor([delta])}
    server.receive(name, client.send(state, num_examples=1, **facts))
    return received["weight"][0].tolist()


def linear_server(values, **options):
    model = nn.Linear(len(values), 1, bias=False)
    model.weight.data = torch.tensor([values])
    return ahp.Server(model, (torch.ones(1, len(values)),), ahp.Config(**options))


def test_stc_sends_signs_times_their_mean_and_owes_the_rest():
    server, client = linear_server([0.0] * 4, method="stc", stc_share=0.5), ahp.Client()
    for delta, expected in ([5.0, -3, 2, 0], [4, -4, 0, 0]), ([0.0, 2, 1, 0], [4, -1, 3, 0]):
        server.begin_round([0])
        shift(server, client, 0, delta)  # the second time it owes [1, 1, 2, 0]
        server.end_round()
        assert server.model.weight[0].tolist() == expected


def test_stc_gives_a_returning_client_what_it_missed():
    server, clients = support.server(support.mlp(400), method="stc"), [ahp.Client(), ahp.Client()]
    first = support.play(server, dict(enumerate(clients))).bytes_down / 2
    for _ in range(3):
        support.play(server, {0: clients[0]})
    server.begin_round([1])
    download = server.send(1)
    support.assert_same(clients[1].receive(download), server.model.state_dict())
    assert len(download) < first / 20


def test_lotteryfl_drops_a_fifth_resets_the_rest_and_stops_at_half():
    initial = [float(n) for n in range(1, 11)]
    server, client, starts = linear_server(initial, method="lotteryfl"), ahp.Client(), []
    for accuracy in 0.1, 0.9, 0.9, 0.9, 0.9, 0.9, 0.9:
        server.begin_round([0])
        starts.append(shift(server, client, 0, [0.5] * 10, metrics={"accuracy": accuracy}))
        server.end_round()
    assert starts[1] == [w + 0.5 for w in initial]
    assert starts[2] == [0, 0, *initial[2:]]
    assert [start.count(0) for start in starts] == [0, 0, 2, 3, 4, 5, 5]
    assert starts[6][5:] == [w + 0.5 for w in initial[5:]]
    assert server.model.weight[0, :2].tolist() == [2, 3]  # as when last kept


def test_fedlp_averages_the_layers_that_came_and_keeps_the_others():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(40)))

    def train(client, local):
        for parameter in local.parameters():
            parameter.data += 1 + 2 * client
        return 1, None

    run = support.federation(model, method="fedlp")
    report = run.round([0, 1], train)
    changes = [
        (a.weight - b.weight).mean().round().item() for a, b in zip(run.model, model, strict=True)
    ]
    assert set(changes) == {0, 1, 2, 3}
    assert 0.35 < report.bytes_up / (report.bytes_float32 / 2) < 0.65


def test_fedlth_removes_no_channels_beyond_a_target():
    options = {"method": "fedlth", "lth_every": 1, "target_parameters": 0.5}
    run = support.federation(support.mlp(100), **options)
    sizes = [run.round([0], support.train).parameters for _ in range(16)]
    assert sizes[-1] == sizes[4] < sizes[0]


def test_fedlth_prunes_and_rewinds_then_removes_channels():
    model = support.mlp(100)
    run = support.federation(model, method="fedlth", lth_every=2, rho_total=0.36)
    reports = [run.round([0, 1], support.train) for _ in range(4)]
    weight = run.model[0].weight
    assert weight.count_nonzero() == 512  # 800 less a fifth, twice
    assert torch.equal(weight[weight != 0], model[0].weight[weight != 0])
    reports += [run.round([0, 1], support.train) for _ in range(4)]
    assert reports[4].bytes_up < 0.72 * reports[0].bytes_up
    assert run.model[0].out_features == 80
    assert support.accuracy(run.model) > 0.8
