"""What we would weaken is refused, with the reason, before a model is sent."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Context, RecordDict
from flwr.client import mod as legacy_mods
from flwr.clientapp import mod as mods
from flwr.common import parameters_to_ndarrays
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.compat import start_grid
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import strategy as current

import fedahp_plugins as ahp
from fedahp_flower import FedAHPStrategy, fedahp_mod
from tests.flower.local import INPUTS, LegacyApp, LocalGrid, MessageApp, batch_norm_mlp, mlp

LOCAL_DP = mods.LocalDpMod(1.0, 1.0, 1.0, 0.1)


def wrap(strategy, options=None):
    return FedAHPStrategy(strategy, mlp(), INPUTS, options or {})


def first_arrays(replies):
    return replies[0].content["arrays"].to_numpy_ndarrays()


class OwnRule(current.FedAvg):
    def aggregate_train(self, server_round, replies):
        return ArrayRecord(first_arrays(replies)), None


class Screening(legacy.FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        small = [r for r in results if parameters_to_ndarrays(r[1].parameters)[0].max() < 9]
        return super().aggregate_fit(server_round, small, failures)


class Noisy(current.FedAvg):
    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        arrays["0.bias"] = Array(np.ones(128, np.float32))
        return arrays, metrics


@pytest.mark.parametrize(
    ("strategy", "reason"),
    [
        *(
            (getattr(module, name)(), "whole update")
            for module in (current, legacy)
            for name in ("FedMedian", "FedTrimmedAvg", "Krum", "Bulyan")
        ),
        (current.QFedAvg(0.1), "whole update"),
        (legacy.QFedAvg(), "whole update"),
        *(
            (getattr(module, name)(module.FedAvg(), 1.0, 1.0, 2), "differential privacy")
            for module in (current, legacy)
            for name in (
                "DifferentialPrivacyServerSideFixedClipping",
                "DifferentialPrivacyClientSideFixedClipping",
            )
        ),
        (OwnRule(), "a rule of its own"),
        (Screening(), "whole update"),
        (Noisy(), "changes the weights"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_strategy_is_refused_unless_we_are_off(strategy, reason):
    with pytest.raises(ahp.ConfigError, match=f"{type(strategy).__name__} cannot work.*{reason}"):
        wrap(strategy)
    assert wrap(strategy, {"fedahp-method": "off"}).strategy is strategy


def test_differential_privacy_around_us():
    grid = MessageApp().grid()
    outer = current.DifferentialPrivacyServerSideFixedClipping(wrap(current.FedAvg()), 1.0, 1.0, 2)
    with pytest.raises(ahp.ConfigError, match="differential privacy"):
        outer.start(grid, ArrayRecord(mlp().state_dict()))
    assert not grid.sent


def test_legacy_differential_privacy_around_us():
    grid = LegacyApp().grid()
    outer = legacy.DifferentialPrivacyServerSideFixedClipping(wrap(legacy.FedAvg()), 1.0, 1.0, 2)
    with pytest.raises(ahp.ConfigError, match="FixedClipping cannot work"):
        start_grid(grid=grid, strategy=outer)
    assert not grid.bytes["train"]


def test_the_secure_aggregation_workflow():
    grid = LegacyApp().grid()
    context = LegacyContext(
        Context(1, 1, {}, RecordDict(), {}), ServerConfig(), wrap(legacy.FedAvg())
    )
    with pytest.raises(ahp.ConfigError, match="SecAggPlusWorkflow cannot work"):
        DefaultWorkflow(SecAggPlusWorkflow(3, 2))(grid, context)
    assert not grid.bytes["train"]


@pytest.mark.parametrize(
    ("api", "chain", "reason"),
    [
        (MessageApp, [fedahp_mod, LOCAL_DP], "LocalDpMod cannot work.*differential privacy"),
        (MessageApp, [LOCAL_DP, fedahp_mod], "LocalDpMod"),
        (MessageApp, [fedahp_mod, mods.fixedclipping_mod], "differential privacy"),
        (LegacyApp, [fedahp_mod, legacy_mods.LocalDpMod(1, 1, 1, 0.1)], "differential privacy"),
        (LegacyApp, [fedahp_mod, legacy_mods.secaggplus_mod], "secure aggregation"),
        (LegacyApp, [legacy_mods.secaggplus_mod, fedahp_mod], "our mod first"),
        (MessageApp, [], "lack our mod"),
        (LegacyApp, [], "lack our mod"),
    ],
)
def test_a_mod_is_refused(api, chain, reason):
    app = api()
    grid = app.grid(mods=chain)
    with pytest.raises(ahp.ConfigError, match=reason):
        app.run(grid, {})
    assert not grid.downloads


def test_one_node_with_a_privacy_mod_is_enough():
    app = MessageApp()
    grid = LocalGrid([app.client([fedahp_mod]), app.client([fedahp_mod, LOCAL_DP])])
    with pytest.raises(ahp.ConfigError, match="LocalDpMod"):
        app.run(grid, {})
    assert not grid.downloads


def test_harmless_mods_work_on_either_side():
    app = MessageApp()
    outcome = app.run(app.grid(mods=[mods.message_size_mod, fedahp_mod, mods.arrays_size_mod]), {})
    assert outcome.train_metrics[3]["fedahp-bytes-up"] > 0


class HiddenRead(current.FedAvg):
    def aggregate_train(self, server_round, replies):
        first_arrays(replies)
        return super().aggregate_train(server_round, replies)


class HiddenChange(current.FedAvg):
    def aggregate_train(self, server_round, replies):
        outcome = super().aggregate_train(server_round, replies)
        outcome[0].update({"0.bias": Array(np.ones(128, np.float32))})
        return outcome


class Reweighting(current.FedAvg):
    def aggregate_train(self, server_round, replies):
        replies[0].content["metrics"]["num-examples"] = 1
        return super().aggregate_train(server_round, replies)


class Personal(current.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        arrays["0.bias"] = Array(np.ones(128, np.float32))
        return super().configure_train(server_round, arrays, config, grid)


@pytest.mark.parametrize(
    ("kind", "error", "reason"),
    [
        (HiddenRead, TypeError, "whole update"),
        (HiddenChange, ahp.ConfigError, "changes the weights after"),
        (Reweighting, ahp.ConfigError, "how much each update counts"),
        (Personal, ahp.ConfigError, "other arrays than the global model"),
    ],
)
def test_what_the_source_does_not_show_stops_the_first_round(kind, error, reason):
    app = MessageApp()
    with pytest.raises(error, match=reason):
        app.run(app.grid(), {}, 1, kind)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"fedahp-rho-maks": 0.1}, "rho_max"),
        ({"fedahp.method": "fedavg"}, "fedahp-method"),
        ({"fedahp-bounds": "current"}, "second exchange"),
        ({"fedahp-greeting-timeout": 0}, "above 0"),
    ],
)
def test_a_wrong_option(options, reason):
    with pytest.raises(ahp.ConfigError, match=reason):
        wrap(current.FedAvg(), options)


def test_initial_arrays_of_another_model(api):
    app = api()
    with pytest.raises(ahp.ModelError, match="the model that they are from"):
        app.run(app.grid(), {}, start=batch_norm_mlp().state_dict())
