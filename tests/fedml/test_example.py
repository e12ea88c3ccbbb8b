"""docs/examples/fedml, as it stands."""

import re
import sys

from tests.fedml.jobs import EXAMPLE, ROOT, flags, offline


def final_model(output):
    accuracy, size = re.search(r"final model: accuracy (\S+), (\S+) parameters", output).groups()
    return float(accuracy), size


def test_the_simulation_learns_and_prunes(tmp_path):
    command = [sys.executable, EXAMPLE / "main.py", "--cf", EXAMPLE / "simulation.yaml"]
    with offline(tmp_path) as net:
        output = net.run("example", command, timeout=400)
    assert "pruned from" in output
    assert final_model(output)[0] > 0.95


def test_the_silos_learn_prune_and_end_with_one_model(launcher):
    def start(rank):
        return launcher.start(EXAMPLE, "main.py", *flags("cross_silo.yaml", rank))

    server = start(0)
    launcher.net.wait_for_port(8890, launcher.process)
    clients = [start(1), start(2)]
    assert "pruned from" in server.output
    assert final_model(server.output)[0] > 0.95
    assert [final_model(client.output) for client in clients] == [final_model(server.output)] * 2


def test_the_manuals_diff_leads_to_the_example():
    diff = re.search(r"```diff\n(.*?)```", (ROOT / "docs/fedml.md").read_text(), re.DOTALL)[1]
    added = [line[1:] for line in diff.splitlines() if line.startswith("+")]
    files = (EXAMPLE / "main.py").read_text() + (EXAMPLE / "simulation.yaml").read_text()
    assert added
    assert set(added) <= set(files.splitlines())
