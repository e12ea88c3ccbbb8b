"""Replies that Flower alone takes give the same model with us."""

import math

import pytest
import torch
from flwr.app import ArrayRecord

import fedahp_plugins as ahp
from fedahp_flower import fedahp_mod
from tests.flower.local import (
    EXACT,
    MessageApp,
    assert_same_run,
    change_arrays,
    editing,
    loaded,
    mlp,
    round_of,
    score,
    set_weight,
)


def lenient(model, state):
    model.load_state_dict(state, strict=False)


@pytest.mark.parametrize("weights", [(0.2, 0.3, 0.5), (0, 7, 9), (1e-9, 2e-9, 0.0), (2**40, 1, 1)])
def test_any_weights(api, weights, flower_log):
    app, mod = api(), editing(lambda content, node, _: set_weight(content, weights[node]))
    stock, ours = (app.run(app.grid(mods=[fedahp_mod, mod]), options) for options in (None, EXACT))
    assert_same_run(ours, stock)
    assert "left out" not in flower_log()


def test_a_node_without_examples_costs_little_and_its_loss_may_be_nan(flower_log):
    def empty(message, context, call_next):
        reply = call_next(message, context)
        if context.node_config["partition-id"] == 0:
            for key in reply.content["metrics"]:
                reply.content["metrics"][key] = 0 if key == "num-examples" else math.nan
        return reply

    app = MessageApp()
    full, grid = app.grid(), app.grid(mods=[fedahp_mod, empty])
    app.run(full, {}, 4)
    outcome = app.run(grid, {}, 4, central=False)
    assert score(outcome.strategy.model)["loss"] < 0.9 * score(mlp())["loss"]
    assert len(outcome.strategy.server.run.scores) == 4
    assert sum(grid.bytes.values()) < 1.1 * sum(full.bytes.values())
    assert "left out" not in flower_log()


@pytest.mark.parametrize("weight", [-1, math.nan, [1, 2]])
def test_a_weight_that_makes_no_sense_costs_that_node_its_round(weight, flower_log):
    app, mod = MessageApp(), editing(lambda content, node, _: node or set_weight(content, weight))
    outcome = app.run(app.grid(mods=[fedahp_mod, mod]), {})
    assert "weighs replies by 'num-examples'" in flower_log()
    assert score(outcome.strategy.model)["loss"] < score(mlp())["loss"]


def test_replies_with_some_of_the_keys_leave_the_others():
    def head(state):
        return {key: state[key] for key in ("4.bias", "4.weight")}

    app, mod = MessageApp(load=lenient), editing(lambda content, *_: change_arrays(content, head))
    final = app.run(app.grid(mods=[fedahp_mod, mod]), EXACT).states[3]
    assert torch.equal(final["0.weight"], mlp()[0].weight)
    assert score(loaded(mlp, final))["loss"] < score(mlp())["loss"]


def test_replies_in_another_type_and_order():
    def change(state):
        return {key: state[key].double() for key in reversed(state)}

    app, mod = MessageApp(), editing(lambda content, *_: change_arrays(content, change))
    stock, ours = app.run(app.grid(), None), app.run(app.grid(mods=[fedahp_mod, mod]), EXACT)
    assert_same_run(ours, stock)


def test_keys_that_only_the_nodes_have_are_not_dropped(flower_log):
    def more(state):
        return {**state, "prototype": torch.ones(3)}

    app, mod = MessageApp(load=lenient), editing(lambda content, *_: change_arrays(content, more))
    strategy = app._wrap(app.strategies.FedAvg(), {}, ())
    result = strategy.start(app.grid(mods=[fedahp_mod, mod]), ArrayRecord(mlp().state_dict()), 2)
    assert result.arrays["prototype"].numpy() == pytest.approx([1, 1, 1])
    assert "the app runs without us" in flower_log()


def test_one_node_with_another_model_is_left_out(api, flower_log):
    def narrow(content, node, _):
        if node == 0:
            change_arrays(content, lambda state: {k: v[:2] for k, v in state.items()})

    app = api()
    outcome = app.run(app.grid(mods=[fedahp_mod, editing(narrow)]), {})
    assert "keys and shapes" in flower_log()
    assert score(outcome.strategy.server.model)["loss"] < score(mlp())["loss"]


def test_one_bad_round_does_not_switch_us_off(flower_log):
    def narrow(message, context, call_next):
        reply = call_next(message, context)
        if round_of(message) == 2:
            change_arrays(reply.content, lambda state: {k: v[:2] for k, v in state.items()})
        return reply

    app = MessageApp()
    outcome = app.run(app.grid(mods=[fedahp_mod, narrow]), {}, fraction_evaluate=0)
    assert outcome.strategy.server.totals.uploads == 6
    assert "without us" not in flower_log()


def echo_the_model(message, context, call_next):
    reply = call_next(message, context)
    if message.metadata.message_type == "evaluate":
        reply.content["arrays"] = ArrayRecord(mlp().state_dict())
    return reply


def test_arrays_in_evaluation_replies_are_counted():
    app, size = MessageApp(), ArrayRecord(mlp().state_dict()).count_bytes()
    plain, echoing = (
        app.run(app.grid(mods=[fedahp_mod, *mods]), {}, 2).train_metrics
        for mods in ([], [echo_the_model])
    )
    for number in 1, 2:
        assert echoing[number]["fedahp-bytes-up"] - plain[number]["fedahp-bytes-up"] == 3 * size


def test_local_tensors_are_in_no_reply():
    app, keys = MessageApp(load=lenient), set()
    grid = app.grid(mods=[fedahp_mod, echo_the_model])
    grid.on_reply = lambda reply: keys.update(reply.content.get("arrays", ())) or reply
    app.run(grid, {"fedahp-local-keys": "4.*"}, 1)
    assert keys == {"0", "0.weight", "0.bias", "2.weight", "2.bias"}


def test_a_missing_weight_is_named():
    app = MessageApp()
    with pytest.raises(ahp.FedAHPError, match=r"'rows'.*num-examples"):
        app.run(app.grid(), {}, 9, weighted_by_key="rows", fraction_evaluate=0)


def test_a_run_that_only_evaluates():
    app = MessageApp()
    stock, ours = (app.run(app.grid(), options, 1, fraction_train=0) for options in (None, EXACT))
    assert dict(ours.evaluate_metrics[1]) == pytest.approx(dict(stock.evaluate_metrics[1]))
