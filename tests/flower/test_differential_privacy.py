"""Flower's own clipping and noise, on our vectors; and Opacus."""

import sys

import numpy as np
import pytest
import torch
from flwr.client.mod import secaggplus_mod

import fedahp_plugins as ahp
from fedahp_flower import fedahp_mod
from tests.flower.local import (
    EXACT,
    LegacyApp,
    MessageApp,
    assert_same_run,
    batch_norm_mlp,
    change_arrays,
    editing,
    loaded,
    mlp,
    score,
)
from tests.flower.private import Central, SecureApp, mods_of

SIDES = pytest.mark.parametrize("side", ["Server", "Client"])


@pytest.fixture
def noised(monkeypatch):
    """Each vector before and after Flower adds its noise."""
    seen, name = [], "add_gaussian_noise_inplace"
    add = getattr(sys.modules["flwr.supercore.differential_privacy"], name)

    def watched(arrays, deviation):
        before = np.concatenate([array.ravel() for array in arrays])
        add(arrays, deviation)
        seen.append((before, np.concatenate([array.ravel() for array in arrays])))

    for module in [m for key, m in sys.modules.items() if key.startswith("flwr.")]:
        if vars(module).get(name) is add:
            monkeypatch.setattr(module, name, watched)
    return seen


def run(api, central, options, rounds=1, mods=(), inner=None, app=None, **settings):
    app, base = app or api(), LegacyApp if api is SecureApp else api
    ours = [secaggplus_mod] * (api is SecureApp) + [fedahp_mod] * (options is not None)
    grid = app.grid(central.nodes, [*ours, *central.mods(base), *mods])
    settings = {"fraction_evaluate": 0} | settings
    return app.run(grid, options, rounds, central.kind(base, inner), **settings)


def replacing_one(change):
    """A mod that gives node 0 the update `change(name, shape)`."""

    def edit(content, partition, received):
        if partition == 0:
            old = received.to_torch_state_dict()
            change_arrays(content, lambda _: {k: v + change(k, v.shape) for k, v in old.items()})

    return editing(edit)


@SIDES
@pytest.mark.parametrize("clipping", ["Fixed", "Adaptive"])
def test_without_noise_or_codec_it_is_flowers_own_run(api, side, clipping):
    central = Central(side, clipping, norm=0.1)
    ours, stock = run(api, central, EXACT, 3), run(api, central, None, 3)
    assert_same_run(ours, stock, tolerance=3e-4)
    assert ours.strategy.clipping_norm == stock.strategy.clipping_norm


@pytest.mark.parametrize(("side", "inner"), [("Server", "FedMedian"), ("Client", "FedAvgM")])
def test_any_other_rule_gets_whole_models(api, side, inner):
    central, inner = Central(side, norm=0.1), getattr(api.strategies, inner)
    ours, stock = (run(api, central, options, 2, inner=inner) for options in (EXACT, None))
    assert_same_run(ours, stock, tolerance=3e-4)
    coded = run(api, central, {}, 2, inner=inner)
    assert_same_run(coded, stock, tolerance=2e-2)


@pytest.mark.parametrize(
    ("api", "side"),
    [(api, side) for api in (MessageApp, LegacyApp) for side in ("Server", "Client")]
    + [(SecureApp, "Client")],
)
def test_an_extreme_update_moves_what_is_noised_by_no_more_than_the_bound(api, side, noised):
    """Against that node's sending nothing. The worst update lies in the round's subspace."""
    central, spaces = Central(side, norm=0.1), {}

    class Layouts:
        needs = "nothing"

        @ahp.hookimpl
        def on_aggregate(self, aggregation):
            for position, name in enumerate(aggregation.layout):
                if name in aggregation.projections:
                    spaces[name] = spaces[str(position)] = aggregation.projections[name][0]
            raise OSError("one round of a long run is enough")

    def aligned(name, shape):
        space = spaces.get(name)
        return space.spread(torch.ones(space.width)).view(shape) if space else 0

    changes = [
        lambda _, shape: torch.full(shape, 1e-7 * (len(shape) == 1)),
        aligned,
        lambda _, shape: 1e6 * torch.randn(shape),
        lambda _, shape: torch.full(shape, 1e30),
        lambda _, shape: torch.full(shape, torch.nan),
    ]
    for change in changes:
        with pytest.raises(ahp.PluginError, match="enough"):
            run(api, central, {}, 100, [replacing_one(change)], plugins=[Layouts()])
    assert len(noised) == len(changes)
    assert max(space.size / space.width for space in spaces.values()) > 2
    moves = [np.linalg.norm(before - noised[0][0]) for before, _ in noised[1:]]
    # SecAgg+ rounds at random, with us or without.
    assert max(moves) < 0.1 / 3 * (1.02 if api is SecureApp else 1.0001)
    assert moves[0] > 0.1 / 3 * 0.98


@pytest.mark.parametrize(
    ("api", "side"), [(MessageApp, "Server"), (LegacyApp, "Client"), (SecureApp, "Client")]
)
def test_the_noise_has_the_configured_size_and_reaches_the_model(api, side, noised):
    states = run(api, Central(side, noise_multiplier=0.3, norm=0.1), {}, 3).states
    deviation = 0.3 * 0.1 / 3
    for before, after in noised:
        assert (after - before).std() == pytest.approx(deviation, rel=4 / (2 * len(after)) ** 0.5)
    assert len(noised[-1][0]) < 11_204 / 4
    step = torch.cat([(states[3][name] - states[2][name]).flatten() for name in states[3]])
    assert float(step.std()) == pytest.approx(deviation, rel=0.2)


def test_all_that_is_published_follows_from_the_noised_vectors(api, monkeypatch, tmp_path):
    """With those replayed, other data, counts, losses and scores change no weight and no byte."""
    recorded, take = [], ahp.Server.receive_mean

    def published(replay, mods):
        def receive_mean(server, clients, mean, **facts):
            if not replay:
                recorded.append(mean)
            take(server, clients, recorded[server.run.round - 1], **facts)

        monkeypatch.setattr(ahp.Server, "receive_mean", receive_mean)
        options = {"fedahp-target-flops": 0.5, "fedahp-patience": 1}
        central, app = Central("Client", noise_multiplier=0.01), api(batch_norm_mlp)
        outcome = run(api, central, options, 6, mods, app=app, fraction_evaluate=1.0)
        assert not outcome.strategy.server.run.scores
        assert outcome.train_metrics[6]["fedahp-parameters"] < 7000
        return outcome.states, [m["fedahp-bytes-up"] for m in outcome.train_metrics.values()]

    def others(content, *_):
        change_arrays(content, lambda state: {name: 3 * t for name, t in state.items()})
        for record in [*content.metric_records.values(), *content.config_records.values()]:
            if "train_loss" in record:
                record["train_loss"] = 99.0

    first, second = published(False, []), published(True, [editing(others)])
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_variances_stay_positive_and_the_log_says_what_is_off(api, flower_log):
    central, app = Central("Server", noise_multiplier=1.0, norm=2.0), api(batch_norm_mlp)
    state = run(api, central, {"fedahp-stragglers": True}, app=app).states[1]
    assert state["1.running_var"].min() > 0 == state["1.num_batches_tracked"]
    assert "off: the help for stragglers, the guard and pruning by scores" in flower_log()


def test_the_noise_is_sized_for_the_nodes_that_are_there(noised):
    app, central = MessageApp(), Central("Client", noise_multiplier=1.0, norm=0.1, nodes=4)
    grid = app.grid(4, [fedahp_mod, *central.mods(MessageApp)])
    grid.nodes[grid.node_id(0)].app = app.client([])
    ours = app.run(grid, EXACT, 1, central.kind(MessageApp), fraction_evaluate=0)
    ((before, after),) = noised
    assert (after - before).std() == pytest.approx(0.1 / 3, rel=0.05)
    assert ours.strategy.num_sampled_clients == 4


def test_a_failure_costs_the_round_as_it_does_without_us(api):
    def fail(client, number, *_):
        if (client, number) == (0, 2):
            raise OSError("gone")

    states = run(api, Central(), {}, 3, app=api(spy=fail)).states
    torch.testing.assert_close(states[2], states[1], rtol=0, atol=0)
    assert not torch.equal(states[3]["0.weight"], states[2]["0.weight"])


def test_under_local_privacy_no_loss_or_score_of_a_node_steers(api, flower_log):
    noise, app = mods_of(api).LocalDpMod(5.0, 1e-3, 1.0, 0.1), api()
    grid = app.grid(mods=[fedahp_mod, noise])
    if api is MessageApp:  # where that mod is for the training handler alone
        apps = {"train": app.client([fedahp_mod, noise]), "evaluate": app.client([fedahp_mod])}
        for node in grid.nodes.values():
            node.app = lambda message, *rest: apps[message.metadata.message_type](message, *rest)
    outcome = app.run(grid, {}, 2, central=False)
    run = outcome.strategy.server.run
    assert outcome.evaluate_metrics[2]["accuracy"] > 0.3
    assert not (run.scores or run.quantised.walk)
    assert [receipt.loss for receipt in run.receipts] == [None] * 3
    assert "losses and scores steer nothing" in flower_log()


def test_local_noise_is_seen_on_a_node_that_evaluates_before_it_trains():
    class FirstNodeTrains(MessageApp.strategies.FedAvg):
        def configure_train(self, *arguments):
            messages = super().configure_train(*arguments)
            return [m for m in messages if m.metadata.dst_node_id == grid.node_id(0)]

    noise, app = mods_of(MessageApp).LocalDpMod(5.0, 1e-3, 1.0, 0.1), MessageApp()
    grid = app.grid(mods=[fedahp_mod])
    apps = {"train": app.client([fedahp_mod, noise]), "evaluate": app.client([fedahp_mod])}
    late = grid.nodes[grid.node_id(2)]
    late.app = lambda message, *rest: apps[message.metadata.message_type](message, *rest)
    outcome = app.run(grid, {}, 2, FirstNodeTrains, central=False)
    assert not outcome.strategy.server.run.scores


def test_it_learns_under_noise(api):
    central = Central("Client", noise_multiplier=0.02, norm=1.0)
    ours, stock = (run(api, central, options, 10) for options in ({}, None))
    accuracy, expected = (score(loaded(mlp, o.states[10]))["accuracy"] for o in (ours, stock))
    assert accuracy > expected - 0.1 > 0.55
    assert ours.train_metrics[10]["fedahp-saving"] > 8
