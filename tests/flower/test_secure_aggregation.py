"""Flower's own SecAgg+, on our vectors."""

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.client.mod import LocalDpMod, secaggplus_mod
from flwr.server import strategy as strategies
from flwr.server.workflow import SecAggPlusWorkflow

import fedahp_plugins as ahp
from fedahp_flower import FedAHPMod, fedahp_mod
from fedahp_plugins.protocol.greeting import Greeting
from tests.flower.local import (
    EXACT,
    LegacyApp,
    Prune,
    assert_same_run,
    batch_norm_mlp,
    editing,
    loaded,
    mlp,
    score,
    set_weight,
)
from tests.flower.private import Central, SecureApp

MODS = [secaggplus_mod, fedahp_mod]


class Saving(strategies.FedAvg):
    def aggregate_fit(self, *given):
        result = super().aggregate_fit(*given)
        assert len(result[0].tensors) == 6
        return result


def dropping(when):
    """A mod for a node that fails `when(partition, round, stage)`."""

    def mod(message, context, call_next):
        stage = message.content.config_records.get("secaggplus_configs", {}).get("stage")
        if stage and when(context.node_config["partition-id"], message.metadata.group_id, stage):
            raise OSError("gone")
        return call_next(message, context)

    return mod


@pytest.mark.parametrize(
    ("make_model", "kind", "settings"),
    [(batch_norm_mlp, None, {}), (mlp, strategies.FedAvgM, {"server_momentum": 0.5})],
)
def test_without_the_codec_it_is_flowers_own_run(make_model, kind, settings):
    app = SecureApp(make_model)
    stock = app.run(app.grid(mods=[secaggplus_mod]), None, 2, kind, **settings)
    ours = app.run(app.grid(mods=MODS), EXACT, 2, kind, **settings)
    for outcome in stock, ours:  # Flower's own unmasking gets an array of no dimensions wrong
        counts = [state.pop("1.num_batches_tracked", 8) for state in outcome.states.values()]
    assert counts[-1] == 8
    assert_same_run(ours, stock, tolerance=2e-3)


@pytest.mark.parametrize("kind", [None, Saving])
def test_it_learns_on_short_vectors_through_a_prune(kind):
    app = SecureApp(load=ahp.load_state_dict)
    plain = LegacyApp().run(LegacyApp().grid(mods=[]), None, 8)
    options = {"fedahp-guard": False, "fedahp-compression": 4}
    ours = app.run(app.grid(mods=MODS), options, 8, kind, [Prune(3)], fraction_evaluate=0)
    accuracy, expected = (score(loaded(mlp, o.states[8]))["accuracy"] for o in (ours, plain))
    assert accuracy > expected - 0.08 > 0.6
    last = ours.train_metrics[8]
    assert last["fedahp-parameters"] < 7500
    assert last["fedahp-bytes-up"] < 3 * 8 * 11_204 / 4
    assert last["fedahp-bytes-down"] < 3 * 4 * 11_204 / 10


@pytest.mark.parametrize("stage", ["share_keys", "collect_masked_vectors", "unmask"])
def test_a_dropout_costs_what_it_does_without_us(stage):
    drop = dropping(lambda *now: now == (1, "2", stage))
    app = SecureApp(workflow=SecAggPlusWorkflow(1.0, 2))
    stock = app.run(app.grid(4, [drop, secaggplus_mod]), None, fraction_evaluate=0)
    ours = app.run(app.grid(4, [drop, *MODS]), EXACT, fraction_evaluate=0)
    assert_same_run(ours, stock, tolerance=2e-3)
    halted = torch.equal(stock.states[2]["0.weight"], stock.states[1]["0.weight"])
    assert halted == (stage == "share_keys")
    assert ours.strategy.server.totals.uploads == (8 if halted else 11 + (stage == "unmask"))


def test_a_round_that_halts_and_a_node_that_forgets():
    def forgetting(message, context, call_next):
        if (context.node_config["partition-id"], message.metadata.group_id) == (0, "3"):
            context.state.pop("fedahp", None)
        return call_next(message, context)

    drop = dropping(lambda node, number, stage: node and (number, stage) == ("1", "unmask"))
    app = SecureApp()
    ours = app.run(app.grid(mods=[drop, forgetting, *MODS]), {}, 4, fraction_evaluate=0)
    assert ours.strategy.server.totals.uploads == 0 + 3 + 2 + 3


def test_the_server_receives_nothing_that_flower_alone_would_not_send():
    def received(mods, options):
        app, replies = SecureApp(), []
        grid = app.grid(mods=mods)

        def keep(reply):
            content = {key: dict(record) for key, record in reply.content.items()}
            replies.append((reply.metadata, grid.nodes[reply.metadata.src_node_id], content))
            return reply

        grid.on_reply = keep
        app.run(grid, options, 2)
        by_node = sorted(replies, key=lambda reply: reply[1].context.node_config["partition-id"])
        return [(metadata.message_type, content) for metadata, _, content in by_node]

    def outline(content):
        return {key: {name: type(v) for name, v in r.items()} for key, r in content.items()}

    stock, ours = received([secaggplus_mod], None), received(MODS, {})
    assert [c for kind, c in ours if kind == "query"] == [{"fedahp-greeting": {}}] * 3
    ours, lengths = [reply for reply in ours if reply[0] != "query"], set()
    for (kind, content), (stock_kind, stock_content) in zip(ours, stock, strict=True):
        if kind == "evaluate":  # our copy of the scores that lie beside it
            sealed = content["evaluateres.metrics"].pop("fedahp").partition(b"\n")[2]
            copy = ahp.protocol.messages.ScoreHeader.unseal(sealed)[0]
            beside = content["evaluateres.metrics"] | content["evaluateres.loss"]
            assert copy.metrics == pytest.approx(beside)
        assert (kind, outline(content)) == (stock_kind, outline(stock_content))
        if masked := content.get("secaggplus_configs", {}).get("masked_params"):
            assert content["fitres.num_examples"] == stock_content["fitres.num_examples"]
            assert not content["fitres.parameters"]
            lengths.add(tuple(map(len, masked)))
    assert len(lengths) in (1, 2)  # one for each round, whoever sends it


@pytest.mark.parametrize(("weight", "max_weight"), [(1, 1000), (10_000, 1000)])
def test_weights_far_from_max_weight(weight, max_weight, flower_log):
    weigh = editing(lambda content, *_: set_weight(content, weight))
    app = SecureApp(workflow=SecAggPlusWorkflow(3, 2, max_weight=max_weight))
    exact = LegacyApp().run(LegacyApp().grid(mods=[weigh]), None, 1).states[1]

    def error(mods, options):
        state = app.run(app.grid(mods=[*mods, weigh]), options, 1, fraction_evaluate=0).states[1]
        return sum(float((state[name] - exact[name]).square().sum()) for name in state)

    assert error(MODS, EXACT) < 1.2 * error([secaggplus_mod], None)
    assert "will clip" not in flower_log()


def test_a_node_is_told_of_the_clipping_range(flower_log):
    app = SecureApp(workflow=SecAggPlusWorkflow(3, 2, clipping_range=1e-3))
    app.run(app.grid(mods=MODS), {}, 1, fraction_evaluate=0)
    assert "SecAgg+ will clip this update" in flower_log()


@pytest.mark.parametrize("clipping", ["Fixed", "Adaptive"])
def test_with_clipping_on_the_nodes(clipping):
    app, central = SecureApp(), Central("Client", clipping, norm=0.1)
    kind, mods = central.kind(LegacyApp), central.mods(LegacyApp)
    stock = app.run(app.grid(mods=[secaggplus_mod, *mods]), None, 2, kind, fraction_evaluate=0)
    ours = app.run(app.grid(mods=[*MODS, *mods]), EXACT, 2, kind, fraction_evaluate=0)
    assert_same_run(ours, stock, tolerance=2e-4)
    assert ours.strategy.clipping_norm == stock.strategy.clipping_norm


def test_with_local_privacy_and_from_a_function_of_the_apps():
    def partly_frozen():
        model = mlp()
        model[0].requires_grad_(False)
        return model

    app = SecureApp(partly_frozen, workflow=lambda *given: SecAggPlusWorkflow(3, 2)(*given))
    ours = app.run(app.grid(mods=[*MODS, LocalDpMod(5.0, 1e-3, 1.0, 0.1)]), {}, 2)
    assert ours.strategy.server.totals.uploads == 6


def test_a_node_that_diverges_says_nothing_of_it():
    def diverge(content, partition, _):
        if partition == 0:
            state = content["fitres.parameters"].to_torch_state_dict()
            content["fitres.parameters"] = ArrayRecord({k: v * torch.nan for k, v in state.items()})

    app = SecureApp()
    ours = app.run(app.grid(mods=[*MODS, editing(diverge)]), {}, 1)
    assert ours.strategy.server.totals.uploads == 3
    assert all(tensor.isfinite().all() for tensor in ours.states[1].values())


def test_nodes_that_miss_the_greeting_count_against_the_threshold():
    def down(message, context, call_next):
        if context.node_config["partition-id"] >= 2 and message.metadata.message_type == "query":
            raise OSError("gone")
        return call_next(message, context)

    app = SecureApp(workflow=SecAggPlusWorkflow(1.0, 0.9))
    with pytest.raises(ahp.FedAHPError, match="No client's upload has been accepted"):
        app.run(app.grid(4, [down, *MODS]), {}, 1, fraction_evaluate=0)
    app = SecureApp(workflow=SecAggPlusWorkflow(1.0, 2))
    ours = app.run(app.grid(4, [down, *MODS]), {}, 1, fraction_evaluate=0)
    assert ours.strategy.server.totals.uploads == 2


def test_a_greeting_has_no_checksum_of_what_only_the_node_knows():
    own, answers = mlp().state_dict() | {"4.bias": torch.rand(4)}, []
    app = SecureApp()
    grid = app.grid(mods=[secaggplus_mod, FedAHPMod(start=lambda _: own)])
    grid.on_reply = lambda reply: answers.append(reply.content.get("fedahp-greeting")) or reply
    app.run(grid, {"fedahp-start": "held"}, 1, fraction_evaluate=0)
    assert [len(Greeting.unseal(a["holds"]).checksums) for a in answers if a] == [5] * 3
