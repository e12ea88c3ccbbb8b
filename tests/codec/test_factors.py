"""Low-rank factors: they fit what has low rank, leave noise alone, and travel without loss."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fedahp_plugins import MessageError
from fedahp_plugins.codec.factoring import refit
from fedahp_plugins.codec.factors import MAX_RANK, Factors, pack_factors, unpack_factors
from fedahp_plugins.codec.layout import Layout, Slot


def low_rank(shape, rank):
    matrix = torch.randn(shape[0], rank) @ torch.randn(rank, int(np.prod(shape[1:])))
    return matrix.view(shape) / rank**0.5


def values(factors, shape):
    return factors.add_to(torch.zeros(shape))


def travelled(factors, shape, held=None):
    """What the reader gets, and in how many bytes."""
    layout, known = Layout([Slot("w", shape, torch.float32, "trained")]), held and {"w": held}
    data = pack_factors(layout, {"w": factors}, known or {})
    return unpack_factors(data, layout, known or {})["w"], len(data)


@pytest.mark.parametrize("seed", range(12))
def test_factors_follow_a_changing_tensor_and_arrive_exactly(seed):
    torch.manual_seed(seed)
    shape = [(96, 200), (300, 40), (64, 20, 3, 3)][seed % 3]
    scale, held = 10.0 ** (3 * (seed % 5) - 9), None
    change = low_rank(shape, 3)
    for number in range(5):
        change = change * [1.3, 4, -1, 0.2][(seed + number) % 4] + 0.3 * low_rank(shape, 1)
        factors = refit(change * scale, held, 0.3 * scale * float(change.std()), number)
        assert (values(factors, shape) / scale - change).norm() < 0.3 * change.norm()
        for known in held, None:
            arrived, _ = travelled(factors, shape, known)
            assert torch.equal(values(arrived, shape), values(factors, shape))
        held = factors


def test_a_change_of_low_rank_takes_a_fraction_of_a_bit_and_its_growth_next_to_nothing():
    torch.manual_seed(0)
    change = low_rank(shape := (256, 784), 4)
    first = refit(change.clone(), None, 1.0, 0)
    settled = refit(change.clone(), first, 1.0, 1)
    grown = refit(1.05 * change, settled, 1.05, 2)
    assert len(grown) == 4
    whole = travelled(grown, shape)[1]
    assert 8 * whole < 0.15 * change.numel()
    assert travelled(grown, shape, settled)[1] < whole / 10


@pytest.mark.parametrize("shape", [(128, 128), (16, 4000), (3000, 24)])
def test_noise_gets_no_factors_however_fine_the_step(shape):
    torch.manual_seed(0)
    assert refit(torch.randn(shape), None, 1e-3, 0) is None


def test_rows_and_columns_that_never_moved_stay_zero():
    torch.manual_seed(0)
    change = low_rank((100, 120), 5)
    change[::3] = change[:, ::4] = 0
    factors = refit(change.clone(), refit(0.7 * change, None, 0.2, 0), 0.2, 1)
    assert not values(factors, change.shape)[change == 0].any()


def test_the_sum_does_not_depend_on_the_order_of_adding():
    torch.manual_seed(0)
    change = low_rank(shape := (200, 300), 2) * 300 + low_rank(shape, 5)
    factors = refit(change, refit(change.clone(), None, 0.5, 0), 0.5, 1)
    backwards = Factors(factors.scales[::-1], factors.left.flip(0), factors.right.flip(0))
    assert len(factors) > 2
    sums = (own.add_to(torch.zeros(shape, dtype=torch.float64)) for own in (factors, backwards))
    assert torch.equal(*sums)


def test_factors_follow_a_prune_and_its_undoing():
    torch.manual_seed(0)
    whole = Slot("w", (40, 30, 3, 3), torch.float32, "trained")
    cut = replace(whole, kept={0: np.arange(40) % 3 > 0, 1: np.arange(30) % 2 > 0})
    factors = refit(low_rank(whole.shape, 3), None, 0.3, 0)
    narrow, expected = factors.move(whole, cut), whole.move(values(factors, whole.shape), cut)
    assert torch.equal(values(narrow, cut.shape), expected)
    assert torch.equal(values(narrow.move(cut, whole), whole.shape), cut.move(expected, whole))


@pytest.mark.parametrize(
    "scales", [[1.0] * (MAX_RANK + 1), [2.0**-60, 2.0**60], [0.0]], ids=["many", "apart", "zero"]
)
def test_factors_that_no_server_would_make_are_damage(scales):
    ones = torch.ones(len(scales), 100, dtype=torch.int8)
    with pytest.raises(MessageError, match="factors"):
        travelled(Factors(scales, ones, ones), (100, 100))
