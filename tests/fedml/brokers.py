"""A real mosquitto and a local S3 server, for FedML's MQTT_S3 backend."""

import os
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

from tests.hosts.loopback import free_port
from tests.hosts.relay import Relay

BUCKET = "models"
#: Where install-mosquitto puts it.
_PLACES = os.pathsep.join([str(Path(sys.prefix, "bin")), os.environ["PATH"], "/usr/sbin"])
_ASK = """
import sys, urllib.request as web
opener = web.build_opener(web.ProxyHandler({}))
print(opener.open(web.Request(sys.argv[2], method=sys.argv[1])).read().decode())
"""


class Brokers:
    """With `counted`, each is reached through a relay that counts its bytes."""

    def __init__(self, net, counted=False):
        self._net, self._mqtt_port, self._s3_port = net, free_port(), free_port()
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", self._s3_port]
        net.wait_for_port(self._s3_port, net.start(f"s3-{self._s3_port}", command))
        self._ask_s3("PUT")
        self._start_mosquitto()
        ports = self._mqtt_port, self._s3_port
        self.relays = [Relay(net, port) for port in ports] if counted else []
        self._ports = [relay.port for relay in self.relays] or ports

    @property
    def settings(self):
        """For the job's YAML. Without them FedML would ask its cloud for a broker."""
        mqtt_port, s3_port = self._ports
        return {
            "backend": "MQTT_S3",
            "customized_training_mqtt_config": {
                "BROKER_HOST": "127.0.0.1",
                "BROKER_PORT": mqtt_port,
                "MQTT_USER": "test",
                "MQTT_PWD": "test",
                "MQTT_KEEPALIVE": 180,
            },
            "customized_training_s3_config": {
                "BUCKET_NAME": BUCKET,
                "CN_S3_AKI": "test",
                "CN_S3_SAK": "test",
                "CN_S3_ENDPOINT": f"http://127.0.0.1:{s3_port}",
            },
        }

    def stored_bytes(self, run_id):
        """What a run has put in the bucket: its uploads, and its downloads."""
        listing = ElementTree.fromstring(self._ask_s3("GET", f"?prefix=fedml_{run_id}_"))
        sizes = [0, 0]
        for entry in listing.findall("{*}Contents"):
            from_server = entry.findtext("{*}Key").startswith(f"fedml_{run_id}_0_")
            sizes[from_server] += int(entry.findtext("{*}Size"))
        return sizes

    def restart_mosquitto(self):
        self._mosquitto.kill()
        self._start_mosquitto()

    def _start_mosquitto(self):
        program = shutil.which("mosquitto", path=_PLACES)
        assert program, "There is no mosquitto. `make test-fedml` installs it."
        config = self._net.directory / f"mosquitto-{self._mqtt_port}.conf"
        # In the namespace we are root, and there is no other user to become.
        config.write_text(
            f"listener {self._mqtt_port} 127.0.0.1\nallow_anonymous true\nuser root\n"
            "set_tcp_nodelay true\n"
        )
        self._mosquitto = self._net.start(config.stem, [program, "-c", config])
        self._net.wait_for_port(self._mqtt_port, self._mosquitto)

    def _ask_s3(self, method, query=""):
        address = f"http://127.0.0.1:{self._s3_port}/{BUCKET}{query}"
        return self._net.run("ask-s3", [sys.executable, "-c", _ASK, method, address], 60)
