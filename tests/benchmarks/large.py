"""A bfloat16 model, a server and one client in one process: `python -m tests.benchmarks.large`.

The model has 1,007 million parameters, unless `--layers` says otherwise. The client trains its
state dict in place, so gradients and an optimizer would come on top. Needs Linux.
"""

import argparse
import resource
import time

import torch
from torch import nn

import fedahp_plugins as ahp

WIDTH = 2048


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=240)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--module", action="store_true", help="the server then keeps a copy")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = (nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16) for _ in range(arguments.layers))
    size, noise = arguments.layers * WIDTH * (WIDTH + 1), torch.randn(2 * WIDTH**2).bfloat16()

    def show(step, start):
        each = 1e9 * (time.process_time() - start) / size
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(f"{step}: {each:.1f} ns a parameter, peak so far {peak / 1e9:.2f} GB", flush=True)

    model, client = nn.Sequential(*layers), ahp.Client(0)
    start = time.process_time()
    server = ahp.Server(model if arguments.module else model.state_dict())
    del model
    show(f"Server() with {size:,} parameters", start)
    for number in range(arguments.rounds):
        start = time.process_time()
        server.begin_round([0])
        state = client.receive(server.send(0))
        start -= time.process_time()
        for weight in state.values():
            change = noise[int(torch.randint(WIDTH**2, ())) :][: weight.numel()]
            weight.add_(change.view_as(weight), alpha=1e-3)
        start += time.process_time()
        upload = client.send(state, num_examples=1)
        del state, weight
        server.receive(0, upload)
        del upload
        report = server.end_round()
        show(f"round {number + 1}, {report.bytes_up + report.bytes_down:,} bytes", start)


if __name__ == "__main__":
    main()
