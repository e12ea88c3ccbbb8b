"""Real Flower processes on loopback: a SuperLink, its SuperNodes or Ray, and `flwr run`."""

import json
import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.hosts.loopback import Loopback, free_port

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
_BIN = Path(sys.executable).parent


@contextmanager
def offline(directory):
    """Flower and Ray both call home unless they are told not to."""
    home = directory / "home"
    (home / ".flwr").mkdir(parents=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory() as short:  # Ray's socket paths have a length limit
        env = {
            "PATH": f"{_BIN}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(home),
            "FLWR_HOME": str(home / ".flwr"),
            "RAY_TMPDIR": short,
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "NO_PROXY": "127.0.0.1,localhost",
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ADDRESS": "local",
        }
        with Loopback(directory, env) as net:
            yield net


class SuperLink:
    def __init__(self, net, simulation=False):
        self.net, self.port = net, free_port()
        connection = f'[superlink.test]\naddress = "127.0.0.1:{self.port}"\ninsecure = true\n'
        (net.directory / "home" / ".flwr" / "config.toml").write_text(connection)
        command = ["flower-superlink", "--insecure", "--host", "127.0.0.1", "--port", self.port]
        # Its older gRPC services would otherwise listen on every interface.
        for service in "fleet", "control":
            command += [f"--{service}-api-address", f"127.0.0.1:{free_port()}"]
        self.process = net.start("superlink", command + ["--simulation"] * simulation)
        net.wait_for_port(self.port, self.process)

    def add_node(self, partition, port=None):
        """`port` is a relay's, if the node is to connect through one."""
        command = [
            *("flower-supernode", "--insecure", "--superlink", f"127.0.0.1:{port or self.port}"),
            *("--host", "127.0.0.1", "--port", free_port()),
            *("--node-config", f"partition-id={partition}"),
        ]
        return self.net.start(f"supernode-{partition}", command)

    def start_run(self, app, run_config, simulated_nodes=None):
        settings = " ".join(f"{key}={json.dumps(value)}" for key, value in run_config.items())
        command = ["flwr", "run", app, "test", "--stream", "--run-config", settings]
        if simulated_nodes:
            resources = "client-resources-num-cpus=1 init-args-num-cpus=1"
            command += ["--federation-config", f"num-supernodes={simulated_nodes} {resources}"]
        return self.net.start("run", command)
