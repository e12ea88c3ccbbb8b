"""Slow nodes get sub-models. The clock is virtual where the outcome must not depend on load."""

from threading import Event, local

import pytest
import torch
from flwr.app import ConfigRecord, Message, RecordDict

import fedahp_plugins as ahp
from fedahp_flower import envelope, fedahp_mod, node, stopwatch
from fedahp_plugins.hosting import turn
from tests.flower.local import LocalGrid, MessageApp, mlp, score

ROUNDS = 5
METHODS = [{"fedahp-method": "adaprunefl"}, {"fedahp-stragglers": True}]


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


WHOLE = size(mlp())


class Clock(local):
    """Each thread has its own time, since each waits for another node."""

    now = 0.0

    def perf_counter(self):
        return self.now

    monotonic = perf_counter


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(turn, "time", clock)
    monkeypatch.setattr(stopwatch, "time", clock)
    return clock


class Network(LocalGrid):
    """Nodes work side by side. `delay(partition, bytes)` is an exchange's time outside its node."""

    def __init__(self, apps, clock, delay):
        super().__init__(apps)
        self._clock, self._delay, self._times = clock, delay, {}

    def _deliver(self, message):
        start, before = self._clock.now, sum(self.bytes.values())
        down = sum(record.count_bytes() for record in message.content.values())
        reply = super()._deliver(message)
        moved = down + sum(self.bytes.values()) - before
        partition = self.nodes[reply.metadata.src_node_id].context.node_config["partition-id"]
        self._times[reply.metadata.src_node_id] = self._clock.now + self._delay(partition, moved)
        self._clock.now = start
        return reply

    def pull_messages(self, message_ids):
        replies = super().pull_messages(message_ids)
        self._clock.now = max(self._times[reply.metadata.src_node_id] for reply in replies)
        return replies

    def send_and_receive(self, messages, *, timeout=None):
        return super().pull_messages(self.push_messages(messages))


def run(api, clock, options, seconds=(1, 1, 1), delay=lambda *_: 4, **settings):
    """Gives the outcome, and the sizes that each node trained. `seconds` are for a whole model."""
    sizes = [[] for _ in seconds]

    def work(client, _, model, __):
        sizes[client].append(size(model))
        clock.now += seconds[client] * size(model) / WHOLE

    app = api(load=settings.pop("load", ahp.load_state_dict), spy=work)
    grid = Network([app.client(settings.pop("mods", [fedahp_mod]))] * len(seconds), clock, delay)
    return app.run(grid, options, ROUNDS, **settings), sizes


def assert_only_the_last_was_narrowed(outcome, sizes):
    *quick, slow = sizes
    assert quick == [[WHOLE] * ROUNDS] * len(quick)
    assert len(slow) == ROUNDS
    assert slow[-1] < slow[0] == WHOLE == size(outcome.strategy.model)
    assert score(outcome.strategy.model)["loss"] < score(mlp())["loss"]


@pytest.mark.parametrize("options", METHODS)
def test_a_slow_processor(api, clock, options):
    assert_only_the_last_was_narrowed(*run(api, clock, options, seconds=(1, 1, 9)))


@pytest.mark.parametrize("options", METHODS)
def test_a_thin_link(api, clock, options):
    def delay(partition, moved):
        return 4 + (partition == 2) * moved / 100

    assert_only_the_last_was_narrowed(*run(api, clock, options, delay=delay))


def test_a_slow_node_that_uses_the_budget_takes_fewer_steps(api, clock):
    steps = [[], [], []]

    def work(client, *_):
        steps[client].append(sum(1 for _ in ahp.budgeted(range(20))))
        clock.now += (1, 1, 10)[client] * steps[client][-1] / 20

    app = api(spy=work)
    grid = Network([app.client([fedahp_mod])] * 3, clock, lambda *_: 4)
    outcome = app.run(grid, {"fedahp-stragglers": True}, 3)
    assert steps == [[20] * 3, [20] * 3, [20, 8, 8]]  # as long as the host's delay
    assert score(outcome.strategy.model)["loss"] < score(mlp())["loss"]


def test_a_node_with_a_limit_never_sees_more_and_one_that_cannot_fit_is_left_out(api, flower_log):
    sizes = []

    def load(model, state):
        sizes.append(sum(tensor.numel() for tensor in state.values()))
        ahp.load_state_dict(model, state)

    app, small = api(load=ahp.load_state_dict), api(load=load)
    grid = LocalGrid([each.client([fedahp_mod]) for each in (app, small, app)])
    for partition, limit in (1, WHOLE // 4), (2, 3):
        grid.nodes[grid.node_id(partition)].context.node_config["fedahp-max-parameters"] = limit
    outcome = app.run(grid, {}, 2)
    assert len(sizes) == 4  # training and evaluation
    assert WHOLE // 5 < min(sizes) <= max(sizes) <= WHOLE // 4
    assert "the smallest sub-model has" in flower_log()
    assert score(outcome.strategy.model)["loss"] < score(mlp())["loss"]


def test_flowers_polling_and_a_slightly_slower_node_change_nothing(api, clock):
    def polling(partition, _):
        return 2 + (0, 0.3, 4.5)[partition]

    options = {"fedahp-stragglers": True}
    uneven, sizes = run(api, clock, options, (1, 1, 1.3), polling)
    assert sizes == [[WHOLE] * ROUNDS] * 3
    torch.testing.assert_close(uneven.states, run(api, clock, options)[0].states, rtol=0, atol=0)


@pytest.mark.parametrize("claim", [0.0, -1.0, 1e9, float("nan"), "soon"])
def test_a_node_that_reports_nonsense_is_still_timed(clock, claim):
    def lying(message, context, call_next):
        reply = call_next(message, context)
        if context.node_config["partition-id"] == 2 and "arrays" in reply.content:
            upload, notes = envelope.unseal(envelope.from_record(reply.content["arrays"]))
            data = envelope.seal(upload, **notes | {"seconds": claim})
            reply.content["arrays"] = envelope.as_record(data)
        return reply

    outcome = run(MessageApp, clock, METHODS[0], (1, 1, 30), mods=[lying, fedahp_mod])
    assert_only_the_last_was_narrowed(*outcome)


def test_a_handler_that_cannot_shrink_still_saves_bytes(clock, flower_log):
    def delay(partition, moved):
        return 4 + (partition == 2) * moved / 100

    load = torch.nn.Module.load_state_dict
    outcome, _ = run(MessageApp, clock, METHODS[0], delay=delay, load=load)
    sent = [outcome.train_metrics[number]["fedahp-bytes-up"] for number in (1, ROUNDS)]
    assert sent[1] < 0.9 * sent[0]
    assert "no slow processor" in flower_log()
    assert score(outcome.strategy.model)["loss"] < score(mlp())["loss"]


def test_in_a_simulation_neither_queueing_nor_a_workers_first_message_counts(clock, monkeypatch):
    monkeypatch.setattr(stopwatch, "InMemoryGrid", Network)
    monkeypatch.setattr(node, "_warm", Event())

    def importing(message, context, call_next):
        clock.now += 0 if node._warm.is_set() else 10
        return call_next(message, context)

    mods = [fedahp_mod, importing]
    outcome = run(MessageApp, clock, METHODS[0], (1, 1, 1, 9), lambda p, _: 20 * p, mods=mods)
    assert_only_the_last_was_narrowed(*outcome)


def test_a_pull_that_waits_holds_up_no_other_and_a_time_out_ends_the_wait():
    class Uneven(LocalGrid):
        def pull_messages(self, message_ids):
            (reply,) = replies = [self._replies[key] for key in message_ids]
            if reply.metadata.src_node_id == self.node_id(0):
                assert second_pulled.wait(60)
            second_pulled.set()
            return [] if reply.metadata.src_node_id == self.node_id(2) else replies

    grid, second_pulled = Uneven([MessageApp().client([fedahp_mod])] * 3), Event()
    greeting = RecordDict({envelope.GREETING: ConfigRecord()})
    messages = [Message(greeting, node, "train") for node in grid.nodes]
    replies = stopwatch.Stopwatch().watching(grid).send_and_receive(messages, timeout=1)
    assert [reply.metadata.src_node_id for reply in replies] == [grid.node_id(0), grid.node_id(1)]
