"""An app works as before, with fewer bytes and a smaller model."""

import json

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from safetensors.torch import load_file
from torch import nn

import fedahp_plugins as ahp
from fedahp_flower import FedAHPMod, FedAHPStrategy, fedahp_mod
from fedahp_loop import Federation
from tests.flower.local import (
    EXACT,
    INPUTS,
    LegacyApp,
    LocalGrid,
    MessageApp,
    Prune,
    batch_norm_mlp,
    data,
    fit,
    loaded,
    mlp,
    score,
)

NO_GUARD = {"fedahp-guard": False}


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_training_and_evaluation_both_take_fewer_bytes(api):
    app = api()
    plain, ours = app.grid(), app.grid()
    stock, outcome = app.run(plain, None, 6), app.run(ours, {}, 6)
    assert ours.bytes["train"] < plain.bytes["train"] / 4
    assert ours.bytes["evaluate"] < plain.bytes["evaluate"] / 4
    assert outcome.evaluate_metrics[6]["accuracy"] > stock.evaluate_metrics[6]["accuracy"] - 0.05


@pytest.mark.parametrize("load", [nn.Module.load_state_dict, ahp.load_state_dict])
def test_a_prune_reaches_either_kind_of_handler(api, load, flower_log):
    sizes = {}
    app = api(
        batch_norm_mlp, load, lambda _, number, model, __: sizes.update({number: size(model)})
    )
    outcome = app.run(app.grid(), NO_GUARD, 4, plugins=[Prune(2)])
    compact = outcome.strategy.model
    shrinks = load is ahp.load_state_dict
    assert size(compact) < sizes[1]
    assert sizes[4] == (size(compact) if shrinks else sizes[1])
    assert ("train the compact model" in flower_log()) == shrinks
    assert ("saves bytes only" in flower_log()) != shrinks
    padded, inputs = loaded(batch_norm_mlp, outcome.states[4]), data(0)[0]
    torch.testing.assert_close(padded.eval()(inputs), compact.eval()(inputs))
    assert outcome.states[4]["1.num_batches_tracked"].dtype == torch.int64


def test_padded_training_gives_what_compact_training_gives(api):
    padded, compact = (
        app.run(app.grid(), EXACT, 4, plugins=[Prune(1)]).states[4]
        for app in (api(batch_norm_mlp), api(batch_norm_mlp, ahp.load_state_dict))
    )
    torch.testing.assert_close(padded, compact, rtol=0, atol=1e-4)


@pytest.mark.parametrize("middle", [nn.Sigmoid, lambda: nn.GroupNorm(4, 128)])
def test_a_layer_that_padding_would_change_is_left_whole(middle, flower_log):
    app = MessageApp(lambda: mlp(middle()))
    model = app.run(app.grid(), NO_GUARD, plugins=[Prune(1)]).strategy.model
    assert (model[0].out_features, model[2].out_features) == (128, 48)
    assert "is left whole" in flower_log()


def test_the_plain_loop_ends_with_the_same_weights(api):
    federation = Federation(
        batch_norm_mlp(), INPUTS, ahp.Config(guard=False, num_rounds=5), [Prune(2)]
    )
    for _ in range(5):
        federation.round(range(3), lambda client, model: fit(model, client), score)
    app = api(batch_norm_mlp, ahp.load_state_dict)
    ours = app.run(app.grid(), NO_GUARD, 5, plugins=[Prune(2)]).strategy.model
    torch.testing.assert_close(ours.state_dict(), federation.finish().state_dict(), rtol=0, atol=0)


def test_cuts_are_tried_on_the_apps_evaluation_as_in_the_plain_loop(api):
    options = {"patience": 1, "guard_rounds": 2, "r_stab": 1e-9}
    federation = Federation(mlp(), INPUTS, ahp.Config(num_rounds=9, **options))
    for _ in range(9):
        federation.round(range(3), lambda client, model: fit(model, client), score)
    app, run_config = api(mlp, ahp.load_state_dict), {f"fedahp-{k}": v for k, v in options.items()}
    ours = app.run(app.grid(), run_config, 9, fraction_evaluate=0).strategy.model
    assert len(app.evaluated) > 10
    torch.testing.assert_close(ours.state_dict(), federation.finish().state_dict(), rtol=0, atol=0)


def test_off_is_the_app_as_it_was(api):
    app = api()
    plain, ours = app.grid(2, mods=[]), app.grid(2)
    stock, off = app.run(plain, None), app.run(ours, {"fedahp-method": "off"})
    torch.testing.assert_close(off.states, stock.states, rtol=0, atol=0)
    torch.testing.assert_close(dict(off.strategy.model.state_dict()), dict(stock.states[3]))
    assert len(ours.sent) == len(plain.sent)
    assert off.train_metrics == stock.train_metrics


def test_the_apps_metrics_are_as_without_us(api):
    app = api()
    stock, ours = app.run(app.grid(), None), app.run(app.grid(), EXACT)
    for number in 1, 2, 3:
        assert dict(ours.evaluate_metrics[number]) == pytest.approx(
            dict(stock.evaluate_metrics[number]), abs=1e-5
        )
        loss = stock.train_metrics[number]["train_loss"]
        assert ours.train_metrics[number]["train_loss"] == pytest.approx(loss, abs=1e-5)


def test_training_starts_from_the_initial_arrays(api):
    start, seen = {k: 2 * v for k, v in mlp().state_dict().items()}, {}
    app = api(spy=lambda _, number, model, __: seen.update({number: model[0].weight.clone()}))
    outcome = app.run(app.grid(), EXACT, 1, start=start)
    assert torch.equal(seen[1], start["0.weight"])
    torch.testing.assert_close(dict(outcome.states[0]), start)


def test_a_client_can_supply_the_initial_parameters():
    app = LegacyApp()
    outcome = app.run(app.grid(), {}, initial_parameters=None)
    assert score(outcome.strategy.model)["loss"] < score(mlp())["loss"]


def test_sampling_is_the_strategys(api):
    trained = []
    app = api(spy=lambda _, number, *__: trained.append(number))
    fraction = "fraction_train" if api is MessageApp else "fraction_fit"
    grid = app.grid(6)
    app.run(grid, {}, 4, fraction_evaluate=0.0, **{fraction: 0.5})
    assert trained == sorted([1, 2, 3, 4] * 3)
    assert not grid.bytes["evaluate"]


def test_the_clients_scores_can_trigger_a_prune(api):
    app = api()
    options = {"fedahp-method": "fedahp-paper", "fedahp-patience": 1, "fedahp-r-stab": 1.0}
    assert size(app.run(app.grid(), options, 4, central=False).strategy.model) < size(mlp())


def test_each_round_is_in_flowers_log_and_metrics_and_in_ours(api, tmp_path, flower_log):
    app, log = api(), tmp_path / "log.jsonl"
    options = NO_GUARD | {"fedahp-log": str(log), "fedahp-export": str(tmp_path)}
    outcome = app.run(app.grid(), options, plugins=[Prune(2)], fraction_evaluate=0)
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert [r["record"] for r in records] == ["start", "round", "round", "round", "finish"]
    for record in records[1:-1]:
        metrics = outcome.train_metrics[record["round"]]
        # The older API takes a round's metrics before its prune.
        shown = records[max(record["round"] - (api is LegacyApp), 1)]
        for name in "bytes_up", "bytes_down":
            assert metrics[f"fedahp-{name.replace('_', '-')}"] == record[name] > 0
        for name in "flops", "parameters":
            assert metrics[f"fedahp-{name}"] == shown[name] > 0
        assert metrics["fedahp-saving"] > 1
        assert metrics["fedahp-prunes"] == (shown["round"] == 2)
        assert f"round {record['round']}: " in flower_log()
        assert f"{record['bytes_up']:,} B up" in flower_log()
    assert "pruned from" in flower_log()
    exported = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(exported, dict(outcome.strategy.model.state_dict()))


def test_a_rounds_scores_and_arrays_are_of_one_model(api, tmp_path):
    app, log = api(), tmp_path / "log.jsonl"
    for central in True, False:
        options = NO_GUARD | {"fedahp-log": str(log)}
        outcome = app.run(app.grid(), options, plugins=[Prune(2)], central=central)
        logged = [json.loads(line).get("metrics") for line in log.read_text().splitlines()]
        for number in 1, 2, 3:
            model = loaded(mlp, outcome.states[number])
            federated = sum(score(model, 10 + node)["accuracy"] for node in range(3)) / 3
            assert outcome.evaluate_metrics[number]["accuracy"] == pytest.approx(federated)
            expected = score(model)["accuracy"] if central else federated
            assert logged[number]["accuracy"] == pytest.approx(expected)
        assert outcome.states[2]["0.weight"].any(1).all()
        assert not outcome.states[3]["0.weight"].any(1).all()
        log.unlink()
    assert app.evaluated == [0, 1, 2, 3] * 2


def test_the_older_apis_metrics_count_an_evaluation_in_the_next_round():
    app = LegacyApp()
    without, outcome = (app.run(app.grid(), EXACT, fraction_evaluate=f) for f in (0, 1))
    up = [[o.train_metrics[n]["fedahp-bytes-up"] for n in (1, 2)] for o in (without, outcome)]
    assert up[1][0] == up[0][0]
    assert up[0][1] < up[1][1] < 1.1 * up[0][1]


def test_the_older_api_prunes_nothing_unless_it_knows_when_the_run_ends(flower_log):
    eager = {"fedahp-method": "fedahp-paper", "fedahp-patience": 1, "fedahp-r-stab": 1.0}
    app = LegacyApp()
    outcome = app.run(app.grid(), eager | {"num-server-rounds": None}, 4)
    assert size(outcome.strategy.model) == size(mlp())
    assert "nothing is pruned" in flower_log()


def test_the_older_api_meets_a_target_without_knowing_when_the_run_ends():
    app = LegacyApp()
    outcome = app.run(app.grid(), {"fedahp-target-parameters": 0.5, "num-server-rounds": None}, 5)
    assert 0.4 < size(outcome.strategy.model) / size(mlp()) <= 0.5


def test_an_export_that_fails_does_not_cost_the_result(tmp_path):
    app = MessageApp()
    (tmp_path / "file").touch()
    outcome = app.run(app.grid(), {"fedahp-export": str(tmp_path / "file" / "folder")})
    torch.testing.assert_close(outcome.result.arrays.to_torch_state_dict(), outcome.states[3])


@pytest.mark.parametrize("guard", [True, False])
def test_the_last_evaluation_and_the_result_are_of_the_final_model(api, guard):
    """The guard undoes a ruinous last prune, after it has scored both models."""
    app = api()
    outcome = app.run(app.grid(), {"fedahp-guard": guard}, plugins=[Prune(3, ratio=0.9)])
    final = outcome.strategy.model
    assert (size(final) == size(mlp())) == guard
    assert score(loaded(mlp, outcome.states[3])) == pytest.approx(score(final))
    if api is MessageApp:
        torch.testing.assert_close(outcome.result.arrays.to_torch_state_dict(), outcome.states[3])
        assert dict(outcome.result.evaluate_metrics_serverapp[3]) == pytest.approx(score(final))


def test_records_keep_their_own_keys_and_contents():
    app, seen = ClientApp(mods=[fedahp_mod]), []

    @app.train()
    def train(message, context):
        seen.append(message.content["settings"]["lr"])
        model = loaded(mlp, message.content["net"].to_torch_state_dict())
        metrics = MetricRecord({"rows": fit(model, 0)[0], "per-class": [1.0, 2.0]})
        records = {
            "out": ArrayRecord(model.state_dict()),
            "m": metrics,
            "c": ConfigRecord({"a": "b"}),
        }
        return Message(RecordDict(records), reply_to=message)

    fedavg = FedAvg(
        fraction_evaluate=0,
        weighted_by_key="rows",
        arrayrecord_key="net",
        configrecord_key="settings",
        train_metrics_aggr_fn=lambda contents, _: MetricRecord(
            {
                "per-class": contents[0]["m"]["per-class"],
                "b": sum(c["c"]["a"] == "b" for c in contents),
            }
        ),
    )
    result = FedAHPStrategy(fedavg, mlp(), INPUTS, {}).start(
        LocalGrid([app] * 2), ArrayRecord(mlp().state_dict()), 1, 60, ConfigRecord({"lr": 0.5})
    )
    assert seen == [0.5, 0.5]
    assert result.train_metrics_clientapp[1]["per-class"] == [1.0, 2.0]
    assert result.train_metrics_clientapp[1]["b"] == 2


@pytest.mark.parametrize("by_position", [False, True])
def test_an_app_may_share_only_some_tensors(by_position):
    shared = [name for name in batch_norm_mlp().state_dict() if not name.startswith("1.")]

    def pack(model):
        state = {name: model.state_dict()[name] for name in shared}
        return ArrayRecord([tensor.numpy() for tensor in state.values()] if by_position else state)

    app = ClientApp(mods=[fedahp_mod])

    @app.train()
    def train(message, context):
        model, tensors = batch_norm_mlp(), message.content["arrays"].to_torch_state_dict().values()
        model.load_state_dict(dict(zip(shared, tensors, strict=True)), strict=False)
        metrics = MetricRecord({"num-examples": fit(model, 0)[0]})
        return Message(RecordDict({"arrays": pack(model), "metrics": metrics}), reply_to=message)

    options = {"fedahp-local-keys": "1.*" if by_position else ""}
    strategy = FedAHPStrategy(
        FedAvg(fraction_evaluate=0), batch_norm_mlp(), INPUTS, options, [Prune(1)]
    )
    result = strategy.start(LocalGrid([app] * 2), pack(batch_norm_mlp()), 2)
    assert list(result.arrays) == list(pack(batch_norm_mlp()))
    assert result.train_metrics_clientapp[2]["fedahp-bytes-up"] > 0
    assert (strategy.model[0].out_features, strategy.model[3].out_features) == (128, 48)


def test_tied_weights_keep_their_places_in_a_list():
    def tied():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(20, 20) for _ in range(3)), nn.Linear(20, 4))
        model[2].weight = model[0].weight
        return model

    app = LegacyApp(tied)
    stock, ours = app.run(app.grid(), None), app.run(app.grid(), EXACT)
    torch.testing.assert_close(ours.states[3], stock.states[3])


def test_a_plugin_object_runs_on_the_nodes():
    class Still:
        name = "still"

        @ahp.hookimpl
        def on_broadcast(self, broadcast):
            broadcast.settings[self.name] = True

        @ahp.hookimpl
        def on_client_update(self, update):
            update.deltas = {name: 0 * delta for name, delta in update.deltas.items()}

    app = MessageApp()
    outcome = app.run(app.grid(mods=[FedAHPMod([Still()])]), EXACT, 1, plugins=[Still()])
    assert outcome.train_metrics[1]["fedahp-bytes-up"] > 0
    torch.testing.assert_close(outcome.states[1], outcome.states[0])
