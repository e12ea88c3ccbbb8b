"""A tiny image task, and the same job in the plain loop. It imports no FedML."""

import numpy as np
import torch
from torch import nn

import fedahp_plugins as ahp
from fedahp_loop import Federation

LEARNING_RATE = 0.1


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(8 * 36, 96),
        nn.ReLU(),
        nn.Linear(96, 4),
    )


def make_dataset(clients):
    """FedML's list of eight. Clients differ in size, so that weighting matters."""
    random = torch.Generator().manual_seed(1)
    centres = torch.randn(4, 1, 6, 6, generator=random)

    def batches(count):
        labels = torch.randint(4, (count, 16), generator=random)
        return [(centres[y] + 2 * torch.randn(16, 1, 6, 6, generator=random), y) for y in labels]

    train = {client: batches(2 + client) for client in range(clients)}
    test = {client: batches(2) for client in range(clients)}
    sizes = {client: 16 * len(data) for client, data in train.items()}
    every_train = [batch for data in train.values() for batch in data]
    every_test = [batch for data in test.values() for batch in data]
    return [sum(sizes.values()), 32 * clients, every_train, every_test, sizes, train, test, 4]


def fit(model, batches, optimizer=None):
    """As FedML's default trainer does. Gives the last loss."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), LEARNING_RATE)
    model.train()
    for x, y in batches:
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    return loss.item()


@torch.no_grad()
def accuracy(model, batches):
    model.eval()
    return sum(int((model(x).argmax(1) == y).sum()) for x, y in batches) / (16 * len(batches))


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


class PruneAfter:
    name = "prune-after"

    def __init__(self, round_number, ratio=0.25):
        self._round, self._ratio = round_number, ratio

    @ahp.hookimpl
    def on_round_end(self, run):
        if run.round == self._round:
            run.prune(self._ratio)


def sampled(seed, clients, per_round):
    """The cohort that FedML draws."""
    if clients == per_round:
        return list(range(clients))
    return np.random.RandomState(seed).choice(clients, per_round, replace=False).tolist()


def plain_loop(*arguments, **options):
    """The final state dict."""
    return federation(*arguments, **options).model.state_dict()


def federation(cohorts, clients, prune_after, with_loss=False, **options):
    """After its last round."""
    _, _, _, test, sizes, train, _, _ = make_dataset(clients)
    config = ahp.Config(num_rounds=len(cohorts), **options)
    loop = Federation(make_model(), (test[0][0][:1],), config, [PruneAfter(prune_after)])

    def train_client(client, model):
        loss = fit(model, train[client])
        return sizes[client], loss if with_loss else None

    for cohort in cohorts:
        loop.round(cohort, train_client, lambda model: accuracy(model, test))
    loop.finish()
    return loop
