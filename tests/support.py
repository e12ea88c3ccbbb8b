"""Small models, data and rounds for the tests."""

import copy

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import fedahp_plugins as ahp
from fedahp_loop import Federation

X = torch.randn(2, 8, generator=torch.Generator().manual_seed(0))


def mlp(hidden=24, norm=False):
    torch.manual_seed(0)
    middle = [nn.BatchNorm1d(hidden)] if norm else []
    return nn.Sequential(nn.Linear(8, hidden), *middle, nn.ReLU(), nn.Linear(hidden, 3))


def blobs(client, size=None):
    """Three classes. Clients differ in their data and in how much they have."""
    noise = torch.Generator().manual_seed(1000 + int(client))
    labels = torch.randint(3, (size or 20 + int(client) % 4 * 10,), generator=noise)
    return torch.randn(len(labels), 8, generator=noise) + 2 * torch.eye(3, 8)[labels], labels


class Residual(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.stem = nn.Linear(8, width)
        self.branch = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.branch(x)).relu())


def train(client, model, steps=3):
    inputs, labels = blobs(client)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.2)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = cross_entropy(model(inputs.to(next(model.parameters()).dtype)), labels)
        loss.backward()
        optimizer.step()
    return len(labels), loss.item()


@torch.no_grad()
def accuracy(model):
    inputs, labels = blobs(999, 1000)
    return (model.eval()(inputs).argmax(1) == labels).float().mean().item()


def federation(model=None, plugins=(), **options):
    return Federation(model or mlp(), (X,), ahp.Config(**options), plugins)


def server(model=None, plugins=(), **options):
    return ahp.Server(model or mlp(), (X,), ahp.Config(**options), plugins)


def trained_upload(client, download, client_id=0, model=None):
    local = copy.deepcopy(model) if model else mlp()
    ahp.load_state_dict(local, client.receive(download))
    count, loss = train(client_id, local)
    return client.send(local.state_dict(), num_examples=count, loss=loss, seconds=1.0)


def play(server, clients, evaluate=None, model=None):
    """One round with `clients`, a dict by id."""
    server.begin_round(clients)
    for name, client in clients.items():
        server.receive(name, trained_upload(client, server.send(name), name, model))
    return server.end_round(evaluate)


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_same(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


def kinds(report):
    return [event.kind for event in report.events]
