"""A user's own aggregation, and FedML's defences."""

import pytest
import torch

from tests.fedml.jobs import MqttSilos, Silos

SEVEN = {"client_num_in_total": 7, "client_num_per_round": 7, "comm_round": 8}
#: The aggregator, and FedML's settings.
ROBUST = {
    "median": ("MedianAggregator", {}),
    "clipping": ("ClippingAggregator", {}),
    "krum": (
        "Aggregator",
        {"enable_defense": True, "defense_type": "krum", "byzantine_client_num": 1},
    ),
}


def parts(aggregator, **more):
    return {"trainer": "Trainer", "aggregator": aggregator, "no_lingering": True, **more}


@pytest.mark.parametrize("aggregator", ["ClippingAggregator", "MomentumAggregator"])
def test_without_compression_a_rule_gives_what_fedml_gives(launcher, tmp_path, brokers, aggregator):
    results = []
    for method in "off", "fedavg":
        silos = MqttSilos(launcher, tmp_path, brokers)
        _, client, _ = silos.start_all({"method": method}, parts(aggregator), comm_round=3)
        results.append(client.weights)
    for weights in results:  # which FedML rounds down, and our mean to the nearest
        del weights["1.num_batches_tracked"]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("rule", ROBUST)
def test_a_robust_rule_withstands_a_faulty_client_as_without_compression(simulate, rule):
    aggregator, settings = ROBUST[rule]
    app = parts(aggregator, saboteur=3)
    exact, coded = (simulate({"method": m}, app, **SEVEN, **settings) for m in ("fedavg", "fedahp"))
    assert exact.status == coded.status == 0
    assert coded.traced("test", "accuracy")[-1] > exact.traced("test", "accuracy")[-1] - 0.03 > 0.8
    assert sum(coded.traced("report", "bytes_up")) < sum(exact.traced("report", "bytes_up")) / 4


def test_the_plain_mean_does_not_withstand_that_client(simulate):
    job = simulate({"method": "fedavg"}, parts("Aggregator", saboteur=3), **SEVEN)
    assert job.status == 0
    assert job.traced("test", "accuracy")[-1] < 0.5


def test_a_defence_needs_no_aggregator_and_meets_fedmls_own_attack(simulate):
    attack = {"enable_attack": True, "attack_type": "byzantine", "attack_mode": "random"}
    job = simulate({}, **SEVEN, **ROBUST["krum"][1], **attack)
    assert job.status == 0
    assert job.traced("report", "metrics")[-1]["accuracy"] > 0.8


def test_the_rule_gets_the_clients_in_fedmls_order_less_any_that_diverged(simulate):
    app = parts("MedianAggregator", faults={"train 1 2": "nan"})
    job = simulate({}, app, client_num_in_total=11, client_num_per_round=11, comm_round=2)
    assert job.status == 0
    sizes = [16 * (2 + client) for client in range(11)]
    assert job.traced("aggregate", "sizes") == [sizes, sizes[:2] + sizes[3:]]


def test_a_prune_is_no_update_to_a_rule_that_keeps_the_last_model(launcher, tmp_path):
    app = parts("ClippingAggregator", prune_after=2)
    server, *clients = Silos(launcher, tmp_path).start_all({"guard": False}, app)
    for client in clients:
        torch.testing.assert_close(client.weights, server.weights, rtol=0, atol=0)
    assert server.weights["4.weight"].shape == (72, 6 * 36)
    norms = server.traced("clip", "norm")
    assert max(norms[4:]) < 1.5 * max(norms[:4])


def test_the_aggregators_optimizer_keeps_its_momentum_over_a_prune(simulate):
    app = parts("MomentumAggregator", prune_after=2)
    exact, job = simulate({"method": "fedavg"}, app), simulate({"guard": False}, app)
    assert exact.status == 0
    assert job.weights["4.weight"].shape == (72, 6 * 36)
    assert job.traced("momentum", "buffers") == [0, 8, 8, 8, 8]
    assert job.traced("test", "accuracy")[-1] > exact.traced("test", "accuracy")[-1] - 0.05 > 0.5


def test_a_model_for_each_client_is_an_error(simulate):
    assert "local_keys" in simulate({}, parts("PersonalAggregator")).error
