"""Jobs that bear little coding noise, for `figures`.

Every client is in every round. The score is the final accuracy in percent, or the loss.
"""

import math
from functools import partial

import numpy as np
import torch
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn
from torch.nn.functional import avg_pool2d, cross_entropy, mse_loss

import fedahp_plugins as ahp
from fedahp_loop import Federation
from fedahp_plugins.lab import data
from fedahp_plugins.lab.partition import partition


def small_images(folder):
    """Fashion-MNIST at half size: (inputs, labels) to train on, and to test on."""
    return [
        (avg_pool2d(torch.from_numpy(s.pixels) / 90 - 0.7, 2).flatten(1), torch.tensor(s.labels))
        for s in data.load("fashion-mnist", folder, None)
    ]


def accuracy(test, model):
    return 100 * (model(test[0]).argmax(1) == test[1]).float().mean().item()


def descend(model, shard, optimizer, steps, batch=64, loss=cross_entropy):
    for rows in torch.randint(len(shard[1]), (steps, batch)):
        optimizer.zero_grad()
        loss(model(shard[0][rows]), shard[1][rows]).backward()
        optimizer.step()


def adam_silos(seed, folder):
    (x, y), test = small_images(folder)
    parts = partition(y[:16_000].numpy(), 4, "dirichlet", 0.5, np.random.default_rng(seed))
    hidden = nn.Linear(196, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()

    def train(model, shard, _):
        descend(model, shard, torch.optim.Adam(model.parameters()), 60)

    shards = [(x[part], y[part]) for part in parts]
    return nn.Sequential(*hidden, nn.Linear(256, 10)), shards, 15, train, partial(accuracy, test)


def dominant_client(_, folder):
    """It has 95% of the data, and 24 others share the rest."""
    (x, y), test = small_images(folder)
    sizes = [19_000] + [42] * 24
    shards = list(zip(x[: sum(sizes)].split(sizes), y[: sum(sizes)].split(sizes), strict=True))

    def train(model, shard, _):
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        descend(model, shard, optimizer, math.ceil(len(shard[1]) / 64))

    model = nn.Sequential(nn.Linear(196, 128), nn.ReLU(), nn.Linear(128, 10))
    return model, shards, 15, train, partial(accuracy, test)


def rare_tokens(*_):
    """Each token has a class. Only those seen ten times or fewer are tested."""
    classes = torch.randint(4, (5000,))
    corpus = torch.arange(1.0, 5001).reciprocal().multinomial(40_000, replacement=True)
    known, counts = corpus.unique(return_counts=True)
    rare = known[counts <= 10]
    table = nn.EmbeddingBag.from_pretrained(0.02 * torch.randn(5000, 16), freeze=False)

    def train(model, shard, _):
        descend(model, shard, torch.optim.SGD(model.parameters(), 2), 10, 512)

    shards = [(part[:, None], classes[part]) for part in corpus.chunk(8)]
    score = partial(accuracy, (rare[:, None], classes[rare]))
    return nn.Sequential(table, nn.Linear(16, 4)), shards, 15, train, score


def exact_regression(*_):
    """Linear, with little label noise and a cosine schedule."""
    x, truth = torch.randn(5, 1000, 196), torch.randn(196, 128) / 14
    test, *shards = zip(x, x @ truth + 0.03 * torch.randn(5, 1000, 128), strict=True)

    def train(model, shard, share):
        optimizer = torch.optim.SGD(model.parameters(), 8 * math.cos(share * math.pi / 2) ** 2)
        descend(model, shard, optimizer, 5, 128, mse_loss)

    return nn.Linear(196, 128), shards, 120, train, lambda m: mse_loss(m(test[0]), test[1]).item()


def dp_sgd(seed, folder):
    """Each example's gradient is clipped and noised, by Opacus. The codec is not told."""
    (x, y), test = small_images(folder)
    parts = partition(y[:20_000].numpy(), 8, "dirichlet", 0.5, np.random.default_rng(seed))

    def train(model, shard, _):
        private = GradSampleModuleFastGradientClipping(model, max_grad_norm=1)
        options = {"noise_multiplier": 1, "max_grad_norm": 1, "expected_batch_size": 64}
        optimizer = DPOptimizerFastGradientClipping(
            torch.optim.SGD(model.parameters(), 1), **options
        )
        loss = DPLossFastGradientClipping(private, optimizer, nn.CrossEntropyLoss())
        descend(private, shard, optimizer, 10, loss=loss)
        private.to_standard_module()

    shards = [(x[part], y[part]) for part in parts]
    model = nn.Sequential(nn.Linear(196, 128), nn.ReLU(), nn.Linear(128, 10))
    return model, shards, 30, train, partial(accuracy, test)


JOBS = {
    job.__name__: job
    for job in (adam_silos, dominant_client, rare_tokens, exact_regression, dp_sgd)
}


def run(name, seed, folder, **options):
    torch.manual_seed(seed)
    model, shards, rounds, train, score = JOBS[name](seed, folder)
    federation = Federation(model, (shards[0][0][:2],), ahp.Config(seed=seed, **options))

    def turn(number, client, local):
        torch.manual_seed(hash((seed, number, client)) % 2**31)
        train(local, shards[client], number / rounds)
        return len(shards[client][1]), None

    for number in range(rounds):
        federation.round(range(len(shards)), partial(turn, number))
    with torch.no_grad():
        return score(federation.finish()), federation.server.totals.saving
