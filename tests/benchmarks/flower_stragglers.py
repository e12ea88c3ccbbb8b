"""The wall-clock time to an accuracy on a SuperLink and two SuperNodes, one of them slow.

    python -m tests.benchmarks.flower_stragglers

A slow processor adds a wait in proportion to the steps and the size that the node really trains.
A thin link is a relay that limits the node's sockets. This file is also the Flower app.
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn

import fedahp_flower
import fedahp_plugins as ahp

NODES, SLOW_NODE, HELD_OUT = 2, 1, 300
#: The method, the slow node's extra seconds for the whole model, and its Mbit/s.
FLEETS = {"processor": ("fedahp", 40, 0), "link": ("fedavg", 0, 0.5), "even": ("fedahp", 0, 0)}
#: With cuts ruled out, "polling" shows what is due to our asking for replies more often.
SETTINGS = {
    "off": {"fedahp-stragglers": False},
    "polling": {"fedahp-stragglers": True, "fedahp-min-keep": 1.0, "fedahp-min-steps": 1.0},
    "on": {"fedahp-stragglers": True},
}
PROJECT = """
[project]
name = "stragglers"
version = "1.0.0"
[tool.flwr.app]
publisher = "fedahp"
[tool.flwr.app.components]
serverapp = "app:server"
clientapp = "app:client"
[tool.flwr.app.config]
"""

client = ClientApp(mods=[fedahp_flower.fedahp_mod])
server = ServerApp()


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 384), nn.ReLU(), nn.Linear(384, 10)
    )


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


@client.train()
def train(message, context):
    model, node = make_model(), context.node_config["partition-id"]
    whole = size(model)
    ahp.load_state_dict(model, message.content["arrays"].to_torch_state_dict())
    pixels, labels = (t[HELD_OUT + node :: NODES] for t in torch.load(context.run_config["data"]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    batches = torch.randperm(len(labels)).split(16)
    for batch in ahp.budgeted(batches):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(pixels[batch]), labels[batch])
        loss.backward()
        optimizer.step()
    share = size(model) / whole * len(ahp.budgeted(batches)) / len(batches)
    if node == SLOW_NODE:
        time.sleep(context.run_config["slowness"] * share)
    metrics = {"num-examples": len(labels), "loss": loss.item(), "node": node, "share": share}
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord(metrics)}
    return Message(RecordDict(content), reply_to=message)


@server.main()
def serve(grid, context):
    config, clock, accuracies, shares = context.run_config, [], [], []
    pixels, labels = (tensor[:HELD_OUT] for tensor in torch.load(config["data"]))

    def evaluate(_, arrays):
        model = make_model()
        model.load_state_dict(arrays.to_torch_state_dict())
        accuracies.append((model(pixels).argmax(1) == labels).float().mean().item())
        clock.append(time.monotonic())
        return MetricRecord({"accuracy": accuracies[-1]})

    def note_shares(replies, _):
        shares.append(sorted((r["metrics"]["node"], r["metrics"]["share"]) for r in replies))
        return MetricRecord()

    strategy = FedAvg(fraction_evaluate=0.0, train_metrics_aggr_fn=note_shares)
    strategy = fedahp_flower.FedAHPStrategy(strategy, make_model(), (pixels[:1],), config)
    initial = ArrayRecord(make_model().state_dict())
    strategy.start(grid, initial, config["rounds"], evaluate_fn=evaluate)
    Path(config["result"]).write_text(json.dumps([clock, accuracies, shares]))


def measure(directory, fleet, setting, rounds):
    # Here, so that the app does not import them with every message.
    from sklearn.datasets import load_digits

    from tests.flower.cluster import SuperLink, offline
    from tests.hosts.relay import Relay

    method, slowness, mbit = FLEETS[fleet]
    app, data, result = directory / "app", directory / "digits.pt", directory / "result.json"
    config = {"rounds": rounds, "slowness": slowness, "data": str(data), "result": str(result)}
    config |= {"fedahp-method": method, **SETTINGS[setting]}
    pixels, labels = load_digits(return_X_y=True)
    torch.save((torch.tensor(pixels / 16).float(), torch.tensor(labels)), data)
    app.mkdir()
    shutil.copy(__file__, app / "app.py")
    declared = "".join(f"{key} = {json.dumps(value)}\n" for key, value in config.items())
    (app / "pyproject.toml").write_text(PROJECT + declared)
    with offline(directory) as net:
        link = SuperLink(net)
        for node in range(NODES):
            thin = mbit and node == SLOW_NODE
            link.add_node(node, Relay(net, link.port, mbit).port if thin else None)
        output = link.start_run(app, config).wait(3600)
    if output.count(f"Received {NODES} results and 0 failures") != rounds or not result.exists():
        raise RuntimeError(f"A node missed a round:\n{output}")
    clock, accuracies, shares = json.loads(result.read_text())
    cells = [fleet, setting, ", ".join(f"{end - clock[0]:.0f}" for end in clock[1:])]
    cells += [", ".join(f"{100 * accuracy:.1f}" for accuracy in accuracies[1:])]
    cells += [", ".join(f"{each[node][1]:.0%}" for each in shares) for node in range(NODES)]
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--fleets", nargs="+", choices=FLEETS, default=["processor", "link"])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=["off", "on"])
    arguments = parser.parse_args()
    print("| slow | stragglers | seconds so far | accuracy | quick node's work | slow node's |")
    for fleet in arguments.fleets:
        for setting in arguments.settings:
            with tempfile.TemporaryDirectory() as scratch:
                measure(Path(scratch), fleet, setting, arguments.rounds)


if __name__ == "__main__":
    main()
