"""A round of 2,000 tensors of 64 entries: `python -m tests.benchmarks.small_tensors`.

A server and two clients. The methods take turns, so that both meet the same load on the machine.
"""

import time
from statistics import fmean

import torch
from torch import nn

import fedahp_plugins as ahp


def timed_round(server, clients):
    start = time.process_time()
    server.begin_round(range(len(clients)))
    for name, client in enumerate(clients):
        state = client.receive(server.send(name))
        start -= time.process_time()
        state = {key: weight + 1e-3 * torch.randn_like(weight) for key, weight in state.items()}
        start += time.process_time()
        server.receive(name, client.send(state, num_examples=1))
    report = server.end_round()
    return time.process_time() - start, report.bytes_up + report.bytes_down


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.ParameterList(torch.randn(64) for _ in range(2000))
    runs = {
        method: (ahp.Server(model, None, ahp.Config(method=method)), [ahp.Client(), ahp.Client()])
        for method in ("fedavg", "fedahp")
    }
    rounds = [[timed_round(*run) for run in runs.values()] for _ in range(7)]
    for method, results in zip(runs, zip(*rounds[2:], strict=True), strict=True):
        seconds, lengths = zip(*results, strict=True)
        print(f"{method}: {1e3 * fmean(seconds):,.0f} ms and {fmean(lengths):,.0f} bytes a round")


if __name__ == "__main__":
    main()
