"""Start FedML programs offline, and read what they did. No FedML runs in the caller's process."""

import itertools
import json
import os
import secrets
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import yaml

from tests.fedml.task import LEARNING_RATE
from tests.hosts.loopback import Loopback, free_port
from tests.hosts.relay import Relay

ROOT = Path(__file__).parents[2]
APP = Path(__file__).with_name("app.py")
EXAMPLE = ROOT / "docs/examples/fedml"
ROUNDS = 5
_SECONDS = 300

SETTINGS = {
    "training_type": "simulation",
    "backend": "sp",
    "random_seed": 0,
    "dataset": "synthetic",
    "federated_optimizer": "FedAvg",
    "client_num_in_total": 2,
    "client_num_per_round": 2,
    "comm_round": ROUNDS,
    "epochs": 1,
    "client_optimizer": "sgd",
    "learning_rate": LEARNING_RATE,
    "frequency_of_the_test": 1,
    "using_gpu": False,
    "enable_wandb": False,
}


def offline(directory):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = {"HOME": str(directory), "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    env["AWS_EC2_METADATA_DISABLED"] = "true"
    return Loopback(directory, env)


def flags(config, rank):
    return "--cf", config, "--rank", str(rank), "--role", "client" if rank else "server"


def logged_bytes(path):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    return [sum(r.get(field, 0) for r in records) for field in ("bytes_up", "bytes_down")]


class Launcher:
    def __init__(self, net):
        self.net, self._numbers = net, itertools.count()
        script = Path(__file__).with_name("launcher.py")
        self.process = net.start("launcher", [sys.executable, script, net.directory])

    def start(self, directory, *command):
        stem = self.net.directory / f"job-{next(self._numbers)}"
        request = {"directory": directory, "command": command, "seconds": _SECONDS}
        stem.write_text(json.dumps(request, default=str))
        stem.rename(stem.with_suffix(".request"))
        return Program(self, stem)

    def stop_all(self):
        """A process that waits for a peer would spin on."""
        for number in range(next(self._numbers)):
            (self.net.directory / f"job-{number}.stop").touch()

    def app(self, directory, section="", app=None, rank=0, **settings):
        """Start app.py. `section` is the text that a user adds to the YAML, or our options."""
        name = directory / f"app-{next(self._numbers)}"
        app = {"model_file": f"{name}.pt", **(app or {})}
        if isinstance(section, dict):
            section = yaml.safe_dump({"fedahp_args": {"fedahp": section}})
        text = yaml.safe_dump({"common_args": SETTINGS | settings | {"app": app}})
        name.with_suffix(".yaml").write_text(text + section)
        program = self.start(directory, APP, *flags(f"{name}.yaml", rank))
        program.model_file = app["model_file"]
        return program


@dataclass
class Program:
    launcher: Launcher
    stem: Path
    model_file: str | None = None

    @property
    def status(self):
        file = self.stem.with_suffix(".status")
        self.launcher.process.wait_until(file.exists, _SECONDS + 120)
        return int(file.read_text())

    @property
    def output(self):
        assert self.status == 0, self._text()
        return self._text()

    @property
    def error(self):
        """The exception that ended it."""
        assert self.status == 1, self._text()
        frames = self._text().rpartition("Traceback (most recent call last):\n")[2].splitlines()
        return "\n".join(itertools.dropwhile(lambda line: line.startswith(" "), frames))

    @property
    def weights(self):
        assert self.status == 0, self._text()
        return torch.load(self.model_file)

    def traced(self, what, field=None):
        """So far, even if it has failed."""
        lines = [line for line in self._text().splitlines() if line.startswith("TRACE ")]
        records = [json.loads(line.removeprefix("TRACE ")) for line in lines]
        return [r[field] if field else r for r in records if r["what"] == what]

    def _text(self):
        return self.stem.with_suffix(".log").read_text()


class _CrossSilo:
    """A server, of rank 0, and two client processes."""

    def start_all(self, section, app=None, **settings):
        return [self.start(rank, section, app, **settings) for rank in range(3)]


class MqttSilos(_CrossSilo):
    def __init__(self, launcher, directory, brokers):
        self._launcher, self._directory, self._brokers = launcher, directory, brokers
        self.run_id = secrets.token_hex(4)

    def start(self, rank, section, app=None, **settings):
        settings |= {"training_type": "cross_silo", "run_id": self.run_id, **self._brokers.settings}
        return self._launcher.app(self._directory, section, app, rank, **settings)


class Silos(_CrossSilo):
    """Over gRPC.

    With `counted` or `mbit`, relays lie between them. `mbit` limits what reaches each rank.
    """

    def __init__(self, launcher, directory, counted=False, mbit=None):
        self._launcher, self._directory = launcher, directory
        self._ports = [free_port() for _ in range(3)]
        self._relays = [
            Relay(launcher.net, port, (mbit or {}).get(rank))
            for rank, port in enumerate(self._ports if counted or mbit else ())
        ]

    def addresses(self, rank):
        """Write the ip.csv of one process, in a directory of its own."""
        ports = [relay.port for relay in self._relays] or list(self._ports)
        ports[rank] = self._ports[rank]
        rows = "".join(f"{r},{r},127.0.0.1,{port}\n" for r, port in enumerate(ports))
        path = self._directory / f"rank-{rank}" / "ip.csv"
        path.parent.mkdir(exist_ok=True)
        path.write_text("eid,rank,grpc_server_ip,grpc_server_port\n" + rows)
        return path

    def start(self, rank, section, app=None, **settings):
        settings |= {"training_type": "cross_silo", "backend": "GRPC"}
        settings["grpc_ipconfig_path"] = str(self.addresses(rank))
        program = self._launcher.app(self._directory, section, app, rank, **settings)
        if rank == 0:
            self.wait_for_server()
        return program

    def wait_for_server(self):
        self._launcher.net.wait_for_port(self._ports[0], self._launcher.process)

    def counts(self):
        """The bytes on the sockets, towards the server and towards the clients."""
        (up, answers), *others = (relay.counts() for relay in self._relays)
        return up + sum(back for _, back in others), answers + sum(sent for sent, _ in others)
