"""Count the bytes on the gRPC sockets of the example job, with FedAHP on and off.

Run it with: .venv-fedml/bin/python -m tests.benchmarks.fedml_bytes
"""

import tempfile
from pathlib import Path

import yaml

from tests.fedml.jobs import EXAMPLE, Launcher, Silos, flags, logged_bytes, offline


def measure(launcher, directory, method):
    directory.mkdir()
    config, log = directory / "job.yaml", directory / "run.jsonl"
    settings = yaml.safe_load((EXAMPLE / "cross_silo.yaml").read_text())
    settings["fedahp_args"]["fedahp"] = {"method": method, "log": str(log)}
    config.write_text(yaml.safe_dump(settings))
    silos, programs = Silos(launcher, directory, counted=True), []
    for rank in range(3):
        home = silos.addresses(rank).parent
        programs.append(launcher.start(home, EXAMPLE / "main.py", *flags(config, rank)))
        silos.wait_for_server()
    outputs = [program.output for program in programs]
    print(f"method: {method}\n  {outputs[0].splitlines()[-1]}")
    print("  on the sockets: {:,} B up, {:,} B down".format(*silos.counts()))
    if log.exists():
        print("  in the run log: {:,} B up, {:,} B down".format(*logged_bytes(log)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, offline(Path(scratch)) as net:
        launcher = Launcher(net)
        for method in "off", "fedahp":
            measure(launcher, Path(scratch, method), method)
