"""Import FedML once, which is slow, and fork a process for each NAME.request in a directory.

The process prints to NAME.log, and its exit status ends up in NAME.status. NAME.stop kills it.
"""

import gc
import json
import os
import runpy
import signal
import sys
import time
import traceback
from importlib import import_module
from pathlib import Path

_SLOW_IMPORTS = (
    "fedml",
    "fedahp_fedml.simulator",
    "fedahp_fedml.client_manager",
    "fedahp_fedml.server_manager",
    "torch.utils.flop_counter",
    "torch._dynamo",
    "torch_pruning",
)


def become(path):
    request = json.loads(path.read_text())
    with path.with_suffix(".log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    signal.alarm(request["seconds"])  # FedML waits for ever when a peer is gone
    os.chdir(request["directory"])
    sys.argv = request["command"]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # tearing down all those modules takes seconds


def serve(directory):
    """Returns only in a child, with its request."""
    running = {}
    while True:
        for request in directory.glob("*.request"):
            taken = request.rename(request.with_suffix(".taken"))
            if not (pid := os.fork()):
                return taken
            running[pid] = taken
        for pid, taken in list(running.items()):
            if taken.with_suffix(".stop").exists():
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del running[pid]
                taken.write_text(str(os.waitstatus_to_exitcode(status)))
                taken.rename(taken.with_suffix(".status"))
        time.sleep(0.05)


if __name__ == "__main__":
    for name in _SLOW_IMPORTS:
        import_module(name)
    gc.freeze()  # or each child copies all this memory, at its first collection
    become(serve(Path(sys.argv[1])))
