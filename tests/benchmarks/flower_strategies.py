"""Flower's strategies with us off and on, for `figures`.

Ten nodes train an MLP on 3,000 images of Fashion-MNIST, in one process. Half of a node's images
are of one class. The faulty node sends its update reversed, and five times as large.
"""

import gc
import logging
from statistics import fmean

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flower
from torch import nn
from torch.nn.functional import cross_entropy
from torchvision.datasets import FashionMNIST

from fedahp_flower import FedAHPStrategy, fedahp_mod
from tests.flower.local import LocalGrid

NODES, IMAGES, ROUNDS, SCORED_ROUNDS, RATE = 10, 3000, 25, 5, 0.05


STRATEGIES = {
    "FedAvg": (flower.FedAvg, {}),
    "FedProx": (flower.FedProx, {"proximal_mu": 0.1}),
    "FedAvgM": (flower.FedAvgM, {"server_momentum": 0.7}),
    "FedAdam": (flower.FedAdam, {"eta": 0.01}),
    "FedYogi": (flower.FedYogi, {}),
    "FedAdagrad": (flower.FedAdagrad, {"eta": 0.02}),
    "FedMedian": (flower.FedMedian, {}),
    "FedTrimmedAvg": (flower.FedTrimmedAvg, {}),
    "Krum": (flower.Krum, {"num_malicious_nodes": 1}),
    "MultiKrum": (flower.MultiKrum, {"num_malicious_nodes": 1, "num_nodes_to_select": 7}),
    "Bulyan": (flower.Bulyan, {"num_malicious_nodes": 1}),
    "QFedAvg": (flower.QFedAvg, {"client_learning_rate": RATE}),
}
ROBUST = ("FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum", "Bulyan")
JOBS = [f"{name}, one faulty" if name in ROBUST else name for name in STRATEGIES]


def load(directory, train, count):
    data = FashionMNIST(directory, train, download=True)
    return data.data[:count].flatten(1) / 127.5 - 1, data.targets[:count]


def shards(labels):
    mixed, rest = torch.randperm(len(labels)).chunk(2)
    by_class = rest[labels[rest].argsort(stable=True)]
    return [torch.cat(p) for p in zip(mixed.chunk(NODES), by_class.chunk(NODES), strict=True)]


def client_app(model, images, labels, seed, faulty):
    app, rows = ClientApp(mods=[fedahp_mod]), shards(labels)

    @app.train()
    def train(message, context):
        node, config = context.node_config["partition-id"], message.content["config"]
        start = message.content["arrays"].to_torch_state_dict()
        model.load_state_dict(start)
        torch.manual_seed(hash((seed, node, config["server-round"])))
        optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
        for batch in rows[node][torch.randperm(len(rows[node]))].split(30):
            optimizer.zero_grad()
            losses.append(cross_entropy(model(images[batch]), labels[batch]))
            losses[-1].backward()
            for name, weight in model.named_parameters() if "proximal-mu" in config else ():
                weight.grad += config["proximal-mu"] * (weight.detach() - start[name])
            optimizer.step()
        state = model.state_dict()
        if faulty and node == 0:
            state = {name: start[name] - 5 * (state[name] - start[name]) for name in state}
        loss = fmean(loss.item() for loss in losses)
        metrics = MetricRecord({"train_loss": loss, "num-examples": len(rows[node])})
        content = RecordDict({"arrays": ArrayRecord(state), "metrics": metrics})
        return Message(content, reply_to=message)

    return app


def run(job, seed, folder, method, start):
    """Test accuracy in percent over the last rounds, and the saving in messages as protobuf."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    gc.freeze()  # some of the rules collect garbage for each reply
    name, _, faulty = job.partition(",")
    train, test = load(folder, True, IMAGES), load(folder, False, 10_000)
    options = {"fedahp-method": "off" if method == "fedavg" else method, "fedahp-start": start}
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    initial, accuracies = ArrayRecord(model.state_dict()), {}
    grid = LocalGrid([client_app(model, *train, seed, faulty)] * NODES)

    @torch.no_grad()
    def evaluate(number, arrays):
        if number > ROUNDS - SCORED_ROUNDS:  # it returns nothing, so test data steers nothing
            model.load_state_dict(arrays.to_torch_state_dict())
            accuracies[number] = (model(test[0]).argmax(1) == test[1]).float().mean().item()

    kind, settings = STRATEGIES[name]
    strategy = FedAHPStrategy(
        kind(fraction_evaluate=0, **settings), run_config=options | {"fedahp-seed": seed}
    )
    strategy.start(grid, initial, ROUNDS, evaluate_fn=evaluate)
    float32 = 8 * NODES * ROUNDS * sum(weight.numel() for weight in model.parameters())
    return 100 * fmean(accuracies.values()), float32 / grid.bytes["train"]
