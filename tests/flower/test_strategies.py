"""Flower's strategies keep their mathematics, their subclasses and their state."""

import shutil
from pathlib import Path

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import FedAvg

from fedahp_plugins import hookimpl
from tests.flower.local import (
    EXACT,
    LegacyApp,
    MessageApp,
    Prune,
    assert_same_run,
    batch_norm_mlp,
    mlp,
    score,
)

SETTINGS = {
    "FedAvg": {},
    "FedProx": {"proximal_mu": 0.1},
    "FedAvgM": {"server_momentum": 0.7, "server_learning_rate": 0.8},
    "FedAdam": {"eta": 0.05, "tau": 0.01},
    "FedYogi": {"eta": 0.05, "tau": 0.01},
    "FedAdagrad": {"eta": 0.05, "tau": 0.01},
}


def run(app, name, options, rounds, grid=None, **others):
    kind = getattr(app.strategies, name)
    return app.run(grid or app.grid(), options, rounds, kind, **SETTINGS[name], **others)


@pytest.mark.parametrize("name", SETTINGS)
def test_the_mathematics_is_flowers_own_across_a_prune(api, name):
    """The reference is the unwrapped strategy, whose nodes zero the channels that we pruned."""
    ours = run(api(), name, EXACT, 5, plugins=[Prune(2)]).states
    alive = {key: tensor != 0 for key, tensor in ours[3].items()}
    assert not alive["0.weight"].all()

    def zero_the_pruned(_, number, model, __):
        for key, tensor in model.state_dict().items() if number > 2 else ():
            tensor.mul_(alive[key])

    stock = run(api(spy=zero_the_pruned), name, None, 5).states
    for number in range(1, 6):
        for key, tensor in stock[number].items():
            expected = tensor.float() * alive[key] if number > 2 else tensor.float()
            torch.testing.assert_close(ours[number][key], expected, rtol=0, atol=2e-5)


def test_fedprox_still_tells_the_nodes_its_mu(api):
    configs = []
    run(api(spy=lambda *given: configs.append(given[3])), "FedProx", {}, 1)
    assert [c.get("proximal-mu", c.get("proximal_mu")) for c in configs] == [0.1] * 3


@pytest.mark.parametrize("name", ["FedAvgM", "FedAdam", "FedYogi", "FedAdagrad"])
def test_an_optimizer_learns_as_well_through_the_codec(name):
    app = MessageApp()
    stock, ours = (run(app, name, options, 12, fraction_evaluate=0) for options in (None, {}))
    losses = [outcome.result.evaluate_metrics_serverapp[12]["loss"] for outcome in (stock, ours)]
    assert losses[1] < 1.2 * losses[0] < score(mlp())["loss"]


def test_fedavgm_without_momentum_is_fedavg(api):
    app = api()
    grids = app.grid(), app.grid()
    plain, idle = app.run(grids[0], {}), app.run(grids[1], {}, kind=app.strategies.FedAvgM)
    assert_same_run(idle, plain, 0)
    assert grids[1].bytes["train"] < 1.01 * grids[0].bytes["train"]


def test_an_optimizer_gets_the_mean_and_its_metrics_function_every_reply(api):
    counts = []

    def count(replies, *_):
        counts.append(len(replies))
        return {"count": len(replies)}

    key = "train_metrics_aggr_fn" if api is MessageApp else "fit_metrics_aggregation_fn"
    outcome = run(api(), "FedAdam", {}, 2, **{key: count})
    assert counts == [3, 3]
    assert outcome.train_metrics[2]["count"] == 3
    assert type(outcome.strategy.strategy) is api.strategies.FedAdam


@pytest.mark.parametrize("has_model", [True, False])
def test_variances_stay_valid_under_an_optimizer(api, has_model):
    app = api(batch_norm_mlp)
    app.has_model = has_model
    states = app.run(app.grid(), {}, 5, app.strategies.FedAdam, eta=0.5).states
    assert all((state["1.running_var"] > 0).all() for state in states.values())


def test_a_checkpoint_holds_momentum_in_the_direction_of_the_updates(api):
    """As those of earlier releases do, though Flower's own points the other way."""
    outcome = run(api(), "FedAvgM", EXACT, 1)
    step = outcome.states[1]["0.weight"] - outcome.states[0]["0.weight"]
    momentum = outcome.strategy.server.run.companions["flower-optimizer/momentum"]["0.weight"]
    torch.testing.assert_close(0.8 * momentum, step)


def test_an_optimizer_leaves_batch_statistics_to_the_mean(api):
    app = api(batch_norm_mlp)
    adam, plain = (run(app, name, EXACT, 1).states[1] for name in ("FedAdam", "FedAvg"))
    assert torch.equal(adam["1.running_var"], plain["1.running_var"])
    assert not torch.equal(adam["1.weight"], plain["1.weight"])


@pytest.mark.parametrize("name", ["FedAvgM", "FedAdam"])
def test_a_resumed_job_ends_as_an_unbroken_one(api, name, tmp_path):
    options = {"fedahp-guard": False}
    unbroken = run(api(), name, options, 6, plugins=[Prune(2)])

    class Crash(Prune):
        name = "crash"

        @hookimpl
        def on_broadcast(self, run):
            if run.round == 4:
                raise KeyboardInterrupt

    trained = []
    app = api(spy=lambda _, number, *__: trained.append(number))
    options |= {"fedahp-checkpoint": str(tmp_path / "checkpoint")}
    grid = app.grid()
    with pytest.raises(KeyboardInterrupt):
        run(app, name, options, 6, grid, plugins=[Crash(2)])
    resumed = run(app, name, options, 6, grid, plugins=[Prune(2)])
    assert trained == sorted([1, 2, 3, 4, 5, 6] * 3)
    assert list(resumed.states) == [4, 5, 6]
    torch.testing.assert_close(resumed.states[6], unbroken.states[6], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["FedAvgM", "FedAdam"])
def test_a_checkpoint_of_format_2_resumes_with_its_moments(api, name, tmp_path):
    """The samples are of this job after round 2, saved by the last release with that format."""

    def small():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(20, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4))

    path = shutil.copy(Path(__file__).with_name("samples") / f"v2-{name}", tmp_path)
    resumed = run(api(small), name, EXACT | {"fedahp-checkpoint": path}, 4).states
    stock = run(api(small), name, None, 4).states
    assert list(resumed) == [3, 4]
    torch.testing.assert_close(resumed[4], stock[4], check_dtype=False, rtol=0, atol=2e-5)


def test_a_finished_job_gives_its_result_again(tmp_path):
    app, options = MessageApp(), {"fedahp-checkpoint": str(tmp_path / "checkpoint")}
    first, grid = app.run(app.grid(), options), app.grid()
    again = app.run(grid, options)
    assert not grid.sent
    torch.testing.assert_close(again.result.arrays.to_torch_state_dict(), first.states[3])


def test_a_subclass_keeps_its_own_steps():
    class Custom(FedAvg):
        def start(self, **arguments):
            self.saved = {}
            return super().start(**arguments)

        def configure_train(self, server_round, arrays, config, grid):
            config["lr"] = 1 / server_round
            return super().configure_train(server_round, arrays, config, grid)

        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            self.saved[server_round] = ArrayRecord(dict(arrays)).to_torch_state_dict()
            metrics["replies"] = len(replies)
            return arrays, metrics

    rates = set()
    app = MessageApp(spy=lambda *given: rates.add(given[3]["lr"]))
    outcome = app.run(app.grid(), EXACT, 2, Custom)
    assert rates == {1, 0.5}
    assert outcome.train_metrics[2]["replies"] == 3
    torch.testing.assert_close(outcome.strategy.saved[2], outcome.states[2])
    assert type(outcome.strategy.strategy) is Custom


def test_a_subclass_can_choose_among_the_results():
    class Choosy(LegacyApp.strategies.FedAdam):
        def aggregate_fit(self, server_round, results, failures):
            larger = [result for result in results if result[1].num_examples > 48]
            return super().aggregate_fit(server_round, larger, failures)

    app = LegacyApp()
    stock, ours = (
        app.run(app.grid(), options, 2, Choosy, **SETTINGS["FedAdam"]) for options in (None, EXACT)
    )
    torch.testing.assert_close(
        ours.states[2], stock.states[2], check_dtype=False, rtol=0, atol=2e-5
    )
