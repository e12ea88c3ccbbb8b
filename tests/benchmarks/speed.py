"""Processor time of each step of an exchange, on one core: `python -m tests.benchmarks.speed`.

Updates are Gaussian, so every weight changes: the worst case for the codec.
"""

import argparse
import resource
import time
from collections import defaultdict
from contextlib import contextmanager

import torch
from torch import nn

import fedahp_plugins as ahp
from fedahp_plugins.lab import models


def gpt2():
    """GPT-2's shapes, with its tied embedding: nearly a third of the weights in one tensor."""
    blocks = (nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True) for _ in range(12))
    model = nn.Sequential(nn.Embedding(50257, 768), *blocks, nn.Linear(768, 50257, bias=False))
    model[0].weight = model[-1].weight
    return model, torch.ones(1, 8, dtype=torch.long)


MODELS = {
    "cnn": lambda: (models.paper_cnn(), torch.ones(1, 1, 28, 28)),
    "resnet18": lambda: (models.resnet18(), torch.ones(1, 3, 32, 32)),
    "124m": lambda: (
        nn.Sequential(*(nn.Linear(1536, 1536) for _ in range(53))),
        torch.ones(1, 1536),
    ),
    "gpt2": gpt2,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--cohort", type=int, default=10, help="sets the precision; two answer")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    model, example = MODELS[arguments.model]()
    server, clients = ahp.Server(model, (example,)), [ahp.Client(), ahp.Client()]
    spent = defaultdict(list)

    @contextmanager
    def timed(step):
        start = time.process_time()
        yield
        spent[step].append(time.process_time() - start)

    for number in range(arguments.rounds):
        if number == 2:
            spent.clear()  # first downloads and one-off imports are behind us
        server.begin_round(range(arguments.cohort))
        for name in range(2):
            with timed("Server.send"):
                download = server.send(name)
            with timed("Client.receive"):
                state = clients[name].receive(download)
            for slot in clients[name].layout.with_role("trained"):
                state[slot.name].add_(torch.randn(slot.shape), alpha=1e-3)
            with timed("Client.send"):
                upload = clients[name].send(state, num_examples=1, loss=1.0 + name)
            del state
            with timed("Server.receive"):
                server.receive(name, upload)
            with timed("Client.to_bytes and from_bytes"):
                clients[name] = ahp.Client.from_bytes(clients[name].to_bytes())
        with timed("Server.end_round, two uploads"):
            report = server.end_round()
    for step, seconds in spent.items():
        mean = sum(seconds) / len(seconds)
        print(f"{step:32}{1e3 * mean:9.1f} ms{1e9 * mean / report.parameters:8.1f} ns a parameter")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(f"{report}\npeak memory of server and clients together: {peak:,.0f} MB")


if __name__ == "__main__":
    main()
