"""The defaults against FedAvg on jobs of other kinds: `python -m tests.benchmarks.other_jobs`.

Each prints its held-out loss, averaged over the last tenth of the rounds.
"""

import argparse
import inspect
from statistics import fmean

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import fedahp_plugins as ahp
from fedahp_loop import Federation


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


def run(job, rounds, **options):
    torch.manual_seed(0)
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

    federation = Federation(model, (x[:2],), ahp.Config(num_rounds=rounds, **options))
    draws = torch.Generator().manual_seed(0)
    cohorts = [torch.randperm(20, generator=draws)[:5].tolist() for _ in range(rounds)]
    reports = [federation.round(cohort, train, evaluate) for cohort in cohorts]
    loss = fmean(report.metrics["test_loss"] for report in reports[-rounds // 10 :])
    saving = sum(r.bytes_float32 for r in reports) / sum(r.bytes_up + r.bytes_down for r in reports)
    return f"loss {loss:.4f}, {saving:.1f}x fewer bytes, {reports[-1].parameters:,} parameters"


if __name__ == "__main__":
    torch.set_num_threads(1)
    for job in regression, language, transformer:
        for method in "fedavg", "fedahp":
            print(job.__name__, method, run(job, 80, method=method), flush=True)
