"""Seeded property tests of small tensors that are coded together."""

import pytest
import torch

from fedahp_plugins.codec import batches
from fedahp_plugins.codec.entropy import Reader, Writer
from fedahp_plugins.codec.pool import read_pool, write_pool
from fedahp_plugins.codec.rotated import Rotations, write_rotated
from fedahp_plugins.codec.tensors import Quantised, round_step

SHAPES = [(), (0, 3), (7,), (4, 5), (3, 2, 3, 3), (70, 40), (30, 9, 3, 3), (1,)]


def through_pool(tensors, noises, seed):
    writer = Writer()
    write_pool(writer, tensors, noises, Rotations(seed))
    data = writer.finish()
    return read_pool(Reader(data), [len(t) for t in tensors], Rotations(seed)), len(data)


@pytest.mark.parametrize("noises", [[0.5] * 5, [0.001, 4, 0.1, 1, 0.3], [2, 1, 8, 4, 2]])
def test_each_tensor_has_its_own_noise_which_averages_out_whatever_its_scale(noises):
    torch.manual_seed(0)
    sizes, scales = [10, 300, 64, 500, 20], [1, 100, 1e-2, 1e-12, 1e8]
    tensors = [scale * torch.randn(size) for size, scale in zip(sizes, scales, strict=True)]
    draws = [through_pool(tensors, noises, seed)[0] for seed in range(100)]
    for tensor, noise, decoded in zip(tensors, noises, zip(*draws, strict=True), strict=True):
        errors = (torch.stack(decoded).double() - tensor) / tensor.double().norm()
        assert errors.square().sum(1).mean().item() == pytest.approx(noise, rel=0.35)
        assert errors.mean(0).square().sum() < noise / 16  # rounded block scales leave a little


def test_zeros_stay_zero_and_an_outlier_does_not_swamp_its_tensor():
    torch.manual_seed(0)
    holed, spiked = torch.randn(200) * (torch.rand(200) < 0.5), torch.randn(200)
    spiked[3] = 1e4
    (first, second, third), _ = through_pool([holed, torch.zeros(9), spiked], [0.1] * 3, 0)
    assert torch.equal(first == 0, holed == 0)
    assert not second.any()
    assert third[3].item() == pytest.approx(1e4, rel=0.01)
    assert (third - spiked)[4:].square().mean() < 0.2


def test_together_takes_fewer_bytes():
    torch.manual_seed(0)
    tensors, apart = [torch.randn(64) * 10 ** torch.rand(()) for _ in range(100)], Writer()
    for tensor in tensors:
        write_rotated(apart, tensor, None, 1, Rotations(0))
    assert through_pool(tensors, [1] * 100, 0)[1] < 0.6 * len(apart.finish())


@pytest.mark.parametrize("seed", range(10))
def test_lists_of_tensors_come_back_exactly(seed):
    torch.manual_seed(seed)

    def integers(shape):
        return (torch.randn(shape) * 10 ** (5 * torch.rand(()) - 1)).int()

    def prior(shape):
        guess = integers(shape)
        return batches.Prior(round_step(torch.rand(()).item()), lambda _: guess)

    offsets = [Quantised(round_step(10 ** torch.randn(()).item()), integers(s)) for s in SHAPES]
    priors = [prior(shape) if torch.rand(()) < 0.6 else None for shape in SHAPES]
    dtypes = [torch.float32, torch.int64, torch.complex64, torch.bool] * 2
    values = [integers(shape).to(dtype) for shape, dtype in zip(SHAPES, dtypes, strict=True)]
    writer = Writer()
    batches.write_quantised(writer, offsets, priors)
    batches.write_values(writer, values)
    reader = Reader(writer.finish())
    for read, sent in zip(batches.read_quantised(reader, SHAPES, priors), offsets, strict=True):
        assert read.step == sent.step
        assert torch.equal(read.integers.int(), sent.integers)
    torch.testing.assert_close(batches.read_values(reader, SHAPES, dtypes), values, rtol=0, atol=0)
