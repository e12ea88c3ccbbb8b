"""A node's trouble costs its own round, and no more."""

import json

import pytest
import torch
from flwr.app import ConfigRecord, RecordDict

import fedahp_plugins as ahp
from fedahp_flower import fedahp_mod
from tests.flower.local import LegacyApp, LocalGrid, MessageApp, Prune, round_of


class After:
    """A plugin that lets a test act after round 2."""

    def __init__(self, action):
        self._action = action

    @ahp.hookimpl
    def on_round_end(self, run):
        if run.round == 2:
            self._action()


@pytest.fixture
def uploads(tmp_path):
    """Run four rounds through a prune, and give the number of uploads that each took."""

    def run(app, grid, *plugins, **settings):
        log = tmp_path / "log.jsonl"
        options = {"fedahp-log": str(log), "fedahp-guard": False}
        app.run(grid, options, 4, plugins=[Prune(1), *plugins], **settings)
        records = map(json.loads, log.read_text().splitlines())
        return [record["uploads"] for record in records if record["record"] == "round"]

    return run


def raising(client, number, *_):
    if (client, number) == (1, 2):
        raise RuntimeError("out of memory")


def diverging(client, number, model, _):
    if (client, number) == (1, 2):
        model[0].weight.data.fill_(torch.nan)


def test_a_node_without_the_mod(api, uploads, flower_log):
    app = api()
    grid = LocalGrid([app.client([fedahp_mod])] * 2 + [app.client([])])
    assert uploads(app, grid) == [2, 2, 2, 2]
    assert f"node {grid.node_id(2)} is left out" in flower_log()
    assert "ClientApp(mods=[fedahp_mod])" in flower_log()


@pytest.mark.parametrize("spy", [raising, diverging])
def test_a_handler_that_fails(api, spy, uploads):
    app = api(spy=spy)
    assert uploads(app, app.grid()) == [3, 2, 3, 3]


def test_a_time_out(api, uploads):
    app = api()
    grid = app.grid()
    grid.nodes[grid.node_id(1)].late_in = {2}
    assert uploads(app, grid, fraction_evaluate=0) == [3, 2, 3, 3]


def test_a_round_in_which_nobody_answers(api, uploads):
    app = api()
    grid = app.grid()
    for node in grid.nodes.values():
        node.late_in = {2}
    assert uploads(app, grid) == [3, 0, 3, 3]


def test_a_greeting_that_times_out(uploads):
    app = MessageApp()
    grid = app.grid()
    grid.nodes[grid.node_id(1)].late_in = {1}
    assert uploads(app, grid) == [2, 3, 3, 3]


@pytest.mark.parametrize("old_id_lingers", [False, True])
def test_a_restarted_node_loses_no_round(api, old_id_lingers, uploads):
    app = api()
    grid = app.grid()

    def restart():
        if not old_id_lingers:
            del grid.nodes[grid.node_id(1)]
        grid.join(app.client([fedahp_mod]), {"partition-id": 1})

    later = 4 if old_id_lingers else 3
    assert uploads(app, grid, After(restart), fraction_evaluate=0) == [3, 3, later, later]


@pytest.mark.parametrize("evaluates", [0, 1])
@pytest.mark.parametrize("state", [{}, {"fedahp": ConfigRecord({"client": b"rot"})}])
def test_a_node_that_loses_its_state_and_keeps_its_id_loses_no_round(
    api, state, evaluates, uploads
):
    app = api()
    grid = app.grid()

    def damage():
        grid.nodes[grid.node_id(1)].context.state = RecordDict(state)

    assert uploads(app, grid, After(damage), fraction_evaluate=evaluates) == [3, 3, 3, 3]


def test_a_restart_before_an_evaluation_is_no_failure():
    def forgetful(message, context, call_next):
        reply = call_next(message, context)
        if message.metadata.message_type == "train" and round_of(message) == 2:
            context.state.clear()
        return reply

    app = LegacyApp()
    outcome = app.run(app.grid(mods=[forgetful, fedahp_mod]), {}, accept_failures=False)
    assert list(outcome.evaluate_metrics) == list(outcome.train_metrics) == [1, 2, 3]


@pytest.mark.parametrize("rounds", [1, 50])
def test_a_run_without_any_upload_stops_with_the_nodes_reason(api, rounds):
    def fail(*_):
        raise RuntimeError("no such data set")

    app = api(spy=fail)
    with pytest.raises(ahp.FedAHPError, match="no such data set"):
        app.run(app.grid(), {}, rounds)
    assert max(app.evaluated) <= 3


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[5:]])
def test_a_damaged_upload(api, damage, uploads, flower_log):
    app = api()
    grid = app.grid()

    def on_reply(reply):
        if reply.metadata.src_node_id == grid.node_id(1) and round_of(grid.sent[-1]) == 2:
            for record in reply.content.array_records.values():
                record["0"].data = damage(record["0"].data)
        return reply

    grid.on_reply = on_reply
    assert uploads(app, grid) == [3, 2, 3, 3]
    assert f"node {grid.node_id(1)} is left out" in flower_log()


def test_nodes_need_no_partition_id(uploads):
    def name_it(message, context, call_next):
        context.node_config["partition-id"] = 0
        return call_next(message, context)

    app, grid = MessageApp(), LocalGrid([])
    for _ in range(2):
        grid.join(app.client([fedahp_mod, name_it]), {})
    assert uploads(app, grid) == [2, 2, 2, 2]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("FedAvg", {"accept_failures": False}),
        ("FaultTolerantFedAvg", {"min_completion_rate_fit": 1}),
    ],
)
def test_a_strategy_that_allows_no_failure_drops_the_round(name, settings):
    app = LegacyApp(spy=raising)
    states = app.run(app.grid(), {}, 3, getattr(app.strategies, name), **settings).states
    assert torch.equal(states[2]["0.weight"], states[1]["0.weight"])
    assert not torch.equal(states[3]["0.weight"], states[2]["0.weight"])
