"""`fedahp run` on one core, and then the mean processor time of an exchange beside its training.

    python -m tests.benchmarks.exchange resnet --rounds 20

Only the second half of the run counts, by when most clients have had their first download.
"""

import sys
import time
from statistics import fmean

from fedahp_plugins import Client, Server
from fedahp_plugins.lab.cli import main
from fedahp_plugins.lab.trainer import Trainer


def timed(owner, name):
    """The list that will hold the seconds of each call of the method."""
    method, seconds = getattr(owner, name), []

    def wrapper(*arguments, **keywords):
        start = time.thread_time()
        result = method(*arguments, **keywords)
        seconds.append(time.thread_time() - start)
        return result

    setattr(owner, name, wrapper)
    return seconds


if __name__ == "__main__":
    training = timed(Trainer, "train")
    sides = {
        "client": [timed(Client, name) for name in ("receive", "send")],
        "server": [timed(Server, name) for name in ("send", "receive", "_aggregate")],
    }
    main(["run", sys.argv[1], "--cores", "1", "--device", "cpu", *sys.argv[2:]])
    print(f"training {fmean(training[len(training) // 2 :]):.3f} s")
    for side, steps in sides.items():
        spent = sum(sum(calls[len(calls) // 2 :]) for calls in steps)
        print(f"{side} {2 * spent / len(training):.3f} s")
