"""Awkward tensors and layers through Flower, with the defaults and a prune."""

import pytest
import torch
from flwr.app import ArrayRecord
from torch import nn

import fedahp_plugins as ahp
from fedahp_flower import FedAHPStrategy, fedahp_mod
from tests.flower.local import (
    INPUTS,
    MessageApp,
    Prune,
    batch_norm_mlp,
    data,
    loaded,
    mlp,
    score,
)

LOADERS = pytest.mark.parametrize(
    "load", [nn.Module.load_state_dict, ahp.load_state_dict], ids=["padded", "compact"]
)


def train_prune_reload(app, flower_log):
    """The final arrays load into the app's own class, and give the server's outputs."""
    outcome = app.run(app.grid(2), {"fedahp-guard": False}, 4, plugins=[Prune(1)])
    assert "left out" not in flower_log()
    compact, final = outcome.strategy.model, loaded(app.make_model, outcome.states[4])
    torch.testing.assert_close(final.eval()(data(0)[0]), compact.eval()(data(0)[0]))
    assert score(final, 0)["loss"] < score(app.make_model(), 0)["loss"]
    return outcome


class Apply(nn.Module):
    def __init__(self, forward, *layers):
        super().__init__()
        self._forward, self.layers = forward, nn.ModuleList(layers)

    def forward(self, x):
        return self._forward(x, *self.layers)


def in_own_type(x, net):
    return net(x.to(net[0].weight.dtype)).float()


def test_counters_masks_and_huge_integers_stay_exact(api, flower_log):
    exact = {"mask": torch.tensor([True, False]), "huge": torch.tensor(2**53 + 1)}

    def make():
        model = batch_norm_mlp()
        for name, value in exact.items():
            model.register_buffer(name, value.clone())
        return model

    seen = []
    app = api(make, spy=lambda _, __, model, ___: seen.append(model.state_dict()))
    final = train_prune_reload(app, flower_log).states[4]
    for state in *seen, final:
        torch.testing.assert_close({name: state[name] for name in exact}, exact, rtol=0, atol=0)
    counter = final["1.num_batches_tracked"]
    assert (counter.shape, counter.dtype) == ((), torch.int64)


@pytest.mark.parametrize("name", ["FedAvg", "FedAdam"])
def test_variances_are_accurate_over_nine_orders_of_magnitude(name):
    variances = torch.logspace(-6, 3, 128)

    def measure(_, __, model, ___):
        model[1].momentum = 0.0
        model[1].running_var.copy_(variances)

    app = MessageApp(batch_norm_mlp, spy=measure)
    final = app.run(app.grid(2), {}, 2, getattr(app.strategies, name)).states[2]
    torch.testing.assert_close(final["1.running_var"], variances, rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_types_are_kept(api, dtype, flower_log):
    app = api(lambda: Apply(in_own_type, mlp().to(dtype)))
    outcome = train_prune_reload(app, flower_log)
    assert {tensor.dtype for tensor in outcome.states[4].values()} == {dtype}
    assert outcome.strategy.model.layers[0][0].out_features == 96


def test_bfloat16_rides_in_an_apps_float32_arrays(flower_log):
    def make():
        return Apply(in_own_type, mlp().bfloat16())

    def widen(_, state, *__):
        state.update({name: tensor.float() for name, tensor in state.items()})

    def as_the_app_sends():
        model = make()
        model.register_state_dict_post_hook(widen)  # Flower's records have no bfloat16
        return model

    app = MessageApp(as_the_app_sends)
    strategy = FedAHPStrategy(app.strategies.FedAvg(), make(), INPUTS, {})
    result = strategy.start(app.grid(2), ArrayRecord(as_the_app_sends().state_dict()), 3)
    assert "left out" not in flower_log()
    assert {p.dtype for p in strategy.model.parameters()} == {torch.bfloat16}
    final = loaded(make, result.arrays.to_torch_state_dict())
    assert score(final)["loss"] == score(strategy.model)["loss"] < score(make())["loss"]


@LOADERS
def test_a_frozen_backbone_is_exact_and_sent_once(load, flower_log):
    def make():
        model = nn.Sequential(*mlp()[:4], nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 4))
        model[:4].requires_grad_(False)
        return model

    seen = []
    app = MessageApp(make, load, lambda _, __, model, ___: seen.append(model))
    outcome = train_prune_reload(app, flower_log)
    for model in *seen, outcome.strategy.model:
        torch.testing.assert_close(model[:4].state_dict(), make()[:4].state_dict(), rtol=0, atol=0)
        assert not model[0].weight.requires_grad
    assert outcome.strategy.model[4].out_features == 6
    down = [outcome.train_metrics[number]["fedahp-bytes-down"] for number in (1, 4)]
    assert down[1] < down[0] / 10


def test_zero_empty_and_scalar_parameters(api, flower_log):
    def make():
        model = Apply(lambda x, net: net(x) * net.scale, mlp())
        model.layers[0].scale = nn.Parameter(torch.tensor(1.0))
        model.empty = nn.Parameter(torch.zeros(0, 4))
        nn.init.zeros_(model.layers[0][4].weight)
        return model

    final = train_prune_reload(api(make), flower_log).states[4]
    assert (final["layers.0.scale"].shape, final["empty"].shape) == ((), (0, 4))
    assert final["layers.0.scale"] != 1
    assert final["layers.0.4.weight"].any()


def test_a_wrappers_prefix_on_the_nodes_is_named():
    def prefix(message, context, call_next):
        reply = call_next(message, context)
        arrays = {f"_orig_mod.{name}": array for name, array in reply.content["arrays"].items()}
        reply.content["arrays"] = ArrayRecord(arrays)
        return reply

    app = MessageApp()
    with pytest.raises(ahp.FedAHPError, match=r"'_orig_mod\.' on one side only"):
        app.run(app.grid(2, [fedahp_mod, prefix]), {}, 1, fraction_evaluate=0.0)


def conv(before, after, **options):
    return nn.Conv1d(before, after, 3, padding=1, **options)


def residual(x, a, b, out):
    return out((h := a(x)) + b(h.relu()))


def concatenating(x, a, b, out):
    return out(torch.cat([a(x), b(x)], 1))


def fixed_view(x, a, b, out):
    return out(b(a(x).relu()).view(-1, 40))[..., None]


def attention(x, embed, block, out):
    return out(block(embed(x).mT).mT)


def encoder():
    return nn.TransformerEncoderLayer(8, 2, 32, dropout=0, batch_first=True)


#: For each: a model from (batch, 4, 5), and the widths of its layers after a prune by a quarter.
STRUCTURES = {
    "residual": (lambda: Apply(residual, conv(4, 16), conv(16, 16), conv(16, 4)), [12, 12, 4]),
    "concatenating": (
        lambda: Apply(concatenating, conv(4, 16), conv(4, 8), conv(24, 4)),
        [12, 6, 4],
    ),
    "depthwise": (
        lambda: nn.Sequential(conv(4, 16), conv(16, 16, groups=16), conv(16, 4)),
        [12, 12, 4],
    ),
    "tiny": (lambda: nn.Sequential(conv(4, 1), conv(1, 2), conv(2, 4)), [1, 2, 4]),
    "fixed view": (
        lambda: Apply(fixed_view, conv(4, 16), conv(16, 8), nn.Linear(40, 4)),
        [12, 8, 4],
    ),
    "attention": (lambda: Apply(attention, conv(4, 8), encoder(), conv(8, 4)), [8, 8, 24, 8, 4]),
}


@LOADERS
@pytest.mark.parametrize("name", STRUCTURES)
def test_coupled_channels_go_together_and_the_rest_is_left_whole(name, load, flower_log):
    build, widths = STRUCTURES[name]

    def make():
        torch.manual_seed(0)
        return Apply(lambda x, net: net(x.view(-1, 4, 5))[..., 0], build())

    model = train_prune_reload(MessageApp(make, load), flower_log).strategy.model
    assert [
        len(m.weight) for m in model.modules() if isinstance(m, nn.Conv1d | nn.Linear)
    ] == widths
    if name == "fixed view":
        assert "is left whole" in flower_log()
