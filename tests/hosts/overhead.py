"""Split a round's processor time between our core and the rest, with training left out."""

import time
from inspect import ismethod

import numpy as np
import torch
from torch import nn

import fedahp_plugins as ahp
from fedahp_plugins.lab import models

CLIENTS = 2
#: For each: the model and an input, and how many rounds to run.
MODELS = {
    "cnn": (lambda: (models.paper_cnn(), torch.ones(1, 1, 28, 28)), 20),
    "resnet18": (lambda: (models.resnet18(), torch.ones(1, 3, 32, 32)), 6),
    "124m": (
        lambda: (nn.Sequential(*(nn.Linear(1536, 1536) for _ in range(53))), torch.ones(1, 1536)),
        4,
    ),
}
HEADING = "| model | method | ms a round | our core | storing clients | adapter and host |"
_CALLS = [
    ("core", ahp.Server, ("begin_round", "send", "receive", "aggregate", "end_round")),
    ("core", ahp.Client, ("receive", "send")),
    ("storing", ahp.Client, ("to_bytes", "from_bytes")),
]


class Meter:
    """At each moment, processor time is charged to one account."""

    def __init__(self):
        self._spent = dict.fromkeys(("core", "storing", "rest", "training"), 0.0)
        self._account, self._since, self._marks = "rest", time.process_time(), []
        for account, owner, names in _CALLS:
            for name in names:
                setattr(owner, name, self._charged(account, getattr(owner, name)))

    def _charged(self, account, call):
        def charged(*args, **kwargs):
            # `end_round` calls back into the adapter, to evaluate.
            args = [self._charged("rest", a) if ismethod(a) else a for a in args]
            before = self._switch(account)
            result = call(*args, **kwargs)
            self._switch(before)
            return result

        return charged

    def _switch(self, account):
        before, now = self._account, time.process_time()
        self._spent[before] += now - self._since
        self._account, self._since = account, now
        return before

    @torch.no_grad()
    def train(self, model):
        """Every weight changes, which is the worst case for the codec."""
        self._switch("training")
        self._marks.append([self._spent[account] for account in ("core", "storing", "rest")])
        for weight in model.parameters():
            weight.add_(torch.randn(weight.shape), alpha=1e-3)
        self._switch("rest")

    def row(self, *labels):
        """Medians over the rounds after the first, each from one start of training to the next."""
        rounds = np.diff(self._marks[CLIENTS::CLIENTS], axis=0)
        medians = np.median(rounds.sum(1)), *np.median(rounds, axis=0)
        return f"| {' | '.join([*labels, *(f'{1e3 * m:,.1f}' for m in medians)])} |"
