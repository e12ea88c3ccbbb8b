"""What we would weaken is refused, with the reason, before a model is sent."""

import math

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.client import mod as legacy_mods
from flwr.clientapp import mod as mods
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy as legacy
from flwr.server.compat import start_grid
from flwr.serverapp import strategy as current

import fedahp_plugins as ahp
from fedahp_flower import FedAHPStrategy, fedahp_mod
from tests.flower.local import INPUTS, LegacyApp, MessageApp, Prune, batch_norm_mlp, mlp
from tests.flower.private import Central, SecureApp

LOCAL_DP = mods.LocalDpMod(1.0, 1.0, 1.0, 0.1)
SECURE, SERVER_SIDE = legacy_mods.secaggplus_mod, current.DifferentialPrivacyServerSideFixedClipping


def wrap(strategy, options=None):
    return FedAHPStrategy(strategy, mlp(), INPUTS, options or {})


class Logged(current.FedAvg):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


@pytest.mark.parametrize(
    "strategy",
    [
        legacy.DPFedAvgFixed(legacy.FedAvg(), 2, 1.0),
        Logged(SERVER_SIDE(SERVER_SIDE(current.FedAvg(), 1.0, 1.0, 2), 1.0, 1.0, 2)),
    ],
    ids=["deprecated", "twice"],
)
def test_central_privacy_that_we_cannot_keep_is_refused_unless_we_are_off(strategy):
    with pytest.raises(ahp.ConfigError, match=r"cannot work.*differential privacy"):
        wrap(strategy)
    assert wrap(strategy, {"fedahp-method": "off"}).strategy is strategy


def test_privacy_that_we_cannot_see_must_be_named():
    app, config = LegacyApp(), lambda number: {"server-round": number, "clipping_norm": 1.0}
    grid = app.grid()
    with pytest.raises(ahp.ConfigError, match="Say who adds noise"):
        app.run(grid, {}, on_fit_config_fn=config)
    with pytest.raises(ahp.ConfigError, match="FedAvg adds no noise"):
        app.run(grid, {"fedahp-privacy": "central"})
    assert not grid.downloads
    app.run(grid, {"fedahp-privacy": "none"}, 1, on_fit_config_fn=config)
    with pytest.raises(ahp.ConfigError, match="deprecated"):
        wrap(Logged([legacy.DPFedAvgFixed(legacy.FedAvg(), 2, 1.0)]))


def test_a_memory_limit_under_privacy():
    app = MessageApp()
    grid = app.grid()
    grid.nodes[grid.node_id(0)].context.node_config["fedahp-max-parameters"] = 5000
    with pytest.raises(ahp.ModelError, match="all train one model"):
        app.run(grid, {}, kind=Central().kind(MessageApp))
    assert not grid.downloads


def test_an_accountant_would_not_survive_a_restart(tmp_path):
    strategy = SERVER_SIDE(current.FedAvg(), 1.0, 1.0, 2)
    strategy.accountant = object()
    with pytest.raises(ahp.ConfigError, match="forget the privacy"):
        wrap(strategy, {"fedahp-checkpoint": str(tmp_path / "run")})


def test_differential_privacy_around_us():
    grid = MessageApp().grid()
    outer = current.DifferentialPrivacyServerSideFixedClipping(wrap(current.FedAvg()), 1.0, 1.0, 2)
    with pytest.raises(ahp.ConfigError, match="differential privacy"):
        outer.start(grid, ArrayRecord(mlp().state_dict()))
    assert not grid.sent


@pytest.mark.parametrize("side", ["Server", "Client"])
def test_legacy_differential_privacy_around_us(side):
    grid, kind = LegacyApp().grid(), getattr(legacy, f"DifferentialPrivacy{side}SideFixedClipping")
    outer = kind(wrap(legacy.FedAvg()), 1.0, 1.0, 2)
    with pytest.raises(ahp.ConfigError, match="FixedClipping cannot work"):
        start_grid(grid=grid, strategy=outer)
    assert not grid.bytes["train"]


def test_a_legacy_wrapper_that_adds_noise_of_its_own():
    class Noisy(legacy.FedAvg):
        def __init__(self, inner):
            vars(self).update({name: getattr(inner, name) for name in steps}, inner=inner)

        def aggregate_fit(self, *given):
            arrays = parameters_to_ndarrays(self.inner.aggregate_fit(*given)[0])
            return ndarrays_to_parameters([array + 0.1 for array in arrays]), {}

    steps = "initialize_parameters", "evaluate", "configure_fit", "configure_evaluate"
    grid = LegacyApp().grid()
    inner = legacy.FedAvg(on_fit_config_fn=lambda number: {"server-round": number})
    with pytest.raises(ahp.ConfigError, match="without noise"):
        start_grid(grid=grid, strategy=Noisy(wrap(inner)))
    assert not grid.bytes["evaluate"]


@pytest.mark.parametrize(
    ("chain", "central", "reason"),
    [
        ([fedahp_mod, SECURE], None, "secaggplus_mod does not come before"),
        ([fedahp_mod], None, "secaggplus_mod does not come before"),
        ([SECURE], None, "lack our mod"),
        ([SECURE, legacy_mods.fixedclipping_mod, fedahp_mod], "Client", "a privacy mod comes"),
        ([legacy_mods.LocalDpMod(1, 1, 1, 0.1), SECURE, fedahp_mod], None, "a privacy mod comes"),
        ([SECURE, fedahp_mod], "Server", "would clip the mean"),
    ],
)
def test_the_secure_aggregation_workflow(chain, central, reason):
    app = SecureApp()
    grid = app.grid(mods=chain)
    with pytest.raises(ahp.ConfigError, match=reason):
        app.run(grid, {}, kind=central and Central(central).kind(LegacyApp))
    assert not grid.downloads


def test_a_secure_workflow_of_the_users_own_must_be_named(monkeypatch):
    monkeypatch.setattr("fedahp_flower.privacy.in_secure_workflow", lambda: False)
    app = SecureApp()
    for chain, reason in ([fedahp_mod, SECURE], "fedahp-privacy"), ([SECURE, fedahp_mod], "first"):
        grid = app.grid(mods=chain)
        with pytest.raises(ahp.ConfigError, match=reason):
            app.run(grid, {})
        assert not grid.downloads
    outcome = app.run(app.grid(mods=[SECURE, fedahp_mod]), {"fedahp-privacy": "secure"}, 1)
    assert outcome.strategy.server.totals.uploads == 3


def test_secure_does_not_say_who_adds_noise():
    app = SecureApp()
    grid, options = app.grid(mods=[SECURE, fedahp_mod]), {"fedahp-privacy": "secure"}
    with pytest.raises(ahp.ConfigError, match="Say who adds noise"):
        app.run(grid, options, on_fit_config_fn=lambda _: {"clipping_norm": 1.0})
    assert not grid.downloads


def test_the_option_alone_masks_nothing(api):
    app = api()
    grid = app.grid()
    with pytest.raises(ahp.ConfigError, match="secure aggregation"):
        app.run(grid, {"fedahp-privacy": "secure"})
    assert not grid.downloads


@pytest.mark.parametrize(
    ("api", "chain", "reason"),
    [
        (MessageApp, [LOCAL_DP, fedahp_mod], r"LocalDpMod.*our mod first"),
        (MessageApp, [mods.fixedclipping_mod, fedahp_mod], "our mod first"),
        (LegacyApp, [legacy_mods.LocalDpMod(1, 1, 1, 0.1), fedahp_mod], "our mod first"),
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


class Look:
    """What the server learns of each node's update."""

    def __init__(self):
        self.norms = []

    @ahp.hookimpl
    def on_aggregate(self, aggregation):
        for receipt, update in zip(aggregation.receipts, aggregation.updates(), strict=True):
            size = math.hypot(*(delta.norm() for delta in update.deltas.values()))
            self.norms.append((receipt.grad_norm, size))


@pytest.mark.parametrize("method", ["fedahp", "fedahp-u"])
def test_nothing_goes_around_the_noise_of_local_privacy(api, method):
    kind = mods.LocalDpMod if api is MessageApp else legacy_mods.LocalDpMod
    app, plain, noised = api(), Look(), Look()
    options = {"fedahp-method": method}
    app.run(app.grid(), options, 1, plugins=[plain], fraction_evaluate=0)
    grid = app.grid(mods=[fedahp_mod, kind(1.0, 1.0, 1.0, 0.1)])
    app.run(grid, options, 1, plugins=[noised], fraction_evaluate=0)
    assert len(noised.norms) == 3
    for (true_norm, _), (sent_norm, size) in zip(plain.norms, noised.norms, strict=True):
        assert size > 100  # 11,204 weights, each with a standard deviation of 2.25
        if method == "fedahp":
            assert not true_norm
            assert not sent_norm
        else:  # the noised update's own norm stands in for the gradients'
            assert 0 < true_norm < 10
            assert sent_norm > 200


@pytest.mark.parametrize("load", [torch.nn.Module.load_state_dict, ahp.load_state_dict])
def test_local_privacy_goes_on_after_a_prune(api, load):
    kind = mods.LocalDpMod if api is MessageApp else legacy_mods.LocalDpMod
    rounds = []
    app = api(load=load, spy=lambda _, number, *__: rounds.append(number))
    grid = app.grid(mods=[fedahp_mod, kind(5.0, 1e-3, 1.0, 0.1)])
    outcome = app.run(grid, {"fedahp-guard": False}, plugins=[Prune(1)])
    assert outcome.strategy.server.totals.uploads == 9
    assert rounds.count(3) == 3


def test_harmless_mods_work_on_either_side():
    app = MessageApp()
    outcome = app.run(app.grid(mods=[mods.message_size_mod, fedahp_mod, mods.arrays_size_mod]), {})
    assert outcome.train_metrics[3]["fedahp-bytes-up"] > 0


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


def test_a_run_config_in_the_place_of_the_model():
    with pytest.raises(ahp.ModelError, match="run_config=context"):
        FedAHPStrategy(current.FedAvg(), {"fedahp-method": "off"})
