"""Apps that give us no model, or arrays that are not its state dict."""

import numpy as np
import peft
import pytest
import torch
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, FedXgbCyclic
from safetensors.numpy import load_file
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier

import fedahp_plugins as ahp
from fedahp_flower import FedAHPMod, FedAHPStrategy, fedahp_mod
from tests.flower.local import (
    EXACT,
    INPUTS,
    LocalGrid,
    MessageApp,
    assert_same_run,
    batch_norm_mlp,
    fit,
    mlp,
    score,
)


def run(train, initial, options, *model, rounds=3, kind=FedAvg):
    """`train(arrays, partition)` gives a node's arrays."""
    app = ClientApp(mods=[fedahp_mod])

    @app.train()
    def handler(message, context):
        arrays = train(message.content["arrays"], context.node_config["partition-id"])
        content = {"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    strategy = FedAHPStrategy(kind(fraction_evaluate=0), *model, run_config=options)
    return strategy, strategy.start(LocalGrid([app] * 3), initial, rounds)


def described(arrays):
    return [(key, array.numpy().dtype, array.numpy().shape) for key, array in arrays.items()]


def test_without_a_model_it_is_still_fedavg(api):
    app = api(batch_norm_mlp)
    expected = app.run(app.grid(), EXACT)
    app.has_model = False
    assert_same_run(app.run(app.grid(), EXACT), expected)
    plain, grid = app.grid(), app.grid()
    stock, ours = app.run(plain, None, 6), app.run(grid, {}, 6)
    assert grid.bytes["train"] < plain.bytes["train"] / 4
    assert ours.evaluate_metrics[6]["accuracy"] > stock.evaluate_metrics[6]["accuracy"] - 0.05


def test_the_handler_gets_the_keys_and_types_that_the_app_sent(tmp_path):
    values = {
        "dense/kernel:0": np.ones((4, 3), np.float16),
        "b": np.linspace(-1, 1, 5),
        "phase": np.full(4, 1j, np.complex64),
        "a.steps": np.array(7, np.int32),
        "mask": np.array([True, False]),
        "key": np.array([1, 2**32 - 1], np.uint32),
    }
    initial, seen = ArrayRecord({key: Array(value) for key, value in values.items()}), []

    def train(arrays, _):
        seen.append(described(arrays))
        arrays["b"] = Array(arrays["b"].numpy() + 1)
        return arrays

    strategy, result = run(train, initial, {"fedahp-export": str(tmp_path)})
    assert [*seen, described(result.arrays)] == [described(initial)] * 10
    for final in strategy.model, load_file(tmp_path / "model.safetensors"):
        np.testing.assert_allclose(final["b"], values["b"] + 3, atol=0.2)
        for key in "a.steps", "mask", "key":
            np.testing.assert_array_equal(final[key], values[key])


def test_the_apps_types_count_and_not_the_models():
    initial, seen = ArrayRecord(mlp().half().state_dict()), []
    _, result = run(lambda a, _: seen.append(described(a)) or a, initial, {}, mlp(), INPUTS)
    assert [*seen, described(result.arrays)] == [described(initial)] * 10


def test_scikit_learn():
    pixels, labels = load_digits(return_X_y=True)

    def classifier(arrays):
        model = SGDClassifier("log_loss", learning_rate="constant", eta0=0.02, random_state=0)
        model.classes_, (model.coef_, model.intercept_) = np.arange(10), arrays.to_numpy_ndarrays()
        return model

    def train(arrays, node):
        model = classifier(arrays).partial_fit(pixels[node::4] / 16, labels[node::4])
        return ArrayRecord([model.coef_, model.intercept_])

    initial = ArrayRecord([np.zeros((10, 64)), np.zeros(10)])
    off, on = (
        classifier(run(train, initial, {"fedahp-method": method}, rounds=6)[1].arrays)
        for method in ("off", "fedahp")
    )
    held_out = pixels[3::4] / 16, labels[3::4]
    assert on.score(*held_out) > off.score(*held_out) - 0.01 > 0.85


def test_arrays_that_are_no_weights_travel_as_they_are(flower_log):
    initial = ArrayRecord([np.frombuffer(b"trees", np.uint8)])
    _, result = run(lambda arrays, _: arrays, initial, {}, rounds=1)
    np.testing.assert_allclose(result.arrays["0"].numpy(), initial["0"].numpy())
    assert "the app runs without us" in flower_log()


def lora():
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["0", "2"], modules_to_save=["4"])
    return peft.get_peft_model(mlp(), config)


@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize("has_model", [False, True])
def test_peft_adapters(has_model, by_position):
    def pack(model):
        state = peft.get_peft_model_state_dict(model)
        return ArrayRecord([t.numpy() for t in state.values()] if by_position else state)

    def unpack(arrays):
        model = lora()
        assert described(arrays) == described(pack(model))
        named = zip(keys, arrays.to_torch_state_dict().values(), strict=True)
        peft.set_peft_model_state_dict(model, dict(named))
        return model

    def train(arrays, node):
        fit(model := unpack(arrays), node)
        return pack(model)

    keys, model = list(peft.get_peft_model_state_dict(lora())), (lora(), INPUTS) * has_model
    _, stock = run(train, pack(lora()), {"fedahp-method": "off"}, rounds=5)
    strategy, result = run(train, pack(lora()), {}, *model, rounds=5)
    start, off, on = (score(unpack(a))["loss"] for a in (pack(lora()), stock.arrays, result.arrays))
    assert start - on > 0.9 * (start - off) > 0.1
    assert result.train_metrics_clientapp[5]["fedahp-saving"] > 2
    if has_model:
        assert score(strategy.model)["loss"] == on


@pytest.mark.parametrize("has_model", [False, True])
def test_a_start_that_the_nodes_hold_does_not_travel(api, has_model):
    def holding(make):
        seen = []
        app = api(spy=lambda _, __, model, ___: seen.append(model[0].weight.clone()))
        app.has_model = has_model
        grid = app.grid(mods=[FedAHPMod(start=lambda context: make())])
        outcome = app.run(grid, {"fedahp-start": "held"}, 2)
        assert len(seen) == 6
        assert all(torch.equal(weight, mlp()[0].weight) for weight in seen[:3])
        return (
            outcome.train_metrics[1]["fedahp-bytes-down"]
            if api is not MessageApp
            else (sum(m.content["arrays"].count_bytes() for m in grid.downloads[:3]))
        )

    def others():
        return {key: tensor + 1 for key, tensor in mlp().state_dict().items()}

    def as_a_list():
        return [tensor.numpy() for tensor in mlp().state_dict().values()]

    sent = holding(others)
    assert holding(mlp) < sent / 20
    assert api is MessageApp or holding(as_a_list) < sent / 20


def test_a_start_must_be_a_function():
    with pytest.raises(ahp.UsageError, match="function of the context"):
        FedAHPMod(start=mlp())


def test_flowers_strategy_for_trees():
    def train(_, node):
        return ArrayRecord([np.frombuffer(b"tree %d" % node, np.uint8)])

    empty = ArrayRecord([np.frombuffer(b"", np.uint8)])
    _, result = run(train, empty, {}, rounds=1, kind=FedXgbCyclic)
    assert result.arrays["0"].numpy().tobytes().startswith(b"tree")
