"""FedML's own differential privacy."""

import math

import pytest
import torch

from tests.fedml import task
from tests.fedml.jobs import Silos

PARTS = {"trainer": "Trainer", "aggregator": "Aggregator", "no_lingering": True}


def settings(solution, deviation):
    """With this delta and epsilon, the noise is the sensitivity."""
    noise = {"epsilon": 1.0, "delta": 1.25 * math.exp(-0.5), "sensitivity": deviation}
    return {"enable_dp": True, "dp_solution_type": solution, "mechanism_type": "gaussian", **noise}


@pytest.mark.parametrize(
    ("solution", "expected"), [("cdp", 0.5), ("ldp", 0.5 * math.hypot(0.4, 0.6))]
)
def test_the_noise_reaches_the_model_and_nothing_goes_around_it(simulate, solution, expected):
    job = simulate({}, {"trainer": "Trainer"}, comm_round=1, **settings(solution, 0.5))
    step = job.weights["4.weight"] - task.make_model()[4].weight.detach()
    assert float(step.std()) > 0.9 * expected
    assert solution == "ldp" or float(step.std()) < 1.1 * expected
    assert job.traced("report", "loss") == [None]


def test_central_privacy_learns_and_prunes_across_silos(launcher, tmp_path):
    app = PARTS | {"prune_after": 2}
    server, *clients = Silos(launcher, tmp_path).start_all({}, app, **settings("cdp", 0.002))
    for client in clients:
        torch.testing.assert_close(client.weights, server.weights, rtol=0, atol=0)
    assert server.weights["4.weight"].shape == (72, 6 * 36)
    assert server.traced("config", "privacy") == ["central"]
    assert server.traced("test", "accuracy")[-1] > 0.7
    report = server.traced("report")[-1]
    assert report["bytes_up"] + report["bytes_down"] < report["bytes_float32"] / 5


def test_the_option_alone_is_refused(simulate):
    assert "would mask and noise nothing" in simulate({"privacy": "secure"}).error


def test_the_seed_of_the_noise_is_neither_sent_nor_used_twice(simulate):
    private = settings("cdp", 0.1) | {"random_seed": 1234, "comm_round": 1}
    job = simulate({}, **private)
    assert (job.status, job.traced("config", "seed")) == (0, [0])
    assert "the same noise again" in simulate({"checkpoint": "run"}, **private).error
