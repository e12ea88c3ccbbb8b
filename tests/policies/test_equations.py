"""FedAHP's equations on cases small enough to work out on paper."""

import copy

import pytest
import torch
from torch import nn

import fedahp_plugins as ahp
from fedahp_plugins.policies.prefix import training_state
from tests import support

#: By falling size: places 3, 6, 0, 9, 4, 7, 1, 8, 2, 5.
WEIGHTS = [0.8, -0.4, 0.2, -1.0, 0.6, 0.1, 0.9, -0.5, 0.3, -0.7]


def ten_weights(values=WEIGHTS, **options):
    model = nn.Linear(10, 1, bias=False)
    model.weight.data = torch.tensor([values])
    server = ahp.Server(model, (torch.ones(1, 10),), ahp.Config(method="fedahp-paper", **options))
    server.clients = [ahp.Client(), ahp.Client()]
    return server


def exchange(server, reports):
    """Each client moves every weight by its `delta`. Gives the change and the uploads' lengths."""
    before, lengths = server.model.weight.detach().clone(), []
    server.begin_round(range(len(reports)))
    for name, (delta, count, loss, norm) in enumerate(reports):
        client = server.clients[name]
        state = {key: w + delta for key, w in client.receive(server.send(name)).items()}
        upload = client.send(state, num_examples=count, loss=loss, grad_norm=norm)
        server.receive(name, upload)
        lengths.append(len(upload))
    server.end_round()
    return (server.model.weight.detach() - before)[0].tolist(), lengths


def set_bounds(server):
    """Losses then span 1 to 3, and gradient norms 10 to 20."""
    exchange(server, [(0, 1, 1, 10), (0, 1, 3, 20)])
    return server


@pytest.mark.parametrize(
    ("loss", "norm", "places"),
    [
        (1, 10, {3, 6, 0, 9, 4}),  # xi 0, rho 0.5, k 5
        (2, 15, {3, 6, 0, 9, 4, 7, 1}),  # xi 0.5, rho 0.25, k floor(7.5)
        (3, 14, {3, 6, 0, 9, 4, 7, 1, 8}),  # xi 0.7, rho 0.15, k floor(8.5)
        (9, 99, set(range(10))),  # clipped to xi 1
        (0, 0, {3, 6, 0, 9, 4}),  # clipped to xi 0
    ],
)
def test_eqs_1_to_8_a_client_sends_the_first_k_places_of_the_ranking(loss, norm, places):
    change, _ = exchange(set_bounds(ten_weights()), [(1, 1, loss, norm)])
    assert change == pytest.approx([float(place in places) for place in range(10)])


def test_eq_8_no_index_travels():
    reports = [(1, 1, 1, 10), (1, 1, 2, 15)]
    _, (five, seven) = exchange(set_bounds(ten_weights()), reports)
    assert seven - five == 2 * 4


def test_eq_3_the_gradient_norm_is_the_mean_over_batches():
    weight = nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight], 0.1)
    with ahp.GradientMeter() as meter:
        for gradient in [3.0, 4.0], [5.0, 12.0]:
            weight.grad = torch.tensor(gradient)
            optimizer.step()
    optimizer.step()
    assert meter.mean == pytest.approx((5 + 13) / 2)


@pytest.mark.parametrize(("alpha", "xi"), [(0, 0.8), (0.25, 0.6625), (1, 0.25)])
def test_eqs_4_and_5_mix_the_scaled_loss_and_norm(alpha, xi):
    assert training_state(1.5, 18, [1, 3], [10, 20], alpha) == pytest.approx(xi)


def test_equal_statistics_send_the_most():
    server = ten_weights()
    exchange(server, [(0, 1, 2, 5)])
    assert exchange(server, [(1, 1, 2, 5)])[0] == pytest.approx([1] * 10)


def test_the_first_round_sends_everything():
    assert exchange(ten_weights(rho_min=0.4), [(1, 1, 0, 0)])[0] == pytest.approx([1] * 10)


def test_ties_do_not_favour_early_places():
    change, _ = exchange(set_bounds(ten_weights([0.5] * 10)), [(1, 1, 1, 10)])
    assert change == pytest.approx([0, 1] * 5)


def test_eqs_9_to_11_average_each_place_over_those_who_sent_it():
    server = set_bounds(ten_weights(eta=0.5))
    change, _ = exchange(server, [(1, 10, 1, 10), (5, 30, 2, 15)])
    both, one = 0.5 * (10 * 1 + 30 * 5) / 40, 0.5 * 5
    assert change == pytest.approx([both, one, 0, both, both, 0, both, one, 0, both])


def prune_rounds(scores, hidden=100, **options):
    run = support.federation(support.mlp(hidden), method="fedahp-paper", **options)
    pruned = {}
    for score in scores:
        report = run.round([0], support.train, lambda _, score=score: score)
        if "prune" in support.kinds(report):
            pruned[report.round] = run.model[0].out_features
    return pruned


def test_eq_12_needs_m_calm_rounds_in_a_row():
    # Gains: 0.1%, 0.1%, 19.8%, 0.17%, -0.3%, 0.17%.
    scores = [0.5, 0.5005, 0.501, 0.6, 0.601, 0.599, 0.6, 0.6, 0.6]
    assert list(prune_rounds(scores, patience=3)) == [7]


def test_eqs_13_and_14_the_ratio_decays_until_it_is_less_than_a_channel():
    # Ratios 0.3, 0.1104, 0.0406, 0.0149: 100, 70, 62.3, 59.5, and then 0.88 of a channel.
    assert prune_rounds([0.9] * 9, patience=1) == {2: 70, 3: 62, 4: 59}


def test_eqs_15_and_16_keep_the_filters_of_largest_l2_norm():
    model = nn.Sequential(nn.Linear(2, 5), nn.ReLU(), nn.Linear(5, 1))
    # L2 norms 5, 4.24, 4.5, 1.41, 13. By L1, filter 1 would beat filter 2.
    model[0].weight.data = torch.tensor([[3.0, 4], [3, 3], [4.5, 0], [1, 1], [-5, 12]])
    server = ahp.Server(model, (torch.ones(1, 2),), ahp.Config(method="fedahp-paper"))
    server.prune(0.3)  # floor(3.5)
    assert torch.equal(server.model[0].weight, model[0].weight[[0, 2, 4]])
    assert torch.equal(server.model[2].weight, model[2].weight[:, [0, 2, 4]])
    server.begin_round([])
    (prune,) = [event for event in server.end_round().events if event.kind == "prune"]
    assert prune.details["kept"] == {"0": [0, 2, 4]}


def test_fedavg_equals_a_hand_written_loop():
    model = support.mlp(norm=True)
    run = support.federation(model, method="fedavg")
    for cohort in [0, 1, 2], [1, 3], [0, 2, 3]:
        run.round(cohort, support.train)
        trained = [copy.deepcopy(model) for _ in cohort]
        counts = [support.train(c, local)[0] for c, local in zip(cohort, trained, strict=True)]
        states = [local.state_dict() for local in trained]
        model.load_state_dict(
            {
                key: sum(n * s[key] for n, s in zip(counts, states, strict=True)) / sum(counts)
                for key in states[0]
            }
        )
    torch.testing.assert_close(run.model.state_dict(), model.state_dict(), rtol=1e-5, atol=1e-6)


def test_same_round_bounds_trim_even_the_first_round():
    def first_upload(bounds):
        run = support.federation(support.mlp(200), method="fedahp-paper", bounds=bounds)
        return run.round(range(4), support.train).bytes_up

    assert first_upload("current") < 0.9 * first_upload("previous")
