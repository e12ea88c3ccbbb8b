"""Any rule runs as it is: Flower's robust ones, a subclass, and a strategy of the app's own."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.serverapp.strategy import FedAvg, Strategy

import fedahp_plugins as ahp
from fedahp_flower import fedahp_mod
from tests.flower.local import (
    EXACT,
    LegacyApp,
    MessageApp,
    Prune,
    as_list,
    assert_same_run,
    batch_norm_mlp,
    change_arrays,
    editing,
    loaded,
    mlp,
    score,
)

ONE_NODE, ONE_CLIENT = {"num_malicious_nodes": 1}, {"num_malicious_clients": 1}
ROBUST = [
    (MessageApp, "FedMedian", {}),
    (MessageApp, "FedTrimmedAvg", {}),
    (MessageApp, "Krum", ONE_NODE),
    (MessageApp, "MultiKrum", ONE_NODE | {"num_nodes_to_select": 4}),
    (MessageApp, "Bulyan", ONE_NODE),
    (LegacyApp, "FedMedian", {}),
    (LegacyApp, "FedTrimmedAvg", {}),
    (LegacyApp, "Krum", ONE_CLIENT),
    (LegacyApp, "Bulyan", ONE_CLIENT | {"to_keep": 0}),
]
FAIR = [(MessageApp, "QFedAvg", {"client_learning_rate": 0.2}), (LegacyApp, "QFedAvg", {})]


@editing
def first_is_faulty(content, partition, _):
    if partition == 0:
        change_arrays(content, lambda state: {k: 5 * v + 1 for k, v in state.items()})


@pytest.fixture(autouse=True)
def older_bulyan_in_order(monkeypatch):
    """Its last choice is a tie, settled by the order of the results, which threads make random."""
    own = LegacyApp.strategies.Bulyan.aggregate_fit

    def in_order(self, server_round, results, failures):
        return own(self, server_round, sorted(results, key=lambda r: r[1].num_examples), failures)

    monkeypatch.setattr(LegacyApp.strategies.Bulyan, "aggregate_fit", in_order)


def off_and_on(app, kind, options, rounds, nodes=3, mods=(), **settings):
    """Each as its outcome and its grid."""
    grids = [app.grid(nodes, [fedahp_mod, *mods]) for _ in range(2)]
    return [
        (app.run(grid, chosen, rounds, kind, **settings), grid)
        for grid, chosen in zip(grids, (None, options), strict=True)
    ]


@pytest.mark.parametrize(("api", "name", "settings"), ROBUST + FAIR)
def test_without_coding_the_result_is_flowers_own(api, name, settings):
    kind = getattr(api.strategies, name)
    (stock, _), (ours, _) = off_and_on(api(), kind, EXACT, 2, 7, [first_is_faulty], **settings)
    assert_same_run(ours, stock, 1e-4)


@pytest.mark.parametrize(("api", "name", "settings"), [*ROBUST[:5], ROBUST[-1], FAIR[0]])
def test_through_the_codec_it_learns_as_well_despite_a_faulty_node(api, name, settings):
    mods, kind = [first_is_faulty] * (name != "QFedAvg"), getattr(api.strategies, name)
    # Krum follows one node, and here two nearly tie at first, so its early rounds say little.
    rounds = 16 if name == "Krum" else 6
    runs = off_and_on(api(), kind, {}, rounds, 7, mods, fraction_evaluate=0, **settings)
    stock, ours = (score(loaded(mlp, outcome.states[rounds]))["loss"] for outcome, _ in runs)
    start = score(mlp())["loss"]
    assert start - ours > 0.9 * (start - stock) > 0
    assert runs[1][1].bytes["train"] < runs[0][1].bytes["train"] / 3


def test_a_robust_rule_protects_running_statistics_and_survives_a_prune(api):
    app = api(batch_norm_mlp)
    grid = app.grid(5, [fedahp_mod, first_is_faulty])
    outcome = app.run(grid, {"fedahp-guard": False}, 3, app.strategies.FedMedian, [Prune(1)])
    final = outcome.states[3]
    assert outcome.strategy.model[0].out_features == 96
    assert final["1.running_var"].max() < 1
    assert final["1.num_batches_tracked"].dtype == torch.int64
    assert score(outcome.strategy.model)["loss"] < score(batch_norm_mlp())["loss"]


class Own(Strategy):
    """Nothing of FedAvg: its own record keys, no weights, and a step that it sizes itself."""

    def configure_train(self, server_round, arrays, config, grid):
        self.sent = arrays.to_torch_state_dict()
        content = {"arrays": arrays, "config": ConfigRecord({"server-round": server_round})}
        return (Message(RecordDict(content), node, "train") for node in grid.get_node_ids())

    def aggregate_train(self, server_round, replies):
        states = [reply.content["arrays"].to_torch_state_dict() for reply in replies]
        steps = {k: torch.stack([s[k] - w for s in states]).mean(0) for k, w in self.sent.items()}
        return ArrayRecord({k: w + 1.5 * steps[k] for k, w in self.sent.items()}), None

    def configure_evaluate(self, *_):
        return []

    def aggregate_evaluate(self, *_):
        return None

    def summary(self):
        pass


@editing
def no_metrics(content, *_):
    del content["metrics"]


def test_a_strategy_of_the_apps_own():
    (stock, _), (ours, _) = off_and_on(MessageApp(), Own, EXACT, 3, mods=[no_metrics])
    assert_same_run(ours, stock)
    assert ours.train_metrics[3]["fedahp-bytes-up"] > 0


class Reweighting(FedAvg):
    def aggregate_train(self, server_round, replies):
        for reply in replies:
            reply.content["metrics"]["num-examples"] **= 2
        arrays, metrics = super().aggregate_train(server_round, replies)
        return ArrayRecord({k: 0.9 * v for k, v in arrays.to_torch_state_dict().items()}), metrics


def test_a_subclass_may_reweight_the_replies_and_change_the_average():
    (stock, _), (ours, _) = off_and_on(MessageApp(), Reweighting, EXACT, 3)
    assert_same_run(ours, stock)


def test_on_the_users_word_a_subclass_that_only_logs_costs_less():
    class Logging(FedAvg):
        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, replies)

    app, word = MessageApp(), {"fedahp-aggregation": "mean"}
    each, mean = (app.run(app.grid(), o, 4, Logging).train_metrics[4] for o in ({}, word))
    assert each["fedahp-bytes-up"] > 1.7 * mean["fedahp-bytes-up"]
    assert mean["fedahp-saving"] > each["fedahp-saving"]
    (stock, _), (ours, _) = off_and_on(app, Reweighting, EXACT | word, 3)
    assert_same_run(ours, stock)


def test_a_rule_that_remembers_the_weights_finds_only_the_nodes_updates():
    """Neither the rounding of the start nor that of later downloads passes for an update."""
    steps = []

    class Remembering(LegacyApp.strategies.FedAvg):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.mine = as_list(mlp().state_dict())

        def aggregate_fit(self, *given):
            mean = parameters_to_ndarrays(super().aggregate_fit(*given)[0])
            steps.append(np.abs(mean[0] - self.mine[0]).max())
            self.mine = [array + 0.01 * np.cos(1e3 * array) for array in mean]
            return ndarrays_to_parameters(self.mine), {}

    def idle(content, _, received):
        content["fitres.parameters"] = received

    app = LegacyApp()
    app.run(app.grid(mods=[fedahp_mod, editing(idle)]), {}, 3, Remembering)
    assert max(steps) < 1e-6


def test_a_rules_own_error_reaches_the_app():
    class Broken(FedAvg):
        def aggregate_train(self, server_round, replies):
            raise KeyError("mine")

    app = MessageApp()
    with pytest.raises(KeyError, match="mine"):
        app.run(app.grid(), {}, 1, Broken)


def test_a_round_that_the_rule_skips_leaves_the_model():
    class Skipping(FedAvg):
        def aggregate_train(self, number, replies):
            return (None, None) if number == 2 else super().aggregate_train(number, replies)

    app = MessageApp()
    states = app.run(app.grid(), {}, 3, Skipping).states
    assert torch.equal(states[2]["0.weight"], states[1]["0.weight"])
    assert not torch.equal(states[3]["0.weight"], states[2]["0.weight"])


def test_further_records_travel_as_they_are_and_are_counted():
    extra, seen = ArrayRecord([np.arange(50_000.0)]), []

    class Controlled(FedAvg):
        def configure_train(self, *given):
            messages = super().configure_train(*given)
            messages[0].content["control"] = extra
            return messages

        def aggregate_train(self, server_round, replies):
            seen.extend(reply.content.pop("control").to_numpy_ndarrays()[0] for reply in replies)
            return super().aggregate_train(server_round, replies)

    def echo(message, context, call_next):
        reply = call_next(message, context)
        reply.content = RecordDict({"control": message.content["control"], **reply.content})
        return reply

    app = MessageApp()
    outcome = app.run(app.grid(mods=[fedahp_mod, echo]), {}, 1, Controlled, fraction_evaluate=0)
    np.testing.assert_array_equal(seen, 3 * extra.to_numpy_ndarrays())
    for way in "up", "down":
        assert 1.2e6 < outcome.train_metrics[1][f"fedahp-bytes-{way}"] < 1.3e6


class Personal(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        state = {k: 0.9 * v for k, v in arrays.to_torch_state_dict().items()}
        return super().configure_train(server_round, ArrayRecord(state), config, grid)


class Adding(Own):
    def aggregate_train(self, server_round, replies):
        states = [reply.content["arrays"].to_torch_state_dict() for reply in replies]
        return ArrayRecord({k: w + sum(s[k] for s in states) for k, w in self.sent.items()}), None


@editing
def send_the_step(content, _, received):
    start = received.to_torch_state_dict()
    change_arrays(content, lambda state: {k: v - start[k] for k, v in state.items()})


@pytest.mark.parametrize(("kind", "mods"), [(Personal, []), (Adding, [send_the_step])])
def test_an_app_that_shares_no_one_model_runs_as_without_us(kind, mods, flower_log):
    options = {"fedahp-codec": False}
    (stock, _), (ours, _) = off_and_on(MessageApp(), kind, options, 3, mods=mods)
    assert_same_run(ours, stock)
    assert "the app runs without us" in flower_log()
    torch.testing.assert_close(dict(ours.strategy.model.state_dict()), dict(stock.states[3]))


def test_but_not_if_that_would_send_local_tensors():
    app = MessageApp()
    grid = app.grid()
    with pytest.raises(ahp.ConfigError, match="keeps local"):
        app.run(grid, {"fedahp-local-keys": "4.*"}, 1, Personal)
    assert not grid.downloads
