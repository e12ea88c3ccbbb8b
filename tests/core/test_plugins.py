import pytest
import torch

import fedahp_plugins as ahp
from fedahp_loop import Federation
from tests import support


class Visits:
    """Counts its rounds on each client, and tells the server."""

    name = "visits"

    @ahp.hookimpl
    def on_broadcast(self, broadcast):
        broadcast.settings[self.name] = 10

    @ahp.hookimpl
    def on_client_update(self, update, settings, state):
        update.notes[self.name] = state["count"] = state.get("count", 0) + settings

    @ahp.hookimpl
    def on_round_end(self, run):
        run.say("visits", "counted", counts=[r.notes[self.name] for r in run.receipts])


def test_each_client_has_its_own_state_and_it_survives_to_bytes():
    plugin = Visits()
    server, clients = support.server(plugins=[plugin]), {0: ahp.Client(plugins=[plugin])}
    support.play(server, clients)
    clients = {
        0: ahp.Client.from_bytes(clients[0].to_bytes(), [plugin]),
        1: ahp.Client(1, [plugin]),
    }
    assert support.play(server, clients).events[0].details == {"counts": [20, 10]}
    fresh_run = support.server(plugins=[plugin])
    assert support.play(fresh_run, clients).events[0].details == {"counts": [10, 10]}


@pytest.fixture
def installed(tmp_path, monkeypatch):
    info = tmp_path / "visits-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: visits\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[fedahp]\nvisits = {__name__}:Visits\n")
    monkeypatch.syspath_prepend(tmp_path)


def test_an_installed_plugin_runs_only_when_named(installed):
    assert support.kinds(support.federation().round([0], support.train)) == []
    named = ahp.Config(plugins="visits")

    report = Federation(support.mlp(), (support.X,), named).round([0], support.train)
    assert support.kinds(report) == ["visits"]


def test_a_message_never_makes_a_client_load_a_plugin(installed):
    with pytest.raises(ahp.PluginError, match=r"Client\(plugins=\['visits'\]\)"):
        support.play(support.server(plugins=[Visits()]), {0: ahp.Client()})


def test_an_unknown_plugin_hook_or_argument_is_refused():
    class WrongHook:
        @ahp.hookimpl
        def on_agregate(self): ...

    class WrongArgument:
        @ahp.hookimpl
        def on_aggregate(self, uploads): ...

    for plugin, said in (
        (WrongHook(), "on_agregate"),
        (WrongArgument(), "uploads"),
        ("nope", "nope"),
    ):
        with pytest.raises(ahp.PluginError, match=said):
            support.server(plugins=[plugin])


def test_a_plugin_that_raises_is_named_and_leaves_the_server_as_it_was():
    class Moody:
        angry = False

        @ahp.hookimpl
        def on_round_end(self, run, state):
            state["rounds"] = state.get("rounds", 0) + 1
            run.prune(0.25)
            run.say("moody", "ran", rounds=state["rounds"])
            if self.angry:
                raise RuntimeError("no")

    plugin = Moody()
    server, clean = support.server(plugins=[plugin]), support.server(plugins=[Moody()])
    clients, others = {0: ahp.Client()}, {0: ahp.Client()}
    support.play(server, clients)
    before, plugin.angry = support.weights(server.model), True
    with pytest.raises(ahp.PluginError, match="'Moody' failed in on_round_end"):
        support.play(server, clients)
    support.assert_same(server.model.state_dict(), before)
    plugin.angry = False
    assert server.end_round().events[-1].details == {"rounds": 2}
    support.play(clean, others), support.play(clean, others)
    support.assert_same(server.model.state_dict(), clean.model.state_dict())


def test_a_host_optimizers_state_follows_a_prune_and_a_checkpoint(tmp_path):
    class Momentum:
        @ahp.hookimpl
        def on_aggregate(self, run, aggregation):
            velocity = run.companions.setdefault("velocity", {})
            for slot in run.layout.with_role("trained"):
                old, name = aggregation.previous[slot.name], slot.name
                velocity[name] = 0.5 * velocity.get(name, 0) + aggregation.weights[name] - old
                aggregation.weights[name] = old + velocity[name]

    run = support.federation(plugins=[Momentum()])
    run.round([0, 1], support.train)
    before = run.server.run.companions["velocity"]["0.weight"]
    run.prune(0.5)
    run.server.save(tmp_path / "a")
    resumed = support.federation(plugins=[Momentum()])
    resumed.server.restore(tmp_path / "a")
    after = resumed.server.run.companions["velocity"]["0.weight"]
    assert torch.equal(after, before[run.server.run.kept["0"]])
    assert resumed.round([0, 1], support.train).uploads == 2
