"""What grows with a run: `python -m tests.benchmarks.scale rounds`, or `clients`.

The model is tiny, so that only the bookkeeping shows.
"""

import argparse
import gc
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from torch import nn

import fedahp_plugins as ahp
from tests.benchmarks.memory import resident


def answer(client, download):
    state = client.receive(download)
    return client.send({n: w + torch.randn_like(w) for n, w in state.items()}, num_examples=1)


def rounds(server, count=10_000, span=100):
    client, sends, whole = ahp.Client(), [], []
    for number in range(count):
        start = time.process_time()
        server.begin_round([0])
        download = server.send(0)
        sends.append(time.process_time() - start)
        server.receive(0, answer(client, download))
        server.end_round(lambda _, number=number: number / count)
        whole.append(time.process_time() - start)
    for first in 0, count // 2, count - span:
        send, total = (1e3 * median(times[first : first + span]) for times in (sends, whole))
        print(f"from round {first + 1:,}: send {send:.2f} ms, the whole round {total:.2f} ms")


def clients(server, count=100_000, cohort=1000):
    """Every client is new. A cohort's clients give the same answer, which saves making it."""
    memory = None
    for first in range(0, count, cohort):
        server.begin_round(range(first, first + cohort))
        upload = answer(ahp.Client(), server.send_cohort())
        for name in server.run.cohort:
            server.receive(name, upload)
        seconds = server.end_round().server_seconds
        if (known := first + cohort) in (count // 10, count):
            gc.collect()
            memory = memory or resident("VmRSS")
            with tempfile.TemporaryDirectory() as folder:
                server.save(path := Path(folder, "checkpoint"))
                print(
                    f"{known:,} clients: checkpoint {path.stat().st_size:,} bytes, "
                    f"{(resident('VmRSS') - memory) / 1e6:.1f} MB more memory, "
                    f"{1e3 * seconds / cohort:.2f} ms an upload"
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["rounds", "clients"])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    server = ahp.Server(nn.Linear(8, 1, bias=False))
    rounds(server) if parser.parse_args().what == "rounds" else clients(server)


if __name__ == "__main__":
    main()
