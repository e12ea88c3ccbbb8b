"""Jobs that no constant was tuned on, for `figures`. They run as those of `other_jobs` do."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, huber_loss, normalize

from tests.benchmarks import other_jobs


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 192), nn.SiLU(), nn.Linear(192, 48)) for _ in range(2)
        )
        self.sharpness = nn.Parameter(torch.tensor(2.0))

    def forward(self, views):
        first, second = (normalize(tower(views[:, i])) for i, tower in enumerate(self.towers))
        return first @ second.T * self.sharpness.exp()


def contrastive():
    """Two towers match two noisy views of one thing, with a learned temperature and AdamW."""
    things = torch.randn(9000, 12)
    views = torch.stack([(things @ torch.randn(12, 64) / 2).tanh() for _ in range(2)], 1)
    views += 0.8 * torch.randn_like(views)

    def loss(matches, _):
        return cross_entropy(matches, torch.arange(len(matches)))

    return Towers(), views, things, loss, lambda p: torch.optim.AdamW(p, 1e-3)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(32, 6)
        self.inner = nn.Parameter(torch.randn(6, 32, 96) / 32**0.5)
        self.outer = nn.Parameter(torch.randn(6, 96, 10) / 96**0.5)

    def forward(self, x):
        scores = self.gate(x)
        shares = scores.masked_fill(scores < scores.topk(2).values[:, 1:], -torch.inf).softmax(1)
        return ((x @ self.inner).relu() @ self.outer * shares.T[..., None]).sum(0)


def experts():
    """A mixture with top-2 routing and Adamax. Each region of the inputs has its own rule."""
    regions = torch.randint(6, (9000,))
    offsets = torch.randn(9000, 32)
    scores = (offsets[:, None, :4] @ torch.randn(6, 4, 10)[regions])[:, 0]
    y = (scores + 0.3 * torch.randn(9000, 10)).argmax(1)
    x = torch.randn(6, 32)[regions] + offsets
    return Experts(), x, y, cross_entropy, lambda p: torch.optim.Adamax(p, 1e-2)


class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(8, 64), nn.Linear(128, 64), nn.Linear(128, 64)])
        self.norms = nn.ModuleList(nn.BatchNorm1d(64) for _ in self.layers)
        self.head = nn.Linear(64, 1)

    def forward(self, graphs):
        edges, nodes = graphs.split([10, 4], 2)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            nodes = norm(layer(torch.cat([nodes, edges @ nodes], 2)).mT).mT.relu()
        return self.head(nodes.mean(1))


def graphs():
    """Message passing under BatchNorm predicts a graph's energy, by SGD with weight decay."""
    edges, nodes = (torch.rand(6000, 10, 10) < 0.3).float().triu(1), torch.randn(6000, 10, 4)
    edges = edges + edges.mT
    y = (nodes * (edges @ nodes).tanh()).sum((1, 2))[:, None] / 6 + 0.3 * torch.randn(6000, 1)

    def optimizer(parameters):
        return torch.optim.SGD(parameters, 0.05, 0.9, weight_decay=5e-4)

    return MessagePassing(), torch.cat([edges, nodes], 2), y, huber_loss, optimizer


JOBS = {job.__name__: job for job in (contrastive, experts, graphs)}


def run(name, seed, _, **options):
    return other_jobs.train_on(JOBS[name], 60, seed, options)
