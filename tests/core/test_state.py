"""Tensors of every awkward kind, through the plain loop with the defaults."""

import copy

import pytest
import torch
from torch import nn

import fedahp_plugins as ahp
from fedahp_loop import Federation
from tests import support
from tests.support import assert_same


def three_rounds(run, train=support.train):
    reports = [run.round([0, 1, 2], train)]
    run.prune(0.25)
    return reports + [run.round([0, 1, 2], train) for _ in range(2)]


def test_counters_masks_and_huge_integers_stay_exact():
    model = support.mlp(norm=True)
    exact = {
        "mask": torch.tensor([True, False, True]),
        "huge": torch.tensor(2**53 + 1),
        "causal": torch.tensor([0.0, -torch.inf]),
        "table": torch.randn(7),
    }
    for name, value in exact.items():
        model.register_buffer(name, value)

    def train(client, local):
        assert_same({name: getattr(local, name) for name in exact}, exact)
        return support.train(client, local)

    run = support.federation(model)
    three_rounds(run, train)
    assert_same({name: getattr(run.model, name) for name in exact}, exact)
    assert_same({"n": run.model[1].num_batches_tracked}, {"n": torch.tensor(9)})


def test_variances_are_accurate_over_nine_orders_of_magnitude():
    variances = torch.logspace(-6, 3, 24)

    def train(client, local):
        local[1].running_var.copy_(variances * (1 + client))
        return 10, 1.0

    run = support.federation(support.mlp(norm=True))
    run.round([0, 2], train)
    torch.testing.assert_close(run.model[1].running_var, 2 * variances, rtol=1e-4, atol=0)


@pytest.mark.parametrize("method", ["fedahp", "fedavg"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_types_are_kept(dtype, method):
    model = support.mlp(norm=True).to(dtype)
    run = Federation(model, (support.X.to(dtype),), ahp.Config(method=method))
    reports = three_rounds(run)
    assert {p.dtype for p in run.model.parameters()} == {dtype}
    assert run.model[0].out_features == 18
    assert reports[-1].loss < reports[0].loss


def test_half_precision_sums_are_kept_in_float32():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    model.weight.data.fill_(1)
    run = Federation(model, (torch.ones(1, 1).bfloat16(),), ahp.Config(method="fedavg"))

    def train(client, local):
        local.weight.data += 2**-7 * (client == 0)  # one client in eight moves by one ulp
        return 1, None

    for _ in range(8):
        run.round(range(8), train)
    assert run.model.weight.item() == 1 + 2**-7


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
        ),
    ],
)
def test_device_and_channels_last_are_kept(device):
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 2, 3))
    model.to(device, memory_format=torch.channels_last)
    images = torch.randn(4, 3, 8, 8, device=device)

    def train(client, local):
        loss = local(images).square().mean()
        loss.backward()
        torch.optim.SGD(local.parameters(), 0.05).step()
        return 4, loss

    run = Federation(model, (images,))
    reports = three_rounds(run, train)
    weight = run.model[0].weight
    assert (len(weight), weight.device.type) == (48, device)
    assert weight.is_contiguous(memory_format=torch.channels_last)
    assert reports[-1].loss < reports[0].loss


def test_a_tied_weight_is_sent_once_updated_once_and_stays_tied():
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50, bias=False))
    model[1].weight = model[0].weight
    run = Federation(model, (torch.tensor([1, 2]),), ahp.Config(method="fedavg"))

    def train(client, local):
        local[0].weight.data += 1
        return 1, None

    report = run.round([0], train)
    assert report.bytes_up < 50 * 16 * 4 + 100
    assert run.model[0].weight is run.model[1].weight
    torch.testing.assert_close(run.model[0].weight, model[0].weight + 1)


@pytest.mark.parametrize("method", ["fedahp", "fedavg"])
def test_frozen_weights_are_exact_and_never_travel(method):
    model = nn.Sequential(
        nn.Linear(8, 2000), nn.Linear(2000, 4), nn.Linear(4, 16), nn.Linear(16, 3)
    )
    model[:2].requires_grad_(False)

    def train(client, local):
        assert_same(local[:2].state_dict(), model[:2].state_dict())
        return support.train(client, local)

    run = support.federation(model, method=method)
    reports = three_rounds(run, train)
    assert_same(run.model[:2].state_dict(), model[:2].state_dict())
    assert not run.model[0].weight.requires_grad
    assert run.model[2].out_features == 12
    assert max(report.bytes_down + report.bytes_up for report in reports) < 4000


def test_zero_constant_empty_and_scalar_parameters_learn():
    model = nn.ParameterDict(
        {
            "zeros": torch.zeros(64, 64),
            "constant": torch.full((64, 64), 3.0),
            "empty": torch.zeros(0, 4),
            "scalar": torch.tensor(0.5),
        }
    )
    targets = {name: torch.randn_like(weight) for name, weight in model.items()}

    def train(client, local):
        for name, weight in local.items():
            weight.data.lerp_(targets[name], 0.3)
        return 1, 1.0 + client

    run = Federation(model, ())
    for _ in range(15):
        run.round(range(4), train)
    for name, target in targets.items():
        error, start = run.model[name] - target, model[name] - target
        assert error.norm() <= 0.15 * start.norm()


def test_one_outlier_does_not_erase_the_rest():
    model = nn.Linear(64, 64, bias=False)
    model.weight.data[0, 0] *= 1e4
    change = 0.01 * torch.randn(64, 64)
    change[5, 5] = 100

    def train(client, local):
        local.weight.data += change
        return 1, None

    run = Federation(model, (torch.ones(1, 64),))
    run.round(range(8), train)
    error = (run.model.weight - model.weight - change).detach()
    error[0, 0] = error[5, 5] = 0
    assert error.square().mean().sqrt() < 0.01
    assert run.model.weight[5, 5].item() == pytest.approx(100, rel=0.01)


def test_untouched_embedding_rows_are_unchanged_and_nearly_free():
    model = nn.Embedding(20_000, 32)

    def train(client, local):
        local.weight.data[100:110] += torch.randn(10, 32)
        return 1, 1.0 + client

    run = Federation(model, (torch.tensor([1]),))
    reports = [run.round([0, 1], train) for _ in range(3)]
    changed = (run.model.weight != model.weight).any(1).nonzero().flatten().tolist()
    assert changed == list(range(100, 110))
    assert reports[-1].bytes_up + reports[-1].bytes_down < 2000


def test_local_keys_are_never_sent_or_touched_and_follow_a_prune():
    model = nn.Sequential(
        *support.mlp(norm=True)[:3], nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 3)
    )
    run, counters = support.federation(model, local_keys="1.*"), []

    def train(client, local):
        counters.append(int(local[1].num_batches_tracked))
        return support.train(client, local, steps=1 + client)

    three_rounds(run, train)
    assert counters[-3:] == [2, 4, 6]
    assert_same(run.model[1].state_dict(), nn.BatchNorm1d(18).state_dict())
    assert (run.model[0].out_features, run.model[3].out_features) == (18, 12)
    run.server.begin_round(["new"])
    assert not any(key.startswith("1.") for key in ahp.Client().receive(run.server.send("new")))


def test_a_local_key_that_matches_nothing_is_refused():
    with pytest.raises(ahp.ModelError, match="matches no key"):
        support.server(local_keys="bn*")


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module."])
def test_a_wrappers_prefix_is_named(prefix):
    server, client = support.server(), ahp.Client()
    server.begin_round([0])
    state = client.receive(server.send(0))
    wrapped = {prefix + key: value for key, value in state.items()}
    with pytest.raises(ahp.ModelError, match=prefix):
        client.send(wrapped, num_examples=1)
    with pytest.raises(ahp.ModelError, match=prefix):
        ahp.load_state_dict(support.mlp(), wrapped)
    with pytest.raises(ahp.ModelError, match=prefix):
        ahp.load_state_dict(nn.ModuleDict({prefix[:-1]: support.mlp()}), state)


def test_the_users_model_is_not_changed():
    model = support.mlp(norm=True)
    before = copy.deepcopy(model.state_dict())
    three_rounds(support.federation(model))
    assert_same(model.state_dict(), before)
