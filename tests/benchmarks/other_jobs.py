"""Small jobs of many kinds, for `figures`. Five of twenty clients are in a round.

The score is a held-out loss, averaged over the last tenth of the rounds.
"""

import argparse
import inspect
import tarfile
import typing
from statistics import fmean

import torch
from torch import nn
from torch.nn.functional import cross_entropy, huber_loss, mse_loss, normalize

import fedahp_plugins as ahp
from fedahp_loop import Federation
from tests.structure.zoo import UNet


def regression():
    """A smooth function with almost no noise, so the fit can become very exact."""
    x = torch.randn(6000, 10)
    y = (x[:, :1] * x[:, 1:2] + x[:, 2:3].sin() + 0.5 * x[:, 3:4]) + 0.02 * torch.randn(6000, 1)
    layers = [nn.Linear(10, 160), nn.ReLU(), nn.Linear(160, 160), nn.ReLU(), nn.Linear(160, 1)]
    return nn.Sequential(*layers), x, y, mse_loss, lambda p: torch.optim.SGD(p, 0.01, 0.9)


class Characters(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(128, 32), nn.Linear(96, 128)
        self.lstm = nn.LSTM(32, 96, batch_first=True)

    def forward(self, text):
        return self.head(self.lstm(self.embed(text))[0]).transpose(1, 2)


def language():
    """The next character of Python's own argparse.py, with Adam."""
    text = torch.tensor(list(inspect.getsource(argparse).encode("ascii", "ignore")))
    lines = text[: len(text) // 17 * 17].view(-1, 17)
    lines = lines[torch.randperm(len(lines))]
    return (
        Characters(),
        lines[:, :-1],
        lines[:, 1:],
        cross_entropy,
        lambda p: torch.optim.Adam(p, 3e-3),
    )


def transformer():
    """Which feature holds a short sequence's largest value, with AdamW."""
    x = torch.randn(6000, 8, 4)
    y = x.amax(1).argmax(1)
    block = nn.TransformerEncoderLayer(48, 4, 192, 0, batch_first=True)
    model = nn.Sequential(nn.Linear(4, 48), block, nn.Flatten(), nn.Linear(8 * 48, 4))
    return model, x, y, cross_entropy, lambda p: torch.optim.AdamW(p, 1e-3)


def segmentation():
    """A U-Net finds the discs in a noisy picture, with RMSprop."""
    grid = torch.stack(torch.meshgrid(*[torch.arange(16.0)] * 2, indexing="ij"))
    centres, radii = 16 * torch.rand(2280, 3, 2, 1, 1), 1 + 3 * torch.rand(2280, 3, 1, 1)
    y = ((grid - centres).norm(dim=2) < radii).any(1).long()
    x = y[:, None] * torch.rand(2280, 3, 1, 1) + torch.randn(2280, 3, 16, 16)
    return UNet(), x, y, cross_entropy, lambda p: torch.optim.RMSprop(p, 3e-4)


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(2000, 16), nn.Embedding(500, 16)
        for table in self.users, self.items:
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, pairs):
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)


def recommender():
    """Matrix factorisation, with Adagrad. Each client has its own users, and so its own rows."""
    x = torch.stack([torch.randint(2000, (41000,)), torch.randint(500, (41000,))], 1)
    x[1000:] = x[1000:][x[1000:, 0].argsort()]
    y = (torch.randn(2000, 3)[x[:, 0]] * torch.randn(500, 3)[x[:, 1]]).sum(1)
    y += 0.5 * torch.randn(len(y))
    return Factors(), x, y, mse_loss, lambda p: torch.optim.Adagrad(p, 0.1)


class Sentences(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.config.hidden_size, 4)

    def forward(self, tokens):
        return self.head(self.encoder(tokens, tokens > 0).last_hidden_state[:, 0])


def pretrained():
    """MiniLM, from huggingface.co, learns which module a line is from. Its head learns faster."""
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    sources = [inspect.getsource(module) for module in (argparse, inspect, tarfile, typing)]
    lines = [(x, n) for n, text in enumerate(sources) for x in text.splitlines() if len(x) > 45]
    texts, labels = zip(*(lines[i] for i in torch.randperm(len(lines))[:2280]), strict=True)
    options = {"padding": True, "truncation": True, "max_length": 12, "return_tensors": "pt"}
    x = AutoTokenizer.from_pretrained(name)(list(texts), **options)["input_ids"]

    def optimizer(parameters):
        *body, weight, bias = parameters
        groups = [{"params": body}, {"params": [weight, bias], "lr": 2e-3}]
        return torch.optim.AdamW(groups, 5e-5, fused=True)

    model = Sentences(AutoModel.from_pretrained(name, add_pooling_layer=False))
    return model, x, torch.tensor(labels), cross_entropy, optimizer


def autoencoder():
    """One-dimensional convolutions under GroupNorm clean up noisy waves, with NAdam."""
    time = torch.linspace(0, 6.3, 32)
    clean = (time * torch.randint(1, 5, (4200, 2, 1)) + 6.3 * torch.rand(4200, 2, 1)).sin()
    clean = clean.sum(1, keepdim=True)
    layers = [nn.Conv1d(1, 32, 5, 2, 2), nn.GroupNorm(4, 32), nn.GELU(), nn.Conv1d(32, 64, 5, 1, 2)]
    model = nn.Sequential(*layers, nn.GELU(), nn.ConvTranspose1d(64, 1, 4, 2, 1))
    noisy = clean + 0.5 * torch.randn_like(clean)
    return model, noisy, clean, mse_loss, lambda p: torch.optim.NAdam(p, 2e-3)


def bag_of_words():
    """A linear classifier on word counts, most of whose columns are rare, with plain SGD."""
    topics = torch.rand(8, 3000) ** 4 / torch.arange(10, 3010)
    y = torch.randint(8, (7000,))
    words = torch.multinomial(topics[y], 12, replacement=True)
    x = torch.zeros(7000, 3000).scatter_add_(1, words, torch.ones(words.shape))
    return nn.Linear(3000, 8), x, y, cross_entropy, lambda p: torch.optim.SGD(p, 0.5)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(3, 48, 2, batch_first=True), nn.Linear(48, 3)

    def forward(self, past):
        return self.head(self.gru(past)[0][:, -1])


def forecast():
    """A stacked GRU predicts a noisy nonlinear system's next state, with Nesterov momentum."""
    mixing, states = 1.5 * torch.linalg.qr(torch.randn(3, 3))[0], [torch.randn(5000, 3)]
    for _ in range(8):
        states.append((states[-1] @ mixing).sin() + 0.1 * torch.randn(5000, 3))
    x = torch.stack(states[:-1], 1) + 0.2 * torch.randn(5000, 8, 3)

    def optimizer(parameters):
        return torch.optim.SGD(parameters, 0.1, 0.9, nesterov=True)

    return Forecaster(), x, states[-1], mse_loss, optimizer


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


ROUNDS = {regression: 80, language: 80, transformer: 80}
ROUNDS |= {segmentation: 60, recommender: 80, pretrained: 20}
ROUNDS |= {autoencoder: 50, bag_of_words: 50, forecast: 50}
ROUNDS |= {contrastive: 60, experts: 60, graphs: 60}
JOBS = {job.__name__: job for job in ROUNDS}
QUICK = [name for name in JOBS if name not in ("segmentation", "pretrained")]


def run(name, seed, _, **options):
    return train_on(JOBS[name], ROUNDS[JOBS[name]], seed, options)


def train_on(job, rounds, seed, options):
    torch.manual_seed(seed)
    model, x, y, loss_of, make_optimizer = job()
    shards = torch.arange(1000, len(x)).chunk(20)

    def train(client, local):
        optimizer = make_optimizer(local.parameters())
        for batch in shards[client].split(32):
            optimizer.zero_grad()
            loss = loss_of(local(x[batch]), y[batch])
            loss.backward()
            optimizer.step()
        return len(shards[client]), loss.item()

    @torch.no_grad()
    def evaluate(shared):
        steering, test = (loss_of(shared(x[part]), y[part]) for part in torch.arange(1000).chunk(2))
        return {"loss": steering, "test_loss": test}

    config = ahp.Config(num_rounds=rounds, seed=seed, **options)
    federation, draws = Federation(model, (x[:2],), config), torch.Generator().manual_seed(seed)
    cohorts = [torch.randperm(20, generator=draws)[:5].tolist() for _ in range(rounds)]
    reports = [federation.round(cohort, train, evaluate) for cohort in cohorts]
    loss = fmean(report.metrics["test_loss"] for report in reports[-rounds // 10 :])
    return loss, federation.server.totals.saving
