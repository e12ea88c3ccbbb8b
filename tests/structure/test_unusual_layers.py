"""Wrappers, late shapes and odd layers cost no more than their own group."""

import pytest
import torch
from torch import nn
from torchvision import models

import fedahp_plugins as ahp
from fedahp_plugins.structure.late import settled
from tests import support
from tests.structure.zoo import Net, Tagged, detector


def pruned(model, *inputs, ratio=0.5):
    server = ahp.Server(model, inputs, ahp.Config(method="fedavg"))
    server.prune(ratio)
    return server.model


@pytest.mark.parametrize("seed", range(4))
def test_a_detector_shrinks(seed):
    torch.manual_seed(seed)  # its boxes' scores nearly tie, so rounding can reorder them
    model, inputs = detector()
    small = pruned(model, *inputs)
    assert small.backbone[0].out_channels == small.backbone[2].out_channels == 8
    assert small.roi_heads.box_head.fc6.out_features == 12
    assert small.eval()(*inputs)[0].keys() == {"boxes", "labels", "scores"}


def spectral():
    def filtered(m, x):
        return torch.fft.irfft(torch.fft.rfft(x) * m.gains, 16)

    return Net(filtered, gains=nn.Parameter(torch.ones(9, dtype=torch.cfloat)))


def sparse_mixer():
    layer = Net(lambda m, x: torch.sparse.mm(m.mix, x.T).T)
    layer.register_buffer("mix", torch.eye(16).flip(0).to_sparse())
    return layer


ODD = {
    "complex": spectral,
    "sparse": sparse_mixer,
    "bilinear": lambda: Net(lambda m, x: m.both(x, x), both=nn.Bilinear(16, 16, 16)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)),
    "bare layer norm": lambda: nn.LayerNorm(16, elementwise_affine=False),
    "through numpy": lambda: Net(
        lambda m, x: x + torch.from_numpy(x.detach().numpy()[:, ::-1] + 0)
    ),
    "projected lstm": lambda: Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(16, 20, proj_size=16)),
}


@pytest.mark.parametrize("name", ODD)
def test_one_odd_layer_leaves_only_its_own_group_whole(name):
    layers = [nn.Linear(8, 12), nn.Linear(12, 16), ODD[name](), nn.Linear(16, 20), nn.Linear(20, 3)]
    small = pruned(nn.Sequential(*layers), support.X)
    assert (small[0].out_features, small[3].out_features) == (6, 10)
    assert small(support.X).shape == (2, 3)


@pytest.mark.filterwarnings("ignore:input's size")
def test_layers_that_take_any_width_do_not_hide_a_concatenation():
    model = Net(
        lambda m, x: m.out(torch.cat([h := m.a(x), m.b(h)], 1)),
        a=nn.Sequential(nn.Conv1d(2, 8, 1), nn.InstanceNorm1d(8), nn.PReLU()),
        b=nn.Sequential(nn.Conv1d(8, 12, 1), nn.GroupNorm(1, 12, affine=False), nn.PReLU()),
        out=nn.Conv1d(20, 3, 1),
    )
    assert pruned(model, torch.randn(2, 2, 9)).out.in_channels == 4 + 6


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda m: torch.compile(m, backend="eager")])
def test_a_wrapped_model_shrinks_and_is_counted(wrap):
    server = support.server(wrap(support.mlp()))
    server.prune(0.5)
    assert server.run.flops.total == 12 * (8 + 3)


def test_double_precision_as_the_default():
    torch.set_default_dtype(torch.float64)
    try:
        small = pruned(support.mlp(norm=True), support.X.double())
    finally:
        torch.set_default_dtype(torch.float32)
    assert (small[0].out_features, small[0].weight.dtype) == (12, torch.float64)


def test_extra_state_need_not_be_in_the_state_dict():
    model = nn.Sequential(Tagged(), support.mlp())
    small = pruned(model, support.X).state_dict()
    ahp.load_state_dict(model, {k: t for k, t in small.items() if torch.is_tensor(t)})
    assert model[1][0].out_features == 12


def test_a_model_that_asks_for_its_version_loads_a_plain_dict():
    source, model = models.mnasnet0_5(num_classes=3), models.mnasnet0_5(num_classes=3)
    ahp.load_state_dict(model, dict(source.state_dict()))
    support.assert_same(model.state_dict(), source.state_dict())


def lazy():
    return nn.Sequential(nn.LazyLinear(24), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(3))


def observed():
    quantization = torch.ao.quantization
    fake = quantization.FakeQuantize.with_args(
        observer=quantization.MovingAveragePerChannelMinMaxObserver,
        qscheme=torch.per_channel_affine,
        ch_axis=1,
    )
    return nn.Sequential(nn.Linear(8, 16), fake(), nn.Linear(16, 24), nn.Linear(24, 3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", [lazy, observed])
def test_shapes_that_come_late_are_settled_and_load_into_a_fresh_model(build):
    model = settled(build(), (support.X,), seed=0)
    assert model.training
    small, fresh = pruned(model, support.X), build()
    assert small[-1].in_features == 12
    ahp.load_state_dict(fresh, small.state_dict())
    torch.testing.assert_close(fresh.eval()(support.X), small.eval()(support.X))
    assert fresh[-1].in_features == 12
