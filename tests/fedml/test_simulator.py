"""FedML's single-process simulator."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.fedml import task
from tests.fedml.jobs import ROUNDS

assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)
WHOLE = task.size(task.make_model())
OWN_PARTS = {"trainer": "Trainer", "aggregator": "Aggregator", "prune_after": 2}
SOME = {"client_num_in_total": 5, "client_num_per_round": 3}
SAMPLED = [task.sampled(index, 5, 3) for index in range(ROUNDS)]


def test_default_parts_end_as_the_plain_loop(simulate):
    job = simulate({"guard": False}, {"prune_after": 2})
    assert_same(job.weights, task.plain_loop([[0, 1]] * ROUNDS, 2, 2, guard=False))
    assert job.weights["4.weight"].shape == (72, 6 * 36)
    reports = job.traced("report")
    assert reports[-1]["metrics"]["accuracy"] > 0.5
    for direction in "bytes_up", "bytes_down":
        assert sum(r[direction] for r in reports) < sum(r["bytes_float32"] for r in reports) / 10


def test_own_parts_with_some_clients_end_as_the_plain_loop(simulate):
    job = simulate({"guard": False}, OWN_PARTS, random_seed=7, **SOME)
    assert_same(job.weights, task.plain_loop(SAMPLED, 5, 2, with_loss=True, guard=False, seed=7))
    assert job.traced("train", "client") == [client for cohort in SAMPLED for client in cohort]
    assert job.traced("before", "round") == job.traced("train", "round")
    pruned = job.traced("report", "parameters")[-1]
    assert pruned < WHOLE
    assert job.traced("train", "size") == [WHOLE] * 6 + [pruned] * 9
    assert job.traced("test", "round") == list(range(ROUNDS))
    assert len(job.traced("client test")) == ROUNDS * 5 * 2
    assert [m["accuracy"] for m in job.traced("report", "metrics")] == job.traced(
        "test", "accuracy"
    )


@pytest.mark.parametrize("guard", [False, True])
def test_the_last_test_is_of_the_final_model(simulate, guard):
    """A ruinous prune follows the last round's test, and the guard undoes it."""
    job = simulate({"guard": guard}, OWN_PARTS | {"prune_after": ROUNDS, "ratio": 0.9})
    checksum = float(job.weights["4.weight"].double().sum())
    assert job.traced("test", "checksum")[-1] == checksum
    assert (job.traced("test", "size")[-1] == WHOLE) == guard


def test_tests_keep_the_jobs_frequency(simulate):
    job = simulate({}, {"trainer": "TrainerWithoutTest"}, frequency_of_the_test=3)
    assert job.status == 0
    assert [r["round"] for r in job.traced("report") if r["metrics"]] == [1, 4, 5]


def test_what_the_trainer_withholds_stays_with_each_client(simulate):
    job = simulate({"guard": False}, {"trainer": "LocalNormTrainer", "prune_after": 2}, **SOME)
    expected = task.plain_loop(SAMPLED, 5, 2, with_loss=True, guard=False, local_keys=("1.*",))
    assert_same(job.weights, expected)
    assert job.weights["0.weight"].shape[0] == len(job.weights["1.weight"]) == 6


def test_a_diverged_client_is_left_out(simulate):
    job = simulate({}, {"trainer": "Trainer", "faults": {"train 1 0": "nan"}})
    assert all(tensor.isfinite().all() for tensor in job.weights.values())
    assert job.traced("report", "uploads") == [2, 1, 2, 2, 2]
    assert "client 0 is left out" in job.traced("report", "events")[1][0]["message"]


def test_a_killed_job_resumes_and_ends_as_an_unbroken_one(simulate):
    section = {"guard": False, "checkpoint": "server.ckpt"}
    expected = task.plain_loop(SAMPLED, 5, 2, with_loss=True, guard=False)
    assert simulate(section, OWN_PARTS | {"faults": {"test 3": "crash"}}, **SOME).status == 9
    resumed = simulate(section, OWN_PARTS, **SOME)
    assert_same(resumed.weights, expected)
    assert resumed.traced("report", "round") == [4, 5]

    finished = simulate(section, OWN_PARTS, **SOME)
    assert_same(finished.weights, expected)
    assert (finished.traced("train"), finished.traced("test", "round")) == ([], [ROUNDS - 1])


def test_local_layers_are_resumed_and_each_site_gets_its_export(simulate, tmp_path):
    section = {"guard": False, "checkpoint": "server.ckpt", "export": "out"}
    app = OWN_PARTS | {"trainer": "LocalNormTrainer"}
    assert simulate(section, app | {"faults": {"test 3": "crash"}}).status == 9
    assert simulate(section, app).status == 0
    expected = task.federation([[0, 1]] * ROUNDS, 2, 2, True, guard=False, local_keys=("1.*",))
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["client-0", "client-1"]
    for client in 0, 1:
        exported = load_file(tmp_path / f"out/client-{client}/model.safetensors")
        assert_same(exported, dict(expected.site_model(client).state_dict()))


def test_an_export_that_fails_does_not_cost_the_model(simulate, tmp_path):
    (tmp_path / "taken").touch()
    job = simulate({"guard": False, "export": "taken/out"}, {"prune_after": 2})
    assert_same(job.weights, task.plain_loop([[0, 1]] * ROUNDS, 2, 2, guard=False))


def test_tensors_under_names_of_the_users_own_are_trained(simulate):
    app = {"trainer": "RenamingTrainer", "aggregator": "RenamingAggregator"}
    exact, job = simulate({"method": "fedavg"}, app), simulate({}, app)
    expected = task.plain_loop([[0, 1]] * ROUNDS, 2, None, method="fedavg")
    torch.testing.assert_close(exact.weights, expected)
    assert job.status == 0
    assert job.traced("test", "accuracy")[-1] > exact.traced("test", "accuracy")[-1] - 0.05
    assert job.traced("test", "checksum")[-1] == float(job.weights["4.weight"].double().sum())


def test_a_job_in_which_every_client_diverges_stops_with_their_reason(simulate):
    faults = {f"train {index} {client}": "nan" for index in range(ROUNDS) for client in (0, 1)}
    assert "NaN" in simulate({}, {"trainer": "Trainer", "faults": faults}).error


def test_lazy_layers_train_and_are_pruned(simulate):
    job = simulate({"guard": False}, OWN_PARTS | {"lazy": True})
    assert job.weights["4.weight"].shape == (72, 6 * 36)
    assert job.traced("test", "accuracy")[-1] > 0.5


def test_models_that_pruning_only_tries_out_are_not_logged_as_results(simulate):
    job = simulate({}, {"trainer": "Trainer", "score_again": True})
    assert job.status == 0
    # Only a result is also tested on the training data, here client 1's.
    on_train = job.traced("client test", "on_train")
    assert (sum(on_train), len(on_train)) == (ROUNDS + 1, (ROUNDS + 1) * 4 + ROUNDS * 2)
