"""Seeded property tests of the codec's arithmetic."""

import numpy as np
import pytest
import torch
from torch import nn

from fedahp_plugins.codec import tensors
from fedahp_plugins.codec.entropy import Reader, Sparse, Writer
from fedahp_plugins.codec.grid import offset_on_grid, round_origins
from fedahp_plugins.codec.packing import DTYPES, pack, unpack
from fedahp_plugins.codec.rotated import Rotations, read_rotated, write_rotated
from fedahp_plugins.structure.modules import layout_of


@pytest.mark.parametrize("seed", range(30))
def test_whatever_is_written_reads_back(seed):
    rng = np.random.default_rng(seed)
    writer, arrays = Writer(hurry=seed % 2), []
    for _ in range(6):
        size = int(rng.choice([0, 1, 2, 100, 5000, 40_000]))
        reach = int(rng.choice([1, 3, 127, 128, 40_000, 2**31 - 1]))
        array = rng.integers(-reach, reach + 1, size) * (
            rng.random(size) < rng.choice([0, 0.01, 0.6, 1])
        )
        arrays.append((array, int(rng.integers(2 ** int(rng.integers(1, 40))))))
        writer.integers(array)
        writer.number(arrays[-1][1])
        writer.raw(array.astype(np.float32), compress=seed % 3 > 0)
    reader = Reader(writer.finish())
    for array, number in arrays:
        assert np.array_equal(reader.integers(len(array)), array)
        assert reader.number() == number
        assert np.array_equal(reader.raw(len(array), np.dtype("f4")), array.astype(np.float32))


@pytest.mark.parametrize("seed", range(20))
def test_long_lists_of_changes_read_back_with_or_without_their_base(seed):
    rng = np.random.default_rng(seed)
    size, reach = int(rng.choice([30_000, 400_000])), int(rng.choice([1, 2, 200, 2**31 - 1]))
    array = rng.integers(-reach, reach + 1, size) * (rng.random(size) < rng.choice([0.05, 0.45]))
    for start in 0, *rng.integers(size, size=4):
        array[start : start + rng.choice([254, 255, 256, 510, 3000])] = 0
    base = rng.integers(-2, 3, size) * (seed % 4 > 1) if seed % 4 else None
    writer = Writer()
    writer.integers(array, base)
    writer.number(seed)
    reader = Reader(writer.finish())
    assert np.array_equal(reader.integers(size, base), array)
    assert reader.number() == seed


@pytest.mark.parametrize("size", [8000, 800_000])
def test_changes_that_lead_back_to_zero_need_no_signs(size):
    rng = np.random.default_rng(0)
    base = rng.choice([-1, 1], size)
    change = -base * (rng.random(size) < 0.1)
    plain, based = Writer(), Writer()
    plain.integers(change)
    based.integers(change, base)
    saved = 8 * (len(plain.finish()) - len(based.finish()))
    assert saved == pytest.approx(np.count_nonzero(change), abs=64)


def test_gaps_reach_across_the_largest_tensors():
    writer = Writer()
    writer.sparse(Sparse(2**31, np.array([5, 2**31 - 1]), np.array([-1, 7])))
    assert Reader(writer.finish()).sparse(2**31).positions.tolist() == [5, 2**31 - 1]


@pytest.mark.parametrize("share", [0.001, 0.02, 0.3])
def test_sparse_signs_cost_their_entropy(share):
    rng = np.random.default_rng(0)
    array = rng.choice([0, 1, -1], 500_000, p=[1 - share, share / 2, share / 2])
    found = np.count_nonzero(array) / len(array)
    bits = len(array) * (found - found * np.log2(found) - (1 - found) * np.log2(1 - found))
    writer = Writer()
    writer.integers(array)
    assert 8 * len(writer.finish()) < 1.02 * bits + 100


@pytest.mark.parametrize("dtype", DTYPES.values())
@pytest.mark.parametrize("shape", [(), (0, 3), (4, 5)])
def test_tensors_of_every_type_are_stored_exactly(dtype, shape):
    tensor = (50 * torch.rand(shape)).to(dtype)
    torch.testing.assert_close(unpack(pack({1: [tensor]}))[1][0], tensor, rtol=0, atol=0)


def through_rotation(delta, noise, seed, mask=None):
    writer = Writer()
    write_rotated(writer, delta, mask, noise, Rotations(seed))
    data = writer.finish()
    return read_rotated(Reader(data), tuple(delta.shape), mask, Rotations(seed)), len(data)


@pytest.mark.parametrize("noise", [0.01, 0.5, 4, 12])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e10])
def test_uploads_have_the_noise_that_was_asked_for(noise, scale):
    delta = torch.randn(200, 300) * torch.rand(200, 1)
    decoded, _ = through_rotation(delta * scale, noise, 0)
    error = (decoded / scale - delta).square().sum() / delta.square().sum()
    assert error.item() == pytest.approx(noise, rel=0.25)


@pytest.mark.parametrize("shape", [(), (1,), (10,), (20, 5, 3, 3), (64, 80)])
def test_upload_noise_averages_out(shape):
    delta = torch.randn(shape) ** 3
    mean = torch.stack([through_rotation(delta, 2, seed)[0] for seed in range(200)]).mean(0)
    assert (mean - delta).norm() <= 0.22 * delta.norm()  # one alone is off by 1.4


def test_masked_places_are_zero_and_free():
    delta, mask = torch.randn(200, 300), torch.rand(200, 300) < 0.5
    decoded, length = through_rotation(delta, 0.1, 0, mask)
    assert not decoded[~mask].any()
    assert (decoded - delta)[mask].square().mean() < 0.13
    assert length < 0.52 * through_rotation(delta, 0.1, 0)[1]


@pytest.mark.parametrize("seed", range(10))
def test_the_grid_stays_within_a_step_of_a_wandering_weight(seed):
    torch.manual_seed(seed)
    change, offset = torch.zeros(50, 7, 3), tensors.Quantised(0.0, torch.zeros(50, 7, 3).char())
    for _ in range(20):
        change = change + torch.randn_like(change) * 10 ** (4 * torch.rand(()) - 4)
        offset = offset_on_grid(change, offset, 10.0 ** -(seed % 4))
        assert (offset.values() - change).abs().max() <= (0.61 if seed % 4 else 1) * offset.step
        writer = Writer()
        tensors.write_quantised(writer, offset)
        assert torch.equal(
            tensors.read_quantised(Reader(writer.finish()), (50, 7, 3)).values(), offset.values()
        )


@pytest.mark.parametrize("seed", range(4))
def test_a_coarse_grid_goes_as_far_as_the_change(seed):
    torch.manual_seed(seed)
    change = torch.randn(60, 60) * torch.rand(60, 1)
    offset = offset_on_grid(change, tensors.Quantised(0.0, torch.zeros(60, 60).char()), 1.8)
    assert (offset.values() * change).sum() / change.square().sum() == pytest.approx(1, abs=0.02)


def test_large_independent_draws_travel_as_signs_but_an_orthogonal_matrix_does_not():
    model = nn.Linear(400, 400)
    origin = round_origins(layout_of(model), model.state_dict())["weight"].float()
    assert torch.equal(origin.sign(), model.weight.sign())
    assert origin.abs().unique().tolist() == pytest.approx([model.weight.std().item()], rel=0.03)
    nn.init.orthogonal_(model.weight)
    origin = round_origins(layout_of(model), model.state_dict())["weight"].float()
    assert torch.linalg.svdvals(origin).min() > 0.6


def test_a_small_learned_layer_is_rounded_more_finely_than_a_large_one():
    model = nn.Sequential(nn.Linear(50, 50), nn.Linear(500, 500))
    for layer in model:
        layer.weight.data = layer.weight.data**3
    origins = round_origins(layout_of(model), model.state_dict())
    small, large = (
        float((origins[f"{n}.weight"] - layer.weight.data).norm() / layer.weight.data.norm())
        for n, layer in enumerate(model)
    )
    assert small < 0.004 < 0.01 < large < 0.03


def test_a_large_learned_kernel_is_rounded_more_coarsely_than_a_matrix():
    def error(layer):
        weight = layer.weight.data = layer.weight.data**3
        origin = round_origins(layout_of(layer), layer.state_dict())["weight"]
        return (origin - weight).norm() / weight.norm()

    assert error(nn.Linear(4608, 512)) < 0.02 < 0.03 < error(nn.Conv2d(512, 512, 3)) < 0.04


def test_a_random_start_is_rounded_coarsely_and_a_learned_one_finely():
    def error(model):
        origin = round_origins(layout_of(model), model.state_dict())["weight"]
        return ((origin - model.weight).norm(dim=1) / model.weight.norm(dim=1)).max()

    model = nn.Linear(300, 100)
    assert 0.1 < error(model) < 0.3
    model.weight.data += 0.01 * torch.randn(100, 1) * torch.randn(1, 300)
    model.weight.data[0] /= 100
    assert error(model) < 0.03


def test_a_small_learned_layer_under_a_fresh_head_keeps_its_precision():
    model = nn.Sequential(nn.Linear(25, 20), nn.Linear(20, 500))
    model[0].weight.data += 0.1 * torch.randn(20, 1) * torch.randn(1, 25)
    origin = round_origins(layout_of(model), model.state_dict())["0.weight"]
    assert (origin - model[0].weight).norm() < 0.03 * origin.norm()
