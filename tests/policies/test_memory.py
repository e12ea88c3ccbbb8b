"""A client that cannot hold the whole model."""

import pytest

import fedahp_plugins as ahp
from fedahp_loop import Federation
from tests import support


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("options", [{}, {"stragglers": True}])
def test_it_trains_a_sub_model_that_fits_also_after_a_prune(options):
    model, sizes = support.Residual(), {0: [], 1: [], 2: []}
    limit = size(model) // 5
    run = Federation(model, (support.X,), ahp.Config(**options), max_parameters={2: limit})

    def train(client, model):
        sizes[client].append(size(model))
        return support.train(client, model)

    for number in range(5):
        run.round([0, 1] if number == 0 else sizes, train)
        if number == 2:
            run.prune(0.25)
    assert 0.8 * limit < min(sizes[2]) <= max(sizes[2]) <= limit
    assert sizes[0][0] == size(model)
    assert support.accuracy(run.model) > 0.8


def test_said_once_it_holds_for_evaluation_and_after_a_restart(tmp_path):
    client = ahp.Client(max_parameters=100)
    server = support.server(checkpoint=tmp_path / "run")
    server.greet(0, client.greeting())
    assert "no-whole-model" in support.kinds(support.play(server, {0: client}))
    client = ahp.Client.from_bytes(client.to_bytes())
    state = client.receive(support.server(checkpoint=tmp_path / "run").send_evaluation(0))
    assert sum(tensor.numel() for tensor in state.values()) <= client.max_parameters == 100


def test_a_limit_that_the_server_never_heard_of_is_an_error_on_the_client():
    with pytest.raises(ahp.UsageError, match="greeting"):
        ahp.Client(max_parameters=100).receive(support.server().send_evaluation(0))


@pytest.mark.parametrize(
    ("server", "said"),
    [
        (support.server, "the smallest sub-model has 27"),
        (lambda: ahp.Server(support.mlp()), "example inputs"),
        (lambda: support.server(method="stc"), "has no sub-models"),
    ],
)
def test_a_limit_that_cannot_be_met_is_refused(server, said):
    with pytest.raises(ahp.ModelError, match=said):
        server().greet(0, ahp.Client(max_parameters=10).greeting())


@pytest.mark.parametrize("limit", [0, -1, 0.5, True, "2 MB", float("nan")])
def test_a_limit_must_be_a_whole_number(limit):
    with pytest.raises(ahp.ConfigError, match="max_parameters"):
        ahp.Client(max_parameters=limit)
