"""Processor time of each interface, on one core: `python -m tests.benchmarks.speed MODEL`.

Updates are Gaussian, so every weight changes: the worst case for the codec. With `start` for a
model, it times the imports and the command's start-up, which are the same for every model.
"""

import argparse
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager

import torch
from torch import nn

import fedahp_plugins as ahp
from fedahp_loop import Federation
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


#: What to time, each in a new interpreter: the code before the clock starts, and the code after.
STARTS = {
    "import torch": ("", "import torch"),
    "then import fedahp_plugins": ("import torch", "import fedahp_plugins"),
    "  with Client": ("import torch", "from fedahp_plugins import Client"),
    "  with Server": ("import torch", "from fedahp_plugins import Server"),
    "  with Federation": ("import torch", "from fedahp_loop import Federation"),
    "fedahp --help": ("", "from fedahp_plugins.lab.cli import main; main(['--help'])"),
    "fedahp run --help": ("", "from fedahp_plugins.lab.cli import main; main(['run', '--help'])"),
}
_TIMER = """
import atexit, time
{}
start = time.process_time()
atexit.register(lambda: print(time.process_time() - start))
{}
"""


class Clock:
    def __init__(self):
        self.spent = defaultdict(list)

    @contextmanager
    def __call__(self, step, number):
        """The first rounds are kept apart: they have first downloads and one-off imports."""
        start = time.process_time()
        yield
        self.spent[number < 2, step].append(time.process_time() - start)


def nudge(tensors):
    for tensor in tensors:
        tensor.detach().add_(torch.randn_like(tensor), alpha=1e-3)


def exchanges(model, example, arguments, timed):
    with timed("Server()", 0):
        server = ahp.Server(model, (example,))
    clients = [ahp.Client(), ahp.Client()]
    for number in range(arguments.rounds):
        server.begin_round(range(arguments.cohort))
        for name in range(2):
            with timed("Server.send", number):
                download = server.send(name)
            with timed("Client.receive", number):
                state = clients[name].receive(download)
            state = {key: tensor.to(arguments.device) for key, tensor in state.items()}
            nudge(state[slot.name] for slot in clients[name].layout.with_role("trained"))
            with timed("Client.send", number):
                upload = clients[name].send(state, num_examples=1, loss=1.0 + name)
            del state
            with timed("Server.receive", number):
                server.receive(name, upload)
            with timed("Client.to_bytes and from_bytes", number):
                clients[name] = ahp.Client.from_bytes(clients[name].to_bytes())
        with timed("Server.end_round, two uploads", number):
            report = server.end_round()
    return report


def loop(model, example, arguments, timed):
    """Less the training. A cohort of two has finer uploads, which take longer to code."""
    federation, step = Federation(model, (example,)), "Federation.round, two clients"
    training = []

    def train(name, local):
        start = time.process_time()
        nudge(local.parameters())
        training.append(time.process_time() - start)
        return 1, 1.0 + name

    for number in range(arguments.rounds):
        with timed(step, number):
            federation.round(range(2), train)
        timed.spent[number < 2, step][-1] -= training.pop() + training.pop()


def starts():
    for step, code in STARTS.items():
        command = [sys.executable, "-c", _TIMER.format(*code)]
        runs = [subprocess.check_output(command, text=True).split()[-1] for _ in range(3)]
        print(f"{step:32}{1e3 * min(map(float, runs)):9.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=[*MODELS, "start"])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--cohort", type=int, default=10, help="sets the precision; two answer")
    parser.add_argument("--device", default="cpu", help="where the model and updates are")
    arguments = parser.parse_args()
    if arguments.model == "start":
        return starts()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    (model, example), timed = MODELS[arguments.model](), Clock()
    model, example = model.to(arguments.device), example.to(arguments.device)
    report = exchanges(model, example, arguments, timed)
    loop(model, example, arguments, timed)
    for (early, step), seconds in timed.spent.items():
        if not early or step == "Server()":
            mean = sum(seconds) / len(seconds)
            each = 1e9 * mean / report.parameters
            print(f"{step:32}{1e3 * mean:9.1f} ms{each:8.1f} ns a parameter")
    print(report)


if __name__ == "__main__":
    main()
