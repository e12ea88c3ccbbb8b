"""Without a target, pruning is free, and the guard never throws training away."""

import math

import pytest
import torch
from torch import nn

import fedahp_plugins as ahp
from tests import support

RISE = [0.3, 0.6, 0.8]
PLATEAU = RISE + [0.9] * 3


def width_of(model):
    return next(m for m in model.modules() if isinstance(m, nn.Linear)).out_features


def width(run):
    return width_of(run.model)


def follow(scores, run=None, form=lambda score: score, **options):
    """Feed scores to the default method. Gives it, and its events as (round, kind).

    A cut ruins the score on the spot, and has healed by the next round. A score may also be a
    function of the model's width.
    """
    quick = {"patience": 2, "guard_rounds": 4, "num_rounds": 1000}
    run = run or support.federation(support.mlp(128), **quick | options)
    said = []
    for score in scores:

        def evaluate(model, score=score, trained=width(run)):  # noqa: B008
            if callable(score):
                return form(score(width_of(model)))
            return form(score if width_of(model) >= trained else 0.01)

        report = run.round([0], support.train, evaluate)
        said += [(report.round, kind) for kind in support.kinds(report) if kind in KINDS]
    return run, said


KINDS = ("prune", "recovered", "restore")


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
    _, said = follow(RISE + [0.9] * 11, form=form)
    assert said[:3] == [(9, "prune"), (13, "recovered"), (13, "prune")]


def test_recovery_lets_pruning_go_on_up_to_rho_total():
    run, said = follow(RISE + [0.9] * 40, patience=4, rho_total=0.4)
    assert [kind for _, kind in said].count("recovered") >= 2
    assert width(run) == 128 - 51


def test_a_named_metric_goes_in_its_named_direction():
    options = {"form": lambda score: {"rmse": 1 - score, "accuracy": 0.5}, "metric": "rmse"}
    assert follow(RISE + [0.9] * 6, metric_goal="min", **options)[1] == [(9, "prune")]
    assert width(follow(RISE + [0.9] * 6, metric_goal="max", **options)[0]) == 128


def test_channels_that_the_score_does_not_miss_go_while_it_still_rises():
    rising = [lambda w, n=n: 0.3 * math.log(n) - 0.1 * (w < 50) for n in range(1, 11)]
    run, said = follow(rising)
    assert said[0][0] < 10
    assert 50 <= width(run) < 70


def test_channels_that_matter_a_little_stay_while_much_is_left_to_learn():
    rising = [lambda w, n=n: 0.9 - 0.5 / n**0.5 - 0.0008 * (w < 128) for n in range(1, 11)]
    assert follow(rising)[1] == []


def test_cuts_that_are_each_harmless_on_the_spot_share_one_tolerance():
    run, _ = follow([])
    for number in range(1, 34):
        level, trained = 0.95 - 0.03 / number**0.5 - 0.3 * (number == 1), width(run)
        follow([lambda w, level=level, of=trained: level + 0.003 * math.log(w / of)], run)
    assert 0 < 0.003 * math.log(128 / width(run)) < 0.002


def test_prunes_that_would_each_pass_their_trial_do_not_add_up():
    run, _ = follow(PLATEAU)
    for _ in range(40):
        follow([0.9 + 0.002 * math.log(width(run) / 128)], run)
    assert 0 < 0.002 * math.log(128 / width(run)) < 0.001


@pytest.mark.parametrize(("noise", "pruned"), [(0.001, True), (0.02, False)])
def test_a_plateau_is_pruned_only_if_a_loss_would_show_through_its_noise(noise, pruned):
    _, said = follow(RISE + [0.9 + noise * (-1) ** n for n in range(20)])
    assert bool(said) == pruned


@pytest.mark.parametrize(
    "scores",
    [[0.1] * 12, [0.0] * 12, [math.nan] * 12, [0.9 - 0.02 * n for n in range(12)], [None] * 12],
    ids=["chance", "zero", "nan", "falling", "unscored"],
)
def test_no_false_prune(scores):
    assert width(follow(lambda _, s=score: s for score in scores)[0]) == 128


def test_the_log_says_why_an_unscored_model_does_not_shrink():
    run = support.federation()
    events = [e for _ in range(5) for e in run.round([0], support.train).events]
    (message,) = (event.message for event in events if event.kind == "not-pruning")
    assert "held-out" in message


def test_no_prune_comes_too_late_to_recover():
    assert follow(RISE + [0.9] * 8, num_rounds=11)[1] == []


@pytest.mark.parametrize("num_rounds", [60, None, 400])
def test_a_pause_in_a_rising_score_is_no_plateau(num_rounds):
    scores = [0.02 * n for n in range(1, 21)] + [0.4] * 3
    assert follow(scores, num_rounds=num_rounds)[1] == []


def test_a_prune_that_does_not_recover_is_undone_and_pruning_stops():
    run, said = follow(RISE + [0.9] * 6 + [0.8] * 4 + [0.9] * 10)
    assert said == [(9, "prune"), (13, "restore")]
    assert width(run) == 128
    assert run.model[0].weight.norm(dim=1).min() > 0
    assert support.accuracy(run.model) > 0.75


def test_channels_do_not_come_back_if_they_make_the_model_worse():
    run, said = follow(RISE + [0.9] * 6 + [lambda w: 0.8 if w < 128 else 0.5] * 12)
    assert said == [(9, "prune")]
    assert width(run) < 128


def test_recovery_is_measured_against_the_trend_not_the_old_score():
    run, _ = follow([0.5 + 0.1 * math.log(n) for n in range(1, 10)])
    run.prune(0.3)
    assert follow([0.5 + 0.1 * math.log(9)] * 4, run)[1] == [(10, "prune"), (13, "restore")]


def test_a_score_that_has_levelled_off_need_not_rise_to_recover():
    run, _ = follow([0.98 - 0.6**n for n in range(1, 18)], rho_total=0)
    run.prune(0.3)
    assert follow([0.982] * 4, run)[1] == [(18, "prune"), (21, "recovered")]


@pytest.mark.parametrize(
    ("after", "verdict"),
    [([0.79] * 4 + [0.81] * 8, "recovered"), ([0.79] * 20, "restore"), ([0.6] * 4, "restore")],
    ids=["slow to recover", "stays behind", "clearly behind"],
)
def test_a_noisy_score_gets_a_trial_that_lasts_until_it_can_tell(after, verdict):
    run, _ = follow([0.8 + 0.01 * (-1) ** n for n in range(24)], rho_total=0)
    run.prune(0.3)
    number, kind = follow(after, run)[1][-1]
    assert kind == verdict
    assert (number == 28) == (after[0] == 0.6)


def test_branches_are_pruned_before_the_trunk_that_they_add_to():
    run = support.federation(support.Residual(), patience=2, guard_rounds=2, rho_total=0.3)
    widths = []
    for score in RISE + [0.9] * 22:
        trained = size(run.model)
        run.round([0], support.train, lambda m, s=score, n=trained: s * (size(m) == n))
        widths.append((run.model.stem.out_features, run.model.branch[0].out_features))
    assert widths[-1] == (90, 90)
    assert all(trunk == 128 or branch == 90 for trunk, branch in widths)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_finish_undoes_a_prune_if_the_old_model_still_scores_better():
    run, _ = follow(RISE + [0.9] * 2)
    before = support.weights(run.model)
    run.prune(0.5)
    follow([lambda w: 0.9 if w == 128 else 0.7], run)
    support.assert_same(run.finish().state_dict(), before)


def test_finish_keeps_a_prune_that_has_recovered():
    run, _ = follow(RISE + [0.9] * 2)
    run.prune(0.5)
    follow([0.95], run)
    assert width_of(run.finish()) == 64


def test_finish_keeps_what_was_learned_after_the_data_changed():
    run, _ = follow(RISE + [0.9] * 2)
    run.prune(0.5)
    follow([lambda w: 0.2 if w == 128 else 0.85], run)
    learned = support.weights(run.model)
    support.assert_same(run.finish().state_dict(), learned)


def scored_by_a_client(server, scores):
    clients = {0: ahp.Client(0)}
    server.forget(0)
    for score in scores:
        clients[0].receive(server.send_evaluation(0))
        server.receive_score(0, clients[0].send_score(score, num_examples=10))
        support.play(server, clients)


def test_with_no_evaluate_on_the_server_finish_goes_back_to_nothing():
    server = support.server(method="fedavg", guard=True)
    scored_by_a_client(server, PLATEAU)
    server.prune(0.5)
    scored_by_a_client(server, [0.5] * 2)
    learned = support.weights(server.model)
    support.assert_same(server.finish().state_dict(), learned)


@pytest.mark.parametrize(("method", "noise"), [("fedavg", 1e-6), ("fedahp", 0.1)])
def test_with_no_evaluate_on_the_server_channels_return_without_changing_the_outputs(method, noise):
    options = {"method": method, "guard_rounds": 3, "rho_total": 0}
    servers = [support.server(support.mlp(400), guard=on, **options) for on in (True, False)]
    for server in servers:
        scored_by_a_client(server, PLATEAU)
        server.prune(0.5)
        scored_by_a_client(server, [0.5] * 3)
    regrown, pruned = (server.model for server in servers)
    assert (width_of(regrown), width_of(pruned)) == (400, 200)
    assert regrown[0].weight.norm(dim=1).min() > 0
    torch.testing.assert_close(regrown(support.X), pruned(support.X), atol=noise, rtol=0)
    servers[0].begin_round([1])
    support.assert_same(ahp.Client(1).receive(servers[0].send(1)), regrown.state_dict())


def test_a_collapse_makes_uploads_fuller_until_the_score_is_back():
    def last_upload(scores):
        run, _ = follow(scores, support.federation(support.mlp(2000), rho_total=0))
        return run.round([0, 1, 2], support.train).bytes_up

    calm = last_upload([0.3] + [0.9] * 8)
    assert last_upload([0.3] + [0.9] * 6 + [0.2, 0.2]) > 1.3 * calm
    assert last_upload([0.3] + [0.9] * 5 + [0.2, 0.9, 0.9]) < 1.1 * calm
