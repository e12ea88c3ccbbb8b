"""A size that the user orders is reached early, or refused before the first round."""

import re

import pytest
import torch
from torch import nn

import fedahp_plugins as ahp
from tests import support
from tests.structure import zoo


def deep():
    torch.manual_seed(0)
    layers = [nn.Linear(8, 96), nn.ReLU(), nn.Linear(96, 48), nn.ReLU(), nn.Linear(48, 3)]
    return nn.Sequential(*layers)


def play(rounds, evaluate=None, model=None, **options):
    run = support.federation(model or deep(), **options)
    whole = run.server.run.report()
    return run, whole, [run.round([0, 1], support.train, evaluate) for _ in range(rounds)]


def said(reports, kind):
    return [event for report in reports for event in report.events if event.kind == kind]


@pytest.mark.parametrize("size", ["flops", "parameters"])
@pytest.mark.parametrize("method", ["fedahp", "fedavg", "fedahp-paper"])
def test_the_target_is_met_early_with_no_score(size, method):
    run, whole, reports = play(32, method=method, num_rounds=32, **{f"target_{size}": 0.3})
    shares = [getattr(report, size) / getattr(whole, size) for report in reports]
    assert shares[2] > 0.3 >= shares[3] == shares[-1] > 0.28
    assert support.accuracy(run.finish()) > 0.8
    assert "cannot tell what that cost" in said(reports, "target")[0].message


def test_both_targets_hold_together():
    model = nn.Sequential(
        *(nn.Conv1d(2, 16, 3), nn.Conv1d(16, 16, 3), nn.AdaptiveAvgPool1d(1), nn.Flatten()),
        *(nn.Linear(16, 256), nn.Linear(256, 3)),
    )
    inputs = (torch.randn(2, 2, 200),)
    whole = ahp.Server(model, inputs).run.report()
    config = ahp.Config(target_flops=0.5, target_parameters=0.3, num_rounds=1)
    small = ahp.Server(model, inputs, config).run.report()
    assert 0.4 < small.flops / whole.flops <= 0.5
    assert 0.25 < small.parameters / whole.parameters <= 0.3


def test_without_num_rounds_it_takes_four():
    _, whole, reports = play(4, target_flops=0.25)
    assert reports[2].flops > 0.25 * whole.flops >= reports[3].flops


def test_the_guard_leaves_it_and_the_report_says_what_it_cost():
    def by_size(model):
        return sum(parameter.numel() for parameter in model.parameters()) / 10_000

    run, whole, reports = play(12, by_size, target_flops=0.5, num_rounds=12, guard_rounds=2)
    assert not said(reports, "restore")
    assert by_size(run.finish()) == reports[-1].parameters / 10_000
    (event,) = said(reports, "target")
    assert event.details["cost"] == pytest.approx((whole.parameters - reports[-1].parameters) / 1e4)


def test_a_resumed_run_ends_at_the_same_size(tmp_path):
    options = {"target_flops": 0.3, "num_rounds": 16, "checkpoint": tmp_path / "run"}
    _, whole, _ = play(1, **options)
    assert 0.28 < play(3, **options)[2][-1].flops / whole.flops <= 0.3


@pytest.mark.parametrize(
    "options", [{"target_flops": 0.001}, {"target_flops": 0.1, "rho_total": 0.5}]
)
def test_an_unreachable_target_is_refused_with_one_that_works(options):
    with pytest.raises(ahp.ConfigError, match="cannot be reached") as refusal:
        support.server(deep(), **options)
    nearest = float(re.search(r"nearest is target_flops=(\d\.\d+)", str(refusal.value))[1])
    _, whole, reports = play(4, **options | {"target_flops": nearest})
    assert nearest - 0.001 < reports[-1].flops / whole.flops <= nearest


def test_a_model_that_cannot_shrink_is_refused():
    with pytest.raises(ahp.ConfigError, match="no layer can shrink"):
        support.server(nn.Linear(8, 3), target_parameters=0.5)


def test_channels_that_do_nothing_go_first():
    model = deep()
    with torch.no_grad():
        model[2].weight[8:] = model[4].weight[:, 8:] = 0
    run = support.server(model, method="fedavg", target_flops=0.4, num_rounds=1).run
    assert len(run.kept["0"]) == 96
    assert set(run.kept["2"]) >= set(range(8))


def test_a_branch_is_cut_more_than_the_trunk_that_it_adds_to_and_neither_starves():
    model = support.server(support.Residual(), target_flops=0.3, num_rounds=1).model
    assert 2 < model.stem.out_features / model.branch[0].out_features < 4


def test_a_hugging_face_model_is_as_small_after_from_pretrained(tmp_path):
    model, inputs = zoo.bert()
    small = ahp.Server(model, inputs, ahp.Config(target_flops=0.55, num_rounds=1)).model
    small.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.config.intermediate_size < 90
    assert loaded.num_parameters() == small.num_parameters()


def test_a_transformer_keeps_the_units_that_fire():
    model, inputs = zoo.bert()
    with torch.no_grad():
        model.bert.encoder.layer[0].intermediate.dense.bias[:100] = -10
    run = ahp.Server(model, inputs, ahp.Config(target_flops=0.7, num_rounds=1)).run
    assert min(run.kept["bert.encoder.layer.0.intermediate.dense"]) >= 100
