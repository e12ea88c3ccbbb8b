"""Seeded property tests of the codec's arithmetic."""

import pytest
import torch

from fedahp_plugins.codec.batches import read_quantised, write_quantised
from fedahp_plugins.codec.entropy import Reader, Writer
from fedahp_plugins.codec.grid import round_to_grid
from fedahp_plugins.codec.packing import DTYPES, pack, unpack
from fedahp_plugins.codec.rotated import Rotations, read_rotated, write_rotated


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
    change, offset = torch.zeros(50, 7, 3), None
    for _ in range(20):
        change = change + torch.randn_like(change) * 10 ** (4 * torch.rand(()) - 4)
        offset = round_to_grid(change, offset, 10.0 ** -(seed % 4) * change.std().item())
        stretch = 0 if seed % 4 else 0.25  # only a coarse grid has anything to make up for
        assert (offset.values() - change).abs().max() <= (0.61 + stretch) * offset.step
        writer = Writer()
        write_quantised(writer, [offset])
        assert torch.equal(
            read_quantised(Reader(writer.finish()), [(50, 7, 3)])[0].values(), offset.values()
        )
