import socket
import sys

import pytest

from tests.hosts.loopback import Loopback, can_isolate, free_port
from tests.hosts.relay import Relay

DOUBLER = """
import socket, sys
with socket.create_server(("127.0.0.1", int(sys.argv[1]))) as server:
    while True:
        with server.accept()[0] as peer:
            peer.sendall(2 * peer.makefile("rb").read())
"""
CALLER = """
import socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as peer:
    peer.sendall(bytes(100_000))
    peer.shutdown(socket.SHUT_WR)
    print(len(peer.makefile("rb").read()))
"""


@pytest.mark.parametrize("mbit", [None, 50])
def test_the_relay_counts_each_direction(tmp_path, mbit):
    with Loopback(tmp_path) as net:
        port = free_port()
        server = net.start("server", [sys.executable, "-c", DOUBLER, port])
        net.wait_for_port(port, server)
        relay = Relay(net, port, mbit)
        assert net.run("caller", [sys.executable, "-c", CALLER, relay.port], 60) == "200000\n"
        assert relay.counts() == (100_000, 200_000)
    assert server.popen.poll() is not None


@pytest.mark.skipif(not can_isolate(), reason="this system allows no namespaces")
def test_only_loopback_is_there(tmp_path):
    script = "import socket; print(*(name for _, name in socket.if_nameindex()))"
    with Loopback(tmp_path) as net:
        names = net.run("list", [sys.executable, "-c", script], 60).split()
    assert "lo" in names
    assert not {name for _, name in socket.if_nameindex() if name.startswith("e")} & set(names)


def test_a_failure_shows_the_output(tmp_path):
    with Loopback(tmp_path) as net, pytest.raises(RuntimeError, match=r"(?s)status 1.*no luck"):
        net.run("failing", [sys.executable, "-c", "exit('no luck')"], 60)
