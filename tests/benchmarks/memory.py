"""Peak memory of a server and of a client, under `fedahp`: `python -m tests.benchmarks.memory`.

Each side has a process of its own. A figure is the peak resident size during a step, above that
of the interpreter after one tiny run has loaded all the code, in multiples of the float32 model.

- The server's figures count all that it holds, `Server.model` included. The caller's own model
  counts only in `Server()`, and is then dropped; to keep it costs 1 more.
- The client's figures are on top of a model and its gradients, which stay alive throughout. They
  count the messages, and the state dict that `receive` returns.

Each round has a returning client, first-time clients and a checkpoint. Needs Linux.
"""

import argparse
import multiprocessing
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch

import fedahp_plugins as ahp
from fedahp_plugins.protocol.messages import UploadHeader
from tests import support
from tests.benchmarks.speed import MODELS


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


class Meter:
    def __init__(self):
        torch.set_num_threads(1)
        tiny = support.server()
        support.play(tiny, {0: ahp.Client()})
        tiny.prune(0.3)
        self.base, self.peaks = resident("VmRSS"), {}

    @contextmanager
    def __call__(self, step):
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
        yield
        self.peaks.setdefault(step, []).append(resident("VmHWM") - self.base)


def float32_bytes(model):
    return 4 * sum(parameter.numel() for parameter in model.parameters())


def clients(name, pipe):
    """Plays each client in turn. Between turns, a client is its `to_bytes()`, on disk."""
    meter, (model, _) = Meter(), MODELS[name]()
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter).normal_()
    meter.base += 2 * float32_bytes(model)
    for path, loss, download in iter(pipe.recv, None):
        with meter("Client.from_bytes"):
            client = ahp.Client.from_bytes(path.read_bytes()) if path.exists() else ahp.Client()
        with meter("Client.receive"):
            ahp.load_state_dict(model, client.receive(download))
        del download
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad.normal_(), alpha=1e-3)
        with meter("Client.send"):
            pipe.send(client.send(model.state_dict(), num_examples=1, loss=loss))
        with meter("Client.to_bytes"):
            path.write_bytes(client.to_bytes())
        del client
    pipe.send(meter.peaks)


def serve(arguments, pipe, folder):
    meter, (model, example) = Meter(), MODELS[arguments.model]()
    size, masked = float32_bytes(model), 0
    with meter("Server()"):
        server = ahp.Server(model, (example,), ahp.Config(rho_max=arguments.rho_max))
    del model
    for number in range(arguments.rounds):
        answering = [0, *range(1 + number * arguments.new, 1 + (number + 1) * arguments.new)]
        server.begin_round([*answering, *(f"silent {n}" for n in range(10 - len(answering)))])
        for place, name in enumerate(answering):
            with meter("Server.send"):
                pipe.send((folder / f"client {name}", 1.0 + place, server.send(name)))
            upload = pipe.recv()
            masked += "prefix" in UploadHeader.unseal(upload)[0].notes
            with meter("Server.receive"):
                server.receive(name, upload)
        with meter("Server.end_round"):
            server.end_round()
        with meter("Server.save"):
            server.save(folder / "checkpoint")
    if arguments.prune:
        with meter("Server.prune"):
            server.prune(0.25)
    print(f"The float32 model has {size / 1e6:.0f} MB. {masked} uploads had a prefix mask.")
    return size, meter.peaks


def resume(name, folder):
    meter, (model, example) = Meter(), MODELS[name]()
    server = ahp.Server(model, (example,))
    del model
    with meter("Server.restore, in a new process"):
        server.restore(folder / "checkpoint")
    return meter.peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS, nargs="?", default="124m")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--new", type=int, default=2, help="first-time clients in each round")
    parser.add_argument("--rho-max", type=float, default=0, help="prefix masks take more memory")
    parser.add_argument("--prune", action="store_true", help="also measure a prune at the end")
    arguments = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    context.Process(target=clients, args=(arguments.model, far_end), daemon=True).start()
    far_end.close()
    with tempfile.TemporaryDirectory() as folder:
        size, peaks = serve(arguments, pipe, Path(folder))
        with context.Pool(1) as pool:
            peaks |= pool.apply(resume, (arguments.model, Path(folder)))
    pipe.send(None)
    for step, each in (peaks | pipe.recv()).items():
        peak, last = max(each), each[-1]
        print(f"{step:34}{peak / 1e6:7.0f} MB{peak / size:6.2f}x, the last time{last / size:5.2f}x")


if __name__ == "__main__":
    main()
