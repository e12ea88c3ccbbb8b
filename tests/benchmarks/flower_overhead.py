"""Processor time of a round under Flower, with training left out, with us and without.

    python -m tests.benchmarks.flower_overhead

A server and two nodes share one process and one core. Messages and the nodes' state go through
protobuf, but through no socket.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from fedahp_flower import FedAHPStrategy, fedahp_mod
from tests.flower.cluster import offline
from tests.flower.local import LocalGrid
from tests.hosts.overhead import CLIENTS, HEADING, MODELS, Meter


def measure(name, method):
    torch.set_num_threads(1)
    build, rounds = MODELS[name]
    (model, example), meter = build(), Meter()
    app = ClientApp(mods=[] if method == "off" else [fedahp_mod])

    @app.train()
    def train(message, context):
        grid.sent.clear()  # it would keep every model
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        meter.train(model)
        metrics = MetricRecord({"num-examples": 1, "loss": 1 + context.node_config["partition-id"]})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    grid, options = LocalGrid([app] * CLIENTS), {"fedahp-method": method}
    strategy = FedAHPStrategy(FedAvg(fraction_evaluate=0.0), model, (example,), options)
    result = strategy.start(grid, ArrayRecord(model.state_dict()), rounds)
    assert all("loss" in result.train_metrics_clientapp[n + 1] for n in range(rounds))
    print(meter.row(name, method))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--methods", nargs="+", default=["off", "fedahp"])
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        return measure(*arguments.one)
    print(HEADING)
    root = {"PYTHONPATH": str(Path(__file__).parents[2])}
    with tempfile.TemporaryDirectory() as scratch, offline(Path(scratch)) as net:
        for name in arguments.models:
            for method in arguments.methods:
                command = [sys.executable, "-m", __spec__.name, "--one", name, method]
                print(net.run("job", command, 3600, root).splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
