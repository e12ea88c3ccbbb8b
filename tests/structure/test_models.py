"""Any model trains, shrinks where it safely can, and reloads."""

import copy

import pytest
import torch
from torch import nn

import fedahp_plugins as ahp
from fedahp_loop import Federation
from fedahp_plugins.structure.flops import count_flops
from fedahp_plugins.structure.inputs import run as outputs_of
from tests import support
from tests.structure.zoo import ZOO, Net


def train_prune_reload(model, inputs, ratio=0.3, rate=1e-4, **options):
    """Gives the federation, and the reasons for which layers were left whole."""
    losses = []

    def train(client, local):
        optimizer = torch.optim.SGD([p for p in local.parameters() if p.requires_grad], rate)
        for _ in range(2):
            torch.manual_seed(0)  # the same dropout each time, so that losses compare
            optimizer.zero_grad()
            loss = sum((out - 1).square().mean() for out in outputs_of(local, inputs))
            loss.backward()
            nn.utils.clip_grad_norm_(local.parameters(), 1)
            optimizer.step()
            losses.append(loss.item())
        return 4, losses[-1]

    run = Federation(model, inputs, ahp.Config(**options))
    run.round([0], train)
    run.prune(ratio)
    events = run.round([0], train).events
    run.round([0], train)
    assert losses[4] < losses[2]  # as received in rounds 3 and 2
    fresh = copy.deepcopy(model)
    ahp.load_state_dict(fresh, run.finish().state_dict())
    expected = outputs_of(run.model.eval(), inputs)
    torch.testing.assert_close(outputs_of(fresh.eval(), inputs), expected)
    assert [out.shape for out in expected] == [out.shape for out in outputs_of(model, inputs)]
    return run, {e.details["layer"]: e.message for e in events if e.kind == "left-whole"}


@pytest.mark.parametrize("name", ZOO)
def test_the_models_that_users_bring(name):
    model, inputs = ZOO[name]()
    options = {"prune_frozen": True, "rate": 0.1} if "lora" in name else {}
    if name == "resnet50":  # untrained, its loss is so rough that longer steps can raise it
        options["rate"] = 1e-6
    run, _ = train_prune_reload(model, inputs, **options)
    assert run.server.run.flops.total < 0.9 * count_flops(model, inputs).total


def conv(before, after, **options):
    return nn.Conv2d(before, after, 3, padding=1, **options)


def chain(*layers):
    return nn.Sequential(*layers)


def gated(m, x):
    value, gate = m.a(x).chunk(2, 1)
    return m.out(value * gate.sigmoid())


def two_ways(m, x):
    left, right = m.a(x).split(8, 1)
    return m.b(left) + m.c(right)


#: For each: the model, and the output channels of its convolutions after a prune by half.
COUPLED = {
    "residual": (
        lambda: Net(
            lambda m, x: m.out((h := m.a(x)) + m.b(h.relu())),
            a=conv(3, 16),
            b=conv(16, 16),
            out=conv(16, 2),
        ),
        [8, 8, 2],
    ),
    "concat": (
        lambda: Net(
            lambda m, x: m.out(torch.cat([m.a(x), x, m.b(x)], 1)),
            a=conv(3, 16),
            b=conv(3, 8),
            out=conv(27, 2),
        ),
        [8, 4, 2],
    ),
    "chunk": (lambda: Net(gated, a=conv(3, 16), out=conv(8, 2)), [8, 2]),
    "split at a fixed size": (
        lambda: Net(two_ways, a=conv(3, 16), b=conv(8, 2), c=conv(8, 2)),
        [16, 2, 2],
    ),
    "grouped": (lambda: chain(conv(3, 16), conv(16, 32, groups=4), conv(32, 2)), [8, 16, 2]),
    "depthwise": (lambda: chain(conv(3, 16), conv(16, 16, groups=16), conv(16, 2)), [8, 8, 2]),
    "groupnorm": (lambda: chain(conv(3, 20), nn.GroupNorm(4, 20), conv(20, 2)), [8, 2]),
    "tiny": (lambda: chain(conv(3, 1), conv(1, 2), conv(2, 3), conv(3, 2)), [1, 2, 2, 2]),
    "several outputs": (
        lambda: Net(
            lambda m, x: {"h": (h := m.b(m.a(x))), "y": [m.c(h)]},
            a=conv(3, 8),
            b=conv(8, 8),
            c=conv(8, 4),
        ),
        [4, 8, 4],
    ),
}


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_channels_go_together(name):
    build, widths = COUPLED[name]
    run, _ = train_prune_reload(build(), (torch.randn(4, 3, 6, 6),), 0.5)
    assert [m.out_channels for m in run.model.modules() if isinstance(m, nn.Conv2d)] == widths


def test_a_signal_that_is_concatenated_with_its_features():
    model = Net(
        lambda m, x: m.out(torch.cat([m.a(x), x, m.b(x)], 1)),
        a=nn.Conv1d(3, 16, 1),
        b=nn.Conv1d(3, 8, 1),
        out=nn.Conv1d(27, 2, 1),
    )
    run, _ = train_prune_reload(model, (torch.randn(4, 3, 10),), 0.5)
    assert (run.model.a.out_channels, run.model.b.out_channels) == (8, 4)


def test_a_model_in_double_precision_that_casts_its_input():
    model = Net(lambda m, x: m.b(m.a(x.double()).relu()), a=nn.Linear(5, 16), b=nn.Linear(16, 2))
    server = ahp.Server(model.double(), (torch.randn(4, 5),))
    assert server.prune(0.5)
    assert server.model.a.weight.shape == (8, 5)


def test_several_inputs():
    model = Net(
        lambda m, x, y: m.out(m.a(x) * m.b(y)),
        a=nn.Linear(3, 8),
        b=nn.Linear(5, 8),
        out=nn.Linear(8, 1),
    )
    run, _ = train_prune_reload(model, (torch.randn(4, 3), torch.randn(4, 5)), 0.5)
    assert (run.model.a.weight.shape, run.model.b.weight.shape) == ((4, 3), (4, 5))


def test_a_width_written_into_forward_is_left_whole_even_if_the_batch_absorbs_it():
    model = Net(
        lambda m, x: m.fc(m.b(m.a(x)).view(-1, 400)),
        a=conv(3, 8),
        b=conv(8, 16),
        fc=nn.Linear(400, 2),
    )
    run, whole = train_prune_reload(model, (torch.randn(4, 3, 5, 5),), 0.5)
    assert (run.model.a.out_channels, run.model.b.out_channels) == (4, 16)
    assert "b is left whole" in whole["b"]


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_transformer_keeps_its_width_and_loses_heads_and_feed_forward_units(batch_first):
    model = chain(
        nn.Linear(5, 16),
        nn.TransformerEncoderLayer(16, 4, 64, batch_first=batch_first),
        nn.Linear(16, 2),
    )
    run, whole = train_prune_reload(model, (torch.randn(4, 6, 5),), 0.5)
    assert (run.model[0].out_features, run.model[1].linear1.out_features) == (16, 32)
    assert run.model[1].self_attn.num_heads == 2
    assert "0" in whole


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_computed_weights_are_trained_and_left_whole():
    model = chain(nn.utils.weight_norm(nn.Linear(8, 16)), nn.Linear(16, 16), nn.Linear(16, 3))
    run = support.federation(model)
    first = run.round([0], support.train)
    run.prune(0.5)
    assert [run.round([0], support.train) for _ in range(3)][-1].loss < first.loss
    assert (run.model[0].out_features, run.model[1].out_features) == (16, 8)


def test_a_model_that_cannot_be_traced_still_gets_the_codec_and_is_told_why():
    run = Federation(support.mlp(4000), (torch.ones(1, 99),))
    assert not run.prune(0.5)
    report = run.round([0, 1], support.train)
    assert "cannot be traced" in report.events[0].message
    assert report.saving > 4
    assert report.flops is None


@pytest.mark.parametrize(
    ("middle", "width"),
    [
        (nn.ReLU(), 8),
        (nn.GELU(), 8),
        (nn.BatchNorm2d(16), 8),
        (nn.Sigmoid(), 16),
        (nn.GroupNorm(2, 16), 16),
    ],
)
def test_paddable_servers_cut_only_what_zeros_can_stand_for(middle, width):
    model, images = chain(conv(3, 16), middle, conv(16, 2)).eval(), torch.randn(2, 3, 6, 6)
    server = ahp.Server(model, (images,), ahp.Config(method="fedavg"), paddable=True)
    server.prune(0.5)
    assert server.model[0].out_channels == width
    model.load_state_dict(server.padded_state_dict())
    torch.testing.assert_close(model(images), server.model(images))


def test_a_prune_leaves_mode_statistics_and_random_numbers_alone():
    model = chain(*support.mlp(norm=True), nn.Dropout()).train()
    server, random_state = support.server(model), torch.get_rng_state()
    with torch.no_grad():
        assert server.prune(0.5)
    assert all(module.training for module in server.model.modules())
    assert server.model[1].num_batches_tracked == 0
    assert torch.equal(server.model[1].running_var, torch.ones(12))
    assert torch.equal(torch.get_rng_state(), random_state)


def test_an_optimizer_from_before_the_resize_says_to_rebuild_it():
    model = support.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    ahp.load_state_dict(model, support.mlp().state_dict())
    optimizer.step()
    ahp.load_state_dict(model, support.mlp(12).state_dict())
    with pytest.raises(ahp.ModelError, match="Rebuild"):
        optimizer.step()


def test_flops_count_attention_and_lstms_and_name_the_rest():
    lstm = Net(lambda m, x: m.rnn(x)[0].sigmoid(), rnn=nn.LSTM(3, 5, batch_first=True))
    count = count_flops(lstm, (torch.ones(2, 7, 3),))
    assert count.total == 7 * 4 * 5 * (3 + 5)
    assert count.uncounted == ("aten::sigmoid",)
    attention = Net(lambda m, x: nn.functional.scaled_dot_product_attention(x, x, x))
    assert count_flops(attention, (torch.ones(2, 1, 7, 3),)).total == 2 * 7 * 7 * 3


@pytest.mark.parametrize("frozen", [False, True])
def test_flops_of_a_transformer_layer_and_its_modules(frozen):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).requires_grad_(not frozen)
    count = count_flops(layer, (torch.ones(3, 5, 8),))
    attention, dense, norm = 5 * 4 * 8 * 8 + 2 * 5 * 5 * 8, 5 * 8 * 16, 5 * 5 * 8
    assert count.total == attention + 2 * dense + 2 * norm
    parts = [count.by_module[name] for name in ("self_attn", "linear1", "norm2")]
    assert parts == [attention, dense, norm]
    assert layer.training and not layer.linear1._forward_hooks
    assert torch.backends.mha.get_fastpath_enabled()


def test_flops_of_a_module_cover_each_call_and_what_it_calls():
    block = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1, groups=2), nn.BatchNorm1d(4))
    count = count_flops(Net(lambda m, x: m.block(m.block(x)), block=block), (torch.ones(2, 4, 6),))
    convolution, norm = 2 * 6 * 4 * 2 * 3, 2 * 6 * 4 * 2
    assert count.by_module == {"block": convolution + norm, "block.0": convolution, "block.1": norm}
