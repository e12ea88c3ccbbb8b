"""Real `flwr run` jobs of the example app, through a prune, against the plain loop."""

import json

import torch
from safetensors.torch import load_file

import fedahp_plugins as ahp
from fedahp_loop import Federation
from fedahp_plugins.lab.experiment import workload
from fedahp_plugins.lab.task import Task
from tests.flower.cluster import EXAMPLES, SuperLink, offline

# Every change of score counts as stable, so the paper's trigger fires at its first chance.
EAGER = {"fedahp-method": "fedahp-paper", "fedahp-patience": 1, "fedahp-r-stab": 1.0}
EAGER_DEFAULT = {"fedahp-patience": 1, "fedahp-r-stab": 1.0, "fedahp-guard-rounds": 2}


def run_config(tmp_path, rounds, clients, options):
    return options | {
        "workload-clients": clients,
        "workload-rounds": rounds,
        "fedahp-seed": 3,
        "fedahp-log": str(tmp_path / "log.jsonl"),
        "fedahp-export": str(tmp_path / "final"),
    }


def plain_loop(config):
    rounds, clients = config["workload-rounds"], config["workload-clients"]
    task = Task(workload("digits", clients=clients, rounds=rounds), config["fedahp-seed"], "cpu")
    options = {k: v for k, v in config.items() if k not in ("fedahp-log", "fedahp-export")}
    federation = Federation(
        task.make_model(),
        task.example_inputs,
        ahp.Config.from_mapping(options, "fedahp-", num_rounds=rounds),
    )

    def train(client, model):
        metrics = task.trainer.train(model, task.shard(client), client, federation.server.run.round)
        return len(task.shard(client)), metrics["loss"]

    for _ in range(rounds):
        federation.round(range(clients), train, lambda m: task.trainer.evaluate(m, task.validation))
    return federation.finish().state_dict()


def check(tmp_path, config, output):
    assert (tmp_path / "final" / "model.pt2").exists(), output
    records = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    rounds = [record for record in records if record["record"] == "round"]
    assert [r["uploads"] for r in rounds] == [config["workload-clients"]] * config[
        "workload-rounds"
    ]
    assert any(e["kind"] == "prune" for r in rounds[:-1] for e in r["events"])
    assert "FedAHP: pruned from" in output
    assert "train the compact model" in output
    assert "left out" not in output
    final = load_file(tmp_path / "final" / "model.safetensors")
    torch.testing.assert_close(final, dict(plain_loop(config)), rtol=0, atol=0)


def test_simulation_ends_with_the_plain_loops_weights(tmp_path):
    config = run_config(tmp_path, 12, 4, EAGER_DEFAULT | {"fraction-evaluate": 0.5})
    with offline(tmp_path) as net:
        link = SuperLink(net, simulation=True)
        output = link.start_run(EXAMPLES / "flower", config, simulated_nodes=4).wait(600)
    check(tmp_path, config, output)


def test_deployment_ends_with_the_plain_loops_weights(tmp_path):
    # With stragglers we poll for the replies ourselves. No node can miss this deadline.
    timed = {"fedahp-stragglers": True, "fedahp-deadline": 1e6}
    config = run_config(tmp_path, 3, 2, EAGER | timed | {"fedahp-codec": True})
    with offline(tmp_path) as net:
        link = SuperLink(net)
        for partition in range(2):
            link.add_node(partition)
        output = link.start_run(EXAMPLES / "flower", config).wait(600)
    check(tmp_path, config, output)
