"""What unordered pruning costs a rare class: `python -m tests.benchmarks.rare_class DATA_DIR`.

Each digit of MNIST in turn is a fiftieth as common as the others, also in the score that
steers pruning. The test set is balanced.
"""

import sys

import numpy as np
import torch
from torch import nn
from torch.nn.functional import avg_pool2d, cross_entropy

import fedahp_plugins as ahp
from fedahp_loop import Federation
from fedahp_plugins.lab import data

ROUNDS, HELD_OUT = 60, 2000
ARMS = {"fedavg": {"method": "fedavg"}, "defaults": {}, "by the loss": {"metric": "loss"}}


def tensors(images):
    pixels = avg_pool2d(torch.from_numpy(images.pixels) / 255, 2).flatten(1)
    return (pixels - 0.13) / 0.3, torch.from_numpy(images.labels)


def measure(train, test, seed, options):
    """Accuracy, the recall of the digit `seed`, and the share of the parameters left."""
    torch.manual_seed(seed)
    x, y = (each[(train[1] != seed) | (torch.arange(len(each)) % 50 == 0)] for each in train)
    model = nn.Sequential(nn.Linear(196, 256), nn.ReLU(), nn.Linear(256, 10))
    shards, whole = torch.arange(HELD_OUT, len(y)).chunk(3), model[0].out_features

    def fit(client, model):
        optimizer, shard = torch.optim.SGD(model.parameters(), 0.2), shards[client]
        for rows in shard[torch.randint(len(shard), (15, 64), generator=draws)]:
            optimizer.zero_grad()
            loss = cross_entropy(model(x[rows]), y[rows])
            loss.backward()
            optimizer.step()
        return len(shard), loss.item()

    def evaluate(model):
        logits, labels = model(x[:HELD_OUT]), y[:HELD_OUT]
        accuracy = (logits.argmax(1) == labels).float().mean()
        return {"accuracy": accuracy.item(), "loss": cross_entropy(logits, labels).item()}

    draws = torch.Generator().manual_seed(seed)
    federation = Federation(model, (x[:2],), ahp.Config(seed=seed, num_rounds=ROUNDS, **options))
    for _ in range(ROUNDS):
        federation.round(range(3), fit, evaluate)
    final = federation.finish()
    hits = (final(test[0]).argmax(1) == test[1]).float()
    return hits.mean().item(), hits[test[1] == seed].mean().item(), final[0].out_features / whole


if __name__ == "__main__":
    torch.set_num_threads(1)
    train, test = data.load("mnist", sys.argv[1], None)
    train, test = tensors(train[:20_000]), tensors(test)
    for arm, options in ARMS.items():
        runs = 100 * np.array([measure(train, test, seed, options) for seed in range(10)])
        accuracy, recall, size = runs.T
        print(f"{arm}: accuracy {accuracy.mean():.2f}, size {size.round()}", end=", ")
        print(f"recall {recall.mean():.1f} {recall.round(1)}", flush=True)
