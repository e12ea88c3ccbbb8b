"""Without a target, a class that the score cannot see keeps its channels."""

import io
import math

import pytest
import torch
from torch import nn

import fedahp_plugins as ahp
from fedahp_loop import Federation
from fedahp_plugins.policies.rare_classes import Beliefs


def detectors():
    """Two classes with sixteen strong units each. The third has 32 weak ones, which go first."""
    model = nn.Sequential(nn.Linear(3, 64, bias=False), nn.ReLU(), nn.Linear(64, 3, bias=False))
    units = torch.eye(3)[[0] * 16 + [1] * 16 + [2] * 32] * torch.tensor([1, 1, 0.3])
    model.load_state_dict({"0.weight": units, "2.weight": units.T})
    return model


def final_width(counts, scores, cut_costs, scored):
    inputs = torch.eye(3).repeat_interleave(torch.tensor(counts), 0)
    config = ahp.Config(patience=2, guard_rounds=4, num_rounds=1000)
    run = Federation(detectors(), (torch.eye(3),), config)
    for score in scores:

        def evaluate(model, score=score, trained=run.model[0].out_features):
            scored(model)(inputs[torch.randperm(len(inputs))])
            return score - cut_costs * (model[0].out_features < trained)

        run.round([0], lambda *_: (1, 0.0), evaluate)
    return run.model[0].out_features


def loaded(model):
    own = detectors()
    ahp.load_state_dict(own, model.state_dict())
    return own


def saved(model):
    torch.save(model, file := io.BytesIO())
    assert b"fedahp" not in file.getvalue()
    return model


@pytest.mark.parametrize("scored", [loaded, saved])
@pytest.mark.parametrize(
    ("scores", "cut_costs"),
    [([0.3 * math.log(n) for n in range(1, 11)], 0), ([0.3, 0.6, 0.8] + [0.9] * 11, 0.5)],
    ids=["on the spot", "on a plateau"],
)
def test_a_rare_class_is_kept_and_an_absent_one_is_not(scores, cut_costs, scored):
    assert final_width([500, 500, 5], scores, cut_costs, scored) == 64
    assert final_width([500, 500, 0], scores, cut_costs, scored) < 64


def beliefs_in(*outputs):
    model, beliefs = nn.Sequential(nn.Sequential(nn.Identity())), Beliefs()
    with beliefs.watching(model):
        for output in outputs:
            model(output)
    model(outputs[0])  # no longer watched
    return beliefs


@pytest.mark.parametrize(
    "form",
    [
        lambda p: p,
        lambda p: p.log() + 3,
        lambda p: p[:, 1],
        lambda p: p[:, 1:].logit(),
        lambda p: {"loss": p.sum(), "logits": p.log().view(10, 10, 2)},
        lambda p: p.log().view(4, 5, 5, 2).movedim(-1, 1),
    ],
    ids=["probabilities", "logits", "one probability", "one logit", "tokens", "pixels"],
)
def test_every_form_of_output_shows_the_same_move(form):
    def output(confidence, count):
        rare = torch.tensor([confidence] * count + [1e-4] * (100 - count))
        return form(torch.stack([1 - rare, rare], 1))

    whole = beliefs_in(output(0.8, 2), output(0.8, 0))
    cut = beliefs_in(output(0.6, 1), output(0.6, 1))
    assert whole.has_rare
    assert whole.move_to(cut) == pytest.approx(0.25, abs=1e-3)
    assert not beliefs_in(output(0.8, 30)).has_rare
