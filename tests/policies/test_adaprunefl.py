import numpy as np
import pytest
from scipy.optimize import minimize
from torch import nn

import fedahp_plugins as ahp
from fedahp_plugins.policies.adaprunefl.solver import solve, solve_linear
from fedahp_plugins.policies.adaprunefl.timing import Reply, fit_speed, host_delay
from fedahp_plugins.policies.costs import Shares
from tests import support

FLOOR = 0.2


def general_optimum(cost, weights, budget):
    count, weights = len(weights), weights / weights.mean()
    if cost(np.full(count, FLOOR)) >= budget:
        return np.full(count, FLOOR)
    fits = {"type": "ineq", "fun": lambda logs: 1 - cost(np.exp(logs)) / budget}
    start, bounds = np.full(count, np.log(FLOOR)), [(np.log(FLOOR), 0)] * count
    found = minimize(lambda x: -weights @ x, start, bounds=bounds, constraints=fits, tol=1e-11)
    return np.exp(found.x)


@pytest.mark.parametrize("seed", range(25))
def test_the_papers_solution_agrees_with_a_general_optimiser(seed):
    rng = np.random.default_rng(seed)
    costs = 10 ** rng.uniform(-2, 1, rng.integers(1, 12))
    budget = costs.sum() * rng.uniform(-0.1, 1.2)
    weights = rng.choice([1.0, 30.0 if seed % 2 else 1.0], len(costs))
    expected = general_optimum(lambda p: costs @ p, weights, budget)
    assert solve_linear(costs, budget, FLOOR, weights) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("seed", range(25))
def test_so_does_the_one_for_costs_that_go_with_both_widths(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(2, 12)
    weights = np.where(np.arange(count) % 3, 1.0, 30.0 if seed % 2 else 1.0)
    shares = Shares(np.stack([np.eye(count + 1, count), np.eye(count + 1, count, -1)]), weights)
    costs = 10 ** rng.uniform(-2, 1, count + 1)
    budget = costs.sum() * rng.uniform(-0.1, 1.2)

    def cost(ratios):
        return costs @ (np.append(ratios, 1) * np.append(1, ratios))

    ratios, best = solve(shares, costs, budget, FLOOR), general_optimum(cost, weights, budget)
    assert cost(ratios) == pytest.approx(cost(best), rel=0.01)
    assert np.average(np.log(ratios / best), weights=weights) == pytest.approx(0, abs=0.01)


def test_compute_bandwidth_and_the_hosts_delay_are_told_apart():
    def replies(seconds_per_byte):
        sizes = [(1.0, 9000), (0.3, 1000), (0.6, 2000), (0.3, 1000)]
        return [Reply(f, 50, 4 + 6 * f, 5 + seconds_per_byte * n, n) for f, n in sizes]

    delay = host_delay([replies(1e-3), replies(2e-4), replies(5e-3)])
    assert delay == pytest.approx(5)
    assert fit_speed(replies(1e-3), delay) == pytest.approx((5, 4, 6, 1e-3), rel=0.1)


def deep():
    layers = [nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(64, 3))


class Fleet:
    """Clients whose training takes `slowdown` seconds for the whole model."""

    def __init__(self, make=deep, **options):
        self.make, self.server, self.clients = make, support.server(make(), **options), {}
        self.whole = sum(p.numel() for p in make().parameters())

    def round(self, slowdowns, claimed=None):
        seconds, self.widths = {}, {}
        self.server.begin_round(slowdowns)
        for name, slowdown in slowdowns.items():
            client, model = self.clients.setdefault(name, ahp.Client()), self.make()
            ahp.load_state_dict(model, client.receive(self.server.send(name)))
            linears = [m for m in model.modules() if isinstance(m, nn.Linear)]
            self.widths[name] = tuple(m.out_features for m in linears[:2])
            size = sum(p.numel() for p in model.parameters()) / self.whole
            seconds[name] = slowdown * (0.1 + 0.9 * size)
            _, loss = support.train(name, model)
            said = (claimed or {}).get(name, seconds[name])
            upload = client.send(model.state_dict(), num_examples=30, loss=loss, seconds=said)
            self.server.receive(name, upload, seconds[name] + 2)
        self.server.end_round()
        return seconds


MIXED = {0: 1, 1: 2, 2: 2, 3: 5, 4: 8}


@pytest.mark.parametrize("options", [{"method": "adaprunefl"}, {"stragglers": True}])
def test_slow_clients_meet_the_deadline_and_the_whole_model_learns(options):
    fleet = Fleet(**options)
    for number in range(8):
        seconds = fleet.round(MIXED)
        if number == 4:
            fleet.server.prune(0.125)
    assert fleet.widths[0] == fleet.widths[2] == (56, 56)
    assert max(seconds.values()) < 1.25 * seconds[2]
    assert support.accuracy(fleet.server.model) > 0.82


def test_a_change_of_speed_is_followed_and_a_newcomer_starts_small():
    fleet = Fleet(stragglers=True)
    for _ in range(3):
        fleet.round(MIXED)
    for _ in range(5):
        fleet.round(MIXED | {4: 1, 0: 8})
    assert fleet.widths[4] == (64, 64) > fleet.widths[0]
    fleet.round({1: 2, 9: 1})
    assert fleet.widths[9] < (64, 64)


def test_among_newcomers_one_trains_the_whole_model_and_the_rest_start_small():
    fleet = Fleet(stragglers=True)
    fleet.round(MIXED)
    fleet.round({4: 8, 5: 9, 6: 9, 7: 9})
    assert fleet.widths[5] == (64, 64)
    assert fleet.widths[6] == fleet.widths[7] <= (40, 40)


def test_a_residual_model_loses_its_branches_and_keeps_its_trunk():
    fleet = Fleet(support.Residual, method="adaprunefl")
    for _ in range(4):
        seconds = fleet.round(MIXED)
    assert fleet.widths[3][0] == 128
    assert fleet.widths[3][1] <= 48
    assert max(seconds.values()) < 1.25 * seconds[2]


@pytest.mark.parametrize(("slowdown", "trunk_is_whole"), [(20, True), (500, False)])
def test_only_an_outlier_gets_a_narrower_trunk(slowdown, trunk_is_whole):
    fleet = Fleet(support.Residual, method="adaprunefl")
    for _ in range(4):
        fleet.round(MIXED | {4: slowdown})
    assert (fleet.widths[4][0] == 128) == trunk_is_whole


def test_the_users_deadline_and_floor_hold():
    fleet = Fleet(method="adaprunefl", deadline=3.5, min_keep=0.5)
    for _ in range(3):
        fleet.round(MIXED)
    assert (fleet.widths[0], fleet.widths[4]) == ((64, 64), (32, 32))


def test_an_even_fleet_keeps_the_whole_model():
    with_it = Fleet(stragglers=True)
    for _ in range(4):
        with_it.round({0: 3, 1: 3.2, 2: 3.5, 3: 2.9})
        assert set(with_it.widths.values()) == {(64, 64)}


def test_one_slow_reply_is_taken_for_a_pause_and_two_for_a_change():
    fleet, widths = Fleet(stragglers=True), []
    for seconds in 3, 3, 30, 30, 30:
        fleet.round({0: 3, 1: 3, 2: seconds})
        widths.append(fleet.widths[2])
    assert widths[3] == (64, 64) > widths[4]


@pytest.mark.parametrize("claim", [0.0, 1e12])
def test_a_client_that_reports_nonsense_harms_only_itself(claim):
    honest, lied_to = Fleet(method="adaprunefl"), Fleet(method="adaprunefl")
    for _ in range(4):
        honest.round(MIXED)
        lied_to.round(MIXED, {4: claim})
    assert [lied_to.widths[name] for name in range(4)] == [honest.widths[name] for name in range(4)]


def test_an_absurdly_slow_client_does_not_move_the_others_deadline():
    usual, with_outlier = Fleet(method="adaprunefl"), Fleet(method="adaprunefl")
    for _ in range(3):
        usual.round(MIXED)
        with_outlier.round(MIXED | {4: 1e9})
    assert with_outlier.widths[3] == usual.widths[3] < (64, 64)
    assert with_outlier.widths[4] == (8, 8)


def test_a_sub_models_statistics_count_up_to_its_first_narrower_layer():
    class NarrowSecond:
        @ahp.hookimpl
        def on_broadcast(self, broadcast):
            broadcast.kept = {"2": [0, 1]} if broadcast.client_id else {}

    def train(client, model):
        for norm in model[1], model[3]:
            norm.running_mean += 1 + 2 * client
        return 1, None

    layers = nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.BatchNorm1d(4)
    model = nn.Sequential(*layers, nn.Linear(4, 3))
    run = support.federation(model, [NarrowSecond()], method="fedavg")
    run.round([0, 1], train)
    assert run.model[1].running_mean.tolist() == [2] * 4
    assert run.model[3].running_mean.tolist() == [1] * 4
