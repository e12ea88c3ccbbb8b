"""Running means and variances: each channel stays right beside its own scale, in a few bits."""

import pytest
import torch

from fedahp_plugins.codec.entropy import Reader, Writer
from fedahp_plugins.codec.layout import Layout, Slot
from fedahp_plugins.codec.statistics import (
    precisions,
    read_statistics,
    round_statistics,
    write_statistics,
)

SIZE, MEAN, VARIANCE = 500, "norm.running_mean", "norm.running_var"
LAYOUT = Layout([Slot(name, (SIZE,), torch.float32, "buffer") for name in (MEAN, VARIANCE)])


def before_and_after(change):
    """The channels' variances lie ten orders of magnitude apart."""
    spread = 10 ** (5 * torch.rand(SIZE) - 3)
    old = {MEAN: 20 * spread * torch.randn(SIZE), VARIANCE: spread**2}
    moves = change * torch.randn(2, SIZE)
    return old, {MEAN: old[MEAN] + spread * moves[0], VARIANCE: spread**2 * moves[1].exp()}


def travelled(rounded, held):
    writer, chosen = Writer(), precisions(LAYOUT, rounded)
    write_statistics(writer, chosen, rounded, held)
    data = writer.finish()
    return dict(read_statistics(Reader(data), LAYOUT, chosen, held)), 8 * len(data) / (2 * SIZE)


@pytest.mark.parametrize("change", [2, 0.1, 1e-2, 1e-3])
def test_errors_are_small_beside_the_channel_and_the_change(change):
    torch.manual_seed(0)
    old, new = before_and_after(change)
    rounded, most = round_statistics(LAYOUT, new, old), min(2**-6, change / 4) * 1.02
    assert ((rounded[MEAN] - new[MEAN]).abs() <= most * new[VARIANCE].sqrt()).all()
    assert ((rounded[VARIANCE] / new[VARIANCE] - 1).abs() <= most).all()
    for held in old, {}, {MEAN: old[MEAN] * torch.nan, VARIANCE: -old[VARIANCE]}:
        torch.testing.assert_close(travelled(rounded, held)[0], rounded, rtol=0, atol=0)
    assert travelled(rounded, old)[1] < (5.5 if change < 1 else 10)


def test_a_dead_channel_keeps_its_variance_of_zero():
    old, new = before_and_after(0.1)
    new[VARIANCE][:5], new[MEAN][:5] = 0, 0.75
    arrived, _ = travelled(round_statistics(LAYOUT, new, old), old)
    assert arrived[VARIANCE][:5].tolist() == [0] * 5
    assert arrived[MEAN][:5].tolist() == [0.75] * 5


@pytest.mark.parametrize(
    ("name", "value"), [(VARIANCE, -1.0), (VARIANCE, torch.inf), (MEAN, torch.nan), (MEAN, 1e20)]
)
def test_what_is_no_such_statistic_is_left_to_travel_as_any_buffer(name, value):
    old, new = before_and_after(0.1)
    new[name][3] = value
    assert not round_statistics(LAYOUT, new, old)


def test_values_that_were_not_rounded_are_not_taken_for_rounded_ones():
    assert not precisions(LAYOUT, before_and_after(0.1)[1])
