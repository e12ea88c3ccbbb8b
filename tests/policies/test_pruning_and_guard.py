import math

import pytest

from tests import support

RISE = [0.3, 0.6, 0.8]


def follow(scores, run=None, **options):
    """Feed scores to the default method. Gives it, and its events as (round, kind)."""
    quick = {"patience": 2, "guard_rounds": 4, "num_rounds": 1000}
    run = run or support.federation(support.mlp(128), **quick | options)
    reports = [run.round([0], support.train, lambda _, s=score: s) for score in scores]
    said = [(r.round, kind) for r in reports for kind in support.kinds(r) if kind != "left-whole"]
    return run, said


def width(run):
    return run.model[0].out_features


@pytest.mark.parametrize(
    "form",
    [
        lambda s: s,
        lambda s: 100 * s,
        lambda s: {"loss": 1 - s},
        lambda s: {"accuracy": s, "loss": s},
    ],
    ids=["fraction", "percentage", "loss", "accuracy first"],
)
def test_a_plateau_is_pruned_and_a_recovery_lets_pruning_go_on(form):
    run, said = follow(map(form, RISE + [0.9] * 8))
    assert said[0] == (7, "prune")
    assert width(run) < 128


def test_recovery_lets_pruning_go_on_up_to_rho_total():
    run, said = follow(RISE + [0.9] * 40, patience=4, rho_total=0.4)
    assert [kind for _, kind in said].count("recovered") >= 2
    assert width(run) == 128 - 51


def test_a_named_metric_goes_in_its_named_direction():
    falling = [{"rmse": 2 - score, "accuracy": 0.5} for score in RISE + [0.9] * 4]
    assert follow(falling, metric="rmse", metric_goal="min")[1] == [(7, "prune")]
    assert width(follow(falling, metric="rmse", metric_goal="max")[0]) == 128


def test_a_noisy_plateau_is_still_found():
    _, said = follow(RISE + [0.89, 0.91] * 4)
    assert "prune" in [kind for _, kind in said]


@pytest.mark.parametrize(
    "scores",
    [[0.1] * 12, [0.0] * 12, [math.nan] * 12, [0.9 - 0.02 * n for n in range(12)], [None] * 12],
    ids=["chance", "zero", "nan", "falling", "unscored"],
)
def test_no_false_prune(scores):
    assert width(follow(scores)[0]) == 128


def test_the_log_says_why_an_unscored_model_does_not_shrink():
    run = support.federation()
    messages = [e.message for _ in range(5) for e in run.round([0], support.train).events]
    assert len(messages) == 1
    assert "held-out" in messages[0]


def test_no_prune_comes_too_late_to_recover():
    assert follow(RISE + [0.9] * 8, num_rounds=11)[1] == [(7, "not-pruning")]


@pytest.mark.parametrize(
    ("num_rounds", "event"), [(60, "not-pruning"), (None, "not-pruning"), (400, "prune")]
)
def test_a_pause_in_a_falling_loss_is_pruned_only_if_it_has_time_to_level_off(num_rounds, event):
    losses = [1 - 0.02 * n for n in range(20)] + [0.62] * 3
    _, said = follow([{"loss": loss} for loss in losses], num_rounds=num_rounds)
    assert said == [(23, event)]


def test_a_prune_that_does_not_recover_is_undone_and_pruning_stops():
    run, said = follow(RISE + [0.9] * 4 + [0.8] * 4 + [0.9] * 10)
    assert said == [(7, "prune"), (11, "restore")]
    assert width(run) == 128
    assert run.model[0].weight.norm(dim=1).min() > 0
    assert support.accuracy(run.model) > 0.75


def test_recovery_is_measured_against_the_trend_not_the_old_score():
    run, _ = follow([0.5 + 0.1 * math.log(n) for n in range(1, 7)])
    run.prune(0.3)
    assert follow([0.5 + 0.1 * math.log(6)] * 4, run)[1] == [(7, "prune"), (10, "restore")]


def test_a_score_that_has_levelled_off_need_not_rise_to_recover():
    run, _ = follow([0.98 - 0.6**n for n in range(1, 18)], rho_total=0)
    run.prune(0.3)
    assert follow([0.982] * 4, run)[1] == [(18, "prune"), (21, "recovered")]


def noisy(level, count):
    return [level + 0.01 * (-1) ** n for n in range(count)]


@pytest.mark.parametrize(
    ("after", "verdict"),
    [
        ([0.77] * 4 + [0.81] * 8, (30, "recovered")),
        ([0.77] * 12, (36, "restore")),
        ([0.6] * 4, (28, "restore")),
    ],
    ids=["slow to recover", "stays behind", "clearly behind"],
)
def test_a_noisy_score_gets_a_longer_trial_unless_it_is_clearly_behind(after, verdict):
    run, _ = follow(noisy(0.8, 24), rho_total=0)
    run.prune(0.3)
    assert follow(after, run)[1] == [(25, "prune"), verdict]


def test_branches_are_pruned_before_the_trunk_that_they_add_to():
    run = support.federation(support.Residual(), patience=2, guard_rounds=2, rho_total=0.3)
    widths = []
    for score in RISE + [0.9] * 22:
        follow([score], run)
        widths.append((run.model.stem.out_features, run.model.branch[0].out_features))
    assert list(dict.fromkeys(widths)) == [(128, 128), (128, 90), (90, 90)]


def test_finish_undoes_a_prune_that_has_not_recovered():
    run, _ = follow(RISE + [0.9] * 2)
    before = support.weights(run.model)
    run.prune(0.5)
    follow([0.7], run)
    support.assert_same(run.finish().state_dict(), before)


def test_finish_keeps_a_prune_that_has():
    run, _ = follow(RISE + [0.9] * 2)
    run.prune(0.5)
    follow([0.95], run)
    assert run.finish()[0].out_features == 64


def test_a_collapse_makes_uploads_fuller_until_the_score_is_back():
    def last_upload(scores):
        run, _ = follow(scores, support.federation(support.mlp(2000), rho_total=0))
        return run.round([0, 1, 2], support.train).bytes_up

    calm = last_upload([0.3] + [0.9] * 8)
    assert last_upload([0.3] + [0.9] * 6 + [0.2, 0.2]) > 1.3 * calm
    assert last_upload([0.3] + [0.9] * 5 + [0.2, 0.9, 0.9]) < 1.1 * calm
