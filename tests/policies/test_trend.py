import pytest

from fedahp_plugins.policies.trend import Trend


@pytest.mark.parametrize("count", [12, 999, 1000, 25_000])
def test_a_history_of_any_length_gives_its_own_curve(count):
    scores = [[number, 0.9 - 0.5 * number**-0.5] for number in range(1, count + 1)]
    scores[0][1] = -100  # the first third is left out
    trend = Trend.fit(scores)
    assert trend.at([4 * count]) == pytest.approx(0.9 - 0.5 * (4 * count) ** -0.5)
    assert trend.scatter == pytest.approx(0, abs=1e-9)


def test_one_score_is_its_own_trend():
    assert Trend.fit([[1, 0.3]]).at([9]) == pytest.approx(0.3)
