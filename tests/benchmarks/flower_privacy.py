"""Accuracy and bytes under Flower's privacy mechanisms, with us and without.

`secure`, `central` and `local` run Flower's own classes in one process, and count whole messages
as protobuf. `sockets` runs a SuperLink and three SuperNodes, and counts at the sockets.
"""

import argparse
import json
import logging
import re
import tempfile
from collections import deque
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from flwr.client import NumPyClient
from flwr.client.mod import LocalDpMod, fixedclipping_mod, secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import FitIns, ndarrays_to_parameters
from flwr.server.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.default_workflows import default_fit_workflow

from fedahp_flower import FedAHPStrategy, fedahp_mod
from fedahp_plugins.lab.experiment import workload
from fedahp_plugins.lab.task import Task
from tests.flower.cluster import EXAMPLES, SuperLink, offline
from tests.flower.local import LocalGrid, as_list
from tests.flower.private import SecureApp
from tests.hosts.relay import Relay

#: About the median norm of an update on `wide`.
CLIPPING_NORM = 0.3
NODES = 3


def run(task, mechanism, noise, options):
    """Accuracy, all bytes, and ours alone. `noise` is a multiple of the clipping norm."""
    model, experiment, scores = task.make_model(), task.experiment, []

    def load(arrays):
        model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, arrays), strict=True)))
        return model

    class Node(NumPyClient):
        def __init__(self, context):
            self.client = context.node_config["partition-id"]

        def fit(self, arrays, config):
            shard = task.shard(self.client)
            task.trainer.train(load(arrays), shard, self.client, config["round"])
            # Flower's noise is sized for equal weights.
            return as_list(model.state_dict()), len(shard) if mechanism == "secure" else 1, {}

    class Cohorts(FedAvg):
        def configure_fit(self, server_round, parameters, client_manager):
            nodes = (str(grid.node_id(client)) for client in task.cohort(server_round))
            proxies = client_manager.all()
            return [(proxies[n], FitIns(parameters, {"round": server_round})) for n in nodes]

    def evaluate(number, arrays, _):
        if number > 0.9 * experiment.rounds:
            scores.append(100 * task.trainer.evaluate(load(arrays), task.test)["accuracy"])

    initial = ndarrays_to_parameters(as_list(model.state_dict()))
    strategy = Cohorts(fraction_evaluate=0, initial_parameters=initial, evaluate_fn=evaluate)
    mods, workflow = [fedahp_mod], default_fit_workflow
    if mechanism == "secure":
        mods, workflow = [secaggplus_mod, *mods], SecAggPlusWorkflow(3, 2)
    elif mechanism == "central":
        mods.append(fixedclipping_mod)
        strategy = DifferentialPrivacyClientSideFixedClipping(
            strategy, noise, CLIPPING_NORM, experiment.cohort
        )
    else:  # with this delta, the noise is the sensitivity over epsilon
        mods.append(LocalDpMod(CLIPPING_NORM, noise * CLIPPING_NORM, 1, 1.25 * np.exp(-0.5)))
    grid = LocalGrid(
        [ClientApp(lambda context: Node(context).to_client(), mods)] * experiment.clients
    )
    grid.sent = deque(maxlen=0)
    options = options | {"num-server-rounds": experiment.rounds, "fedahp-seed": task.seed}
    strategy = FedAHPStrategy(strategy, model, task.example_inputs, options)
    np.random.seed(task.seed)
    SecureApp(workflow=workflow).serve(grid, strategy, experiment.rounds)
    totals = strategy.server and strategy.server.totals
    return fmean(scores), sum(grid.bytes.values()), totals and totals.bytes_up + totals.bytes_down


def in_process(arguments):
    sizes = {"rounds": arguments.rounds, "train_size": arguments.images}
    changes = {name: size for name, size in sizes.items() if size}
    experiment = workload(arguments.workload, data_dir=arguments.data_dir, **changes)
    print("| noise | method | accuracy, by seed | mean | MB | MB of models |")
    for noise in arguments.noise:
        for method in arguments.methods:
            options = {"fedahp-method": method, "fedahp-start": arguments.start}
            runs = [
                run(Task(experiment, s), arguments.what, noise, options) for s in arguments.seeds
            ]
            scores, sent, ours = zip(*runs, strict=True)
            each = ", ".join(f"{score:.2f}" for score in scores)
            payload = f"{fmean(ours) / 1e6:.1f}" if ours[0] else ""
            cells = [
                noise,
                method,
                each,
                f"{fmean(scores):.2f}",
                f"{fmean(sent) / 1e6:.1f}",
                payload,
            ]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


def at_sockets(arguments):
    print("| method | accuracy | socket bytes | bytes of models |")
    for method in arguments.methods:
        with tempfile.TemporaryDirectory() as scratch, offline(Path(scratch)) as net:
            log, link = Path(scratch, "log.jsonl"), SuperLink(net)
            relays = [Relay(net, link.port) for _ in range(NODES)]
            for partition, relay in enumerate(relays):
                link.add_node(partition, relay.port)
            config = {
                "workload": arguments.workload,
                "data-dir": str(Path(arguments.data_dir).resolve()),
                "images": arguments.images or 300 * NODES,
                "num-server-rounds": (rounds := arguments.rounds or 3),
                "fedahp-method": method,
                "fedahp-log": str(log),
            }
            output = link.start_run(EXAMPLES / "flower-secure", config).wait(3600)
            if output.count("Secure aggregation completed") != rounds:
                raise RuntimeError(f"A round failed:\n{output}")
            counted = sum(sum(relay.counts()) for relay in relays)
            records = map(json.loads, log.read_text().splitlines() if log.exists() else ())
            ours = sum(r.get("bytes_up", 0) + r.get("bytes_down", 0) for r in records)
        accuracy = re.findall(r"'accuracy': ([\d.]+)", output)[-1]
        print(f"| {method} | {accuracy} | {counted:,} | {ours:,} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["secure", "central", "local", "sockets"])
    parser.add_argument("--workload", default="wide")
    parser.add_argument("--data-dir", default="data")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--images", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[20])
    parser.add_argument("--noise", type=float, nargs="+", default=[0.0])
    parser.add_argument("--methods", nargs="+", default=["off", "fedahp"])
    parser.add_argument("--start", default="send")
    arguments = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    (at_sockets if arguments.what == "sockets" else in_process)(arguments)


if __name__ == "__main__":
    main()
