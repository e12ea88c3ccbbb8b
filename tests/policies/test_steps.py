"""Fewer steps for slow clients, and what makes up for them."""

import numpy as np
import pytest
import torch
from torch import nn

import fedahp_plugins as ahp
from fedahp_plugins.policies.adaprunefl import plugin
from fedahp_plugins.policies.adaprunefl.steps import read_note
from tests import support

STEPS = 40


class Fleet:
    """Each client pulls one weight towards its own number, slowly. Client 2 takes 8 seconds."""

    def __init__(self, plugins=(), rate=0.002, **options):
        options = {"method": "fedavg", "stragglers": True} | options
        self.server = ahp.Server({"w": -torch.ones(1)}, None, ahp.Config(**options), plugins)
        self.clients, self.rate = [ahp.Client() for _ in range(3)], rate

    def round(self, slowdowns=(1, 1, 8), score=None, count=lambda steps: 10):
        self.server.begin_round(range(3))
        self.steps = []
        for name, client in enumerate(self.clients):
            state = client.receive(self.server.send(name))
            self.steps.append(0)
            for _ in client.budgeted(range(STEPS)):
                state["w"] += self.rate * ((0, 0, -30)[name] - state["w"])
                self.steps[name] += 1
            seconds = slowdowns[name] * self.steps[name] / STEPS
            upload = client.send(state, num_examples=count(self.steps[name]), seconds=seconds)
            self.server.receive(name, upload, seconds)
        self.report = self.server.end_round(score and (lambda _: score))
        return float(self.server.model["w"])


def test_a_slow_clients_data_counts_in_full_and_the_model_keeps_fedavgs_pace():
    ours, fedavg = Fleet(), Fleet(stragglers=False)
    for _ in range(30):
        got, expected = ours.round(), fedavg.round()
    assert (ours.steps, fedavg.steps) == ([40, 40, 5], [40] * 3)
    assert got == pytest.approx(expected, rel=0.06)  # uncorrected, it would end near -0.6


@pytest.mark.parametrize("rate", [0.9, 1.99], ids=["converge", "overshoot"])
def test_it_is_stable_and_does_not_ring_where_a_few_steps_go_far(rate):
    fleet = Fleet(rate=rate)
    path = [fleet.round() for _ in range(40)]
    assert -30 < path[-1] == pytest.approx(path[-2], abs=0.1)
    assert np.ptp(path[15:]) < 0.1


def test_an_even_fleet_trains_exactly_as_without_the_option():
    ours, fedavg = Fleet(), Fleet(stragglers=False)
    assert [ours.round((3, 3.2, 3.4)) for _ in range(4)] == [fedavg.round() for _ in range(4)]


def test_a_users_rule_gets_updates_of_one_scale_and_has_the_last_word():
    class Median:
        @ahp.hookimpl
        def on_aggregate(self, aggregation):
            self.before, self.mean = aggregation.previous["w"], aggregation.weights["w"]
            self.models = torch.cat([model["w"] for _, model in aggregation.models()])
            aggregation.weights["w"] = self.models.median()[None]

    fleet = Fleet([rule := Median()])
    for _ in range(3):
        result = fleet.round()
    pulls = (rule.models - rule.before) / (torch.tensor([0, 0, -30]) - rule.before)
    assert fleet.steps[2] == 5
    assert float(pulls[2] / pulls[0]) == pytest.approx(1, rel=0.05)
    assert float(rule.mean) == pytest.approx(float(rule.models.mean()))
    assert result == rule.models.median()


@pytest.mark.parametrize(
    "note", [None, "few", [0.0, 0.0], [1e-30, 1e-30], [np.nan, 1.0], [9.0] * 2]
)
def test_no_claim_is_believed_below_half_of_what_was_allowed(note):
    assert 0.1 <= read_note(note, 0.2)[0] <= 1


@pytest.mark.parametrize(("deadline", "last"), [(None, 40), (2, 10)])
def test_the_last_tenth_is_whole_unless_the_user_set_the_deadline(deadline, last):
    fleet, steps = Fleet(num_rounds=20, deadline=deadline), []
    for _ in range(20):
        fleet.round()
        steps.append(fleet.steps[2])
    assert max(steps[1:16]) <= 10
    assert steps[18:] == [last] * 2


@pytest.mark.parametrize(("gain", "last"), [(0.0, 40), (0.005, 5)])
def test_steps_grow_when_learning_levels_off(gain, last):
    fleet = Fleet()
    for number in range(50):
        fleet.round(score=0.5 + gain * number)
    assert fleet.steps[2] == last


def test_a_count_that_falls_with_the_steps_is_pointed_out():
    fleet = Fleet()
    for _ in range(2):
        fleet.round(count=lambda steps: steps)
    assert "examples-fell" in support.kinds(fleet.report)


def test_only_the_latest_clients_are_remembered(monkeypatch):
    monkeypatch.setattr(plugin, "_MAX_CLIENTS", 3)
    server, clients = support.server(method="adaprunefl"), [ahp.Client() for _ in range(4)]
    for cohort in [0, 1], [2, 0], [3]:
        support.play(server, {name: clients[name] for name in cohort})
    assert {*server._plugins.states["stragglers"]["replies"]} == {"0", "2", "3"}


def test_a_resumed_run_keeps_its_plan_and_its_momentum(tmp_path):
    whole, first = Fleet(), Fleet(checkpoint=tmp_path / "run")
    for _ in range(3):
        whole.round(), first.round()
    assert Fleet(checkpoint=tmp_path / "run").round() == whole.round()


def test_a_variance_among_plain_arrays_is_never_stretched_below_zero():
    server = ahp.Server({"v": torch.zeros(4)}, None, ahp.Config(method="fedavg", stragglers=True))
    clients = ahp.Client(), ahp.Client()
    for number in range(5):
        server.begin_round(range(2))
        for name, client in enumerate(clients):
            state = client.receive(server.send(name))
            seconds = 8**name * len(list(client.budgeted(range(STEPS)))) / STEPS
            state["v"].fill_(0.1**number)
            upload = client.send(state, num_examples=1, seconds=seconds)
            server.receive(name, upload, seconds)
        server.end_round()
    torch.testing.assert_close(server.model["v"], torch.full([4], 1e-4), atol=0, rtol=1e-3)


def wide():
    return nn.Sequential(
        nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    )


@pytest.mark.parametrize(
    ("slowdown", "link", "method", "fewer_steps", "narrower"),
    [
        (5, 0, "fedavg", True, False),
        (0.2, 5, "fedavg", False, True),
        (100, 0, "fedavg", True, True),
        (5, 0, "adaprunefl", False, True),
    ],
)
def test_steps_are_for_a_processor_and_widths_for_a_link(
    slowdown, link, method, fewer_steps, narrower
):
    server = support.server(wide(), method=method, stragglers=True, deadline=1)
    clients, whole = [ahp.Client() for _ in range(3)], server.run.layout.parameters
    for _ in range(3):
        server.begin_round(range(3))
        for name, client in enumerate(clients):
            state = client.receive(server.send(name))
            steps = len(list(client.budgeted(range(STEPS)))) / STEPS
            size = client.layout.parameters / whole
            train, other = (slowdown * steps * size, link * size) if name == 2 else (0.5, 0)
            server.receive(name, client.send(state, num_examples=1, seconds=train), train + other)
        server.end_round()
    assert (steps < 1, size < 1) == (fewer_steps, narrower)
    assert train + other < 1.3
