"""What we cannot serve is refused before any training."""

import pytest

SILOS = {
    "training_type": "cross_silo",
    "backend": "GRPC",
    "scenario": "horizontal",
    "client_id_list": "[1, 2]",
}
SWITCHES = [
    "enable_dp",
    "enable_fhe",
    "enable_contribution",
    "use_customized_hierarchical",
    "using_mlops",
]


@pytest.mark.parametrize(
    ("section", "settings", "words"),
    [
        ({}, {"training_type": "cross_device"}, ["cross_device"]),
        ({}, {"backend": "MPI", "federated_optimizer": "FedOpt"}, ["'MPI'", "'FedOpt'"]),
        ({}, SILOS | {"backend": "TRPC"}, ["TRPC", "GRPC or MQTT_S3"]),
        ({}, SILOS | {"scenario": "hierarchical", "role": "x"}, ["hierarchical", "role is 'x'"]),
        ({}, SILOS | {"client_id_list": "[1, 2, 3]"}, ["client_id_list has 3"]),
        ({"method": "lotteryfl"}, SILOS | {"client_num_in_total": 3}, ["'lotteryfl' keeps state"]),
        ({"local_keys": ["1.*"]}, SILOS | {"client_num_in_total": 3}, ["Some weights stay"]),
        ({"num_rounds": 9}, {}, ["comm_round (5)"]),
    ],
)
def test_modes_and_options(simulate, section, settings, words):
    job = simulate(section, {"trainer": "Trainer", "after_init": settings})
    assert [word for word in ["FedAHP cannot serve", *words] if word not in job.error] == []
    assert job.traced("train") == []


def test_every_switch_is_named_at_once(simulate):
    error = simulate({}, {"after_init": dict.fromkeys(SWITCHES, True)}).error
    assert [name for name in SWITCHES if f"{name} is on" not in error] == []


@pytest.mark.parametrize(
    ("app", "words"),
    [
        ({"trainer": "ListTrainer"}, "ListTrainer.get_model_params"),
        ({"flow": True}, "algorithm_flow"),
    ],
)
def test_parts(simulate, app, words):
    job = simulate({}, {"trainer": "Trainer"} | app)
    assert words in job.error
    assert job.traced("train") == []


def test_batches_that_give_no_example_inputs_cost_only_the_pruning(simulate):
    job = simulate({"guard": False}, {"named_batches": True, "prune_after": 1}, comm_round=1)
    assert job.weights["4.weight"].shape == (96, 8 * 36)
    assert job.traced("report", "uploads") == [2]
    assert "example_inputs=" in job.output


def test_example_inputs_serve_where_the_batches_cannot(simulate):
    app = {"named_batches": True, "example_inputs": True, "prune_after": 1}
    assert simulate({"guard": False}, app, comm_round=1).weights["4.weight"].shape == (72, 6 * 36)
