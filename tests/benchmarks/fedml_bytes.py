"""Count the bytes on the sockets of the example job, over both backends, with FedAHP on and off.

Run it with: .venv-fedml/bin/python -m tests.benchmarks.fedml_bytes
"""

import tempfile
from pathlib import Path

import yaml

from tests.fedml.brokers import Brokers
from tests.fedml.jobs import EXAMPLE, Launcher, Silos, flags, logged_bytes, offline


def over_grpc(launcher, directory, settings):
    config = directory / "job.yaml"
    config.write_text(yaml.safe_dump(settings))
    silos, programs = Silos(launcher, directory, counted=True), []
    for rank in range(3):
        home = silos.addresses(rank).parent
        programs.append(launcher.start(home, EXAMPLE / "main.py", *flags(config, rank)))
        silos.wait_for_server()
    outputs = [program.output for program in programs]
    return outputs[0], "on the sockets: {:,} B up, {:,} B down".format(*silos.counts())


def over_mqtt(launcher, directory, settings):
    config, brokers = directory / "job.yaml", Brokers(launcher.net, counted=True)
    config.write_text(yaml.safe_dump(settings | {"comm_args": brokers.settings}))
    programs = [launcher.start(directory, EXAMPLE / "main.py", *flags(config, r)) for r in range(3)]
    # Clients end with the final model. FedML's own server can wait for their farewell in vain.
    outputs = [program.output for program in programs[1:]]
    launcher.stop_all()
    mqtt, s3 = (sum(relay.counts()) for relay in brokers.relays)
    return outputs[0], f"on the sockets: {mqtt:,} B of MQTT, {s3:,} B of S3"


def measure(launcher, directory, run, method):
    directory.mkdir()
    log = directory / "run.jsonl"
    settings = yaml.safe_load((EXAMPLE / "cross_silo.yaml").read_text())
    settings["fedahp_args"]["fedahp"] = {"method": method, "log": str(log)}
    output, counts = run(launcher, directory, settings)
    print(f"{run.__name__}, method: {method}\n  {output.splitlines()[-1]}\n  {counts}", flush=True)
    if log.exists():
        print("  in the run log: {:,} B up, {:,} B down".format(*logged_bytes(log)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, offline(Path(scratch)) as net:
        launcher = Launcher(net)
        for run in over_grpc, over_mqtt:
            for method in "off", "fedahp":
                measure(launcher, Path(scratch, f"{run.__name__}-{method}"), run, method)
