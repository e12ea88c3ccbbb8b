"""ResNet-18 on a SuperLink and two SuperNodes: bytes at the sockets, and the time of a round.

    python -m tests.benchmarks.flower_deployment --images FOLDER_OF_CIFAR10_IMAGES

Each node connects through a relay of its own, which counts its bytes and may limit its rate.
"""

import argparse
import json
import re
import shutil
import tempfile
from itertools import pairwise
from pathlib import Path

from tests.flower.cluster import EXAMPLES, SuperLink, offline
from tests.hosts.relay import Relay

NODES, IMAGES_PER_CLASS = 2, 40


def few_images(source, target):
    """A node loads its data for every message, which is not what we are here to time."""
    source = source / "train" if (source / "train").is_dir() else source
    for folder in filter(Path.is_dir, source.iterdir()):
        (target / folder.name).mkdir(parents=True)
        for image in sorted(folder.iterdir())[:IMAGES_PER_CLASS]:
            shutil.copy(image, target / folder.name)


def measure(directory, images, method, mbit, rounds):
    log = directory / "log.jsonl"
    config = {
        "workload": "resnet",
        "workload-data": str(images),
        "workload-partition": "iid",
        "workload-clients": NODES,
        "workload-rounds": rounds,
        "fedahp-method": method,
        "fedahp-log": str(log),
    }
    with offline(directory) as net:
        link = SuperLink(net)
        relays = [Relay(net, link.port, mbit) for _ in range(NODES)]
        for partition, relay in enumerate(relays):
            link.add_node(partition, relay.port)
        output = link.start_run(EXAMPLES / "flower", config).wait(3600)
        counted = [sum(sizes) for sizes in zip(*(relay.counts() for relay in relays), strict=True)]
    if output.count(f"Received {NODES} results and 0 failures") != rounds:
        raise RuntimeError(f"A node missed a round:\n{output}")
    # The server's own clock: its log reaches us late.
    clock = map(float, re.findall(r"'elapsed': ([\d.e-]+)", output))
    seconds = ", ".join(f"{end - start:.1f}" for start, end in pairwise(clock))
    records = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    reported = [sum(record.get(key, 0) for record in records) for key in ("bytes_up", "bytes_down")]
    sizes = [f"{size:,}" if size else "" for size in (*counted, *reported)]
    print("|", " | ".join([f"{mbit or 'no limit'}", method, seconds, *sizes]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mbit", type=float, nargs="+", default=[0, 5], help="0 is no limit")
    parser.add_argument("--methods", nargs="+", default=["off", "fedahp"])
    arguments = parser.parse_args()
    print("| Mbit/s | method | seconds | socket up | socket down | reported up | reported down |")
    with tempfile.TemporaryDirectory() as scratch:
        images = Path(scratch, "images")
        few_images(arguments.images, images)
        for mbit in arguments.mbit:
            for method in arguments.methods:
                measure(Path(scratch, f"{method}-{mbit}"), images, method, mbit, arguments.rounds)


if __name__ == "__main__":
    main()
