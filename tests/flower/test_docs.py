"""The diff in docs/flower.md is the whole change."""

import re
import shutil
import subprocess
import sys
import tomllib
from importlib import import_module

import torch

from tests.flower.cluster import EXAMPLES
from tests.flower.local import LocalGrid


def test_the_diff_switches_a_stock_app_on(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES / "flower-stock", tmp_path, dirs_exist_ok=True)
    diff = re.search(r"```diff\n(.*?)```", (EXAMPLES.parent / "flower.md").read_text(), re.S)[1]
    subprocess.run(
        ["git", "apply", "--unidiff-zero"], input=diff.encode(), cwd=tmp_path, check=True
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    task, client, server = (
        import_module(f"stock_app.{name}") for name in ("task", "client_app", "server_app")
    )
    declared = tomllib.loads((tmp_path / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    sizes = {}
    for method in declared["config"]["fedahp-method"], "off":
        torch.manual_seed(0)
        grid = LocalGrid([client.app] * 4, declared["config"] | {"fedahp-method": method})
        server.app(grid, grid.nodes[grid.node_id(0)].context)
        model = task.make_model()
        model.load_state_dict(torch.load("final_model.pt"))
        assert task.accuracy(model) > 0.85
        sizes[method] = grid.bytes["train"]
    assert sizes["fedahp"] < sizes["off"] / 10


def test_the_mod_imports_nothing_heavy():
    """A SuperNode starts a process for each message."""
    script = "import sys, fedahp_flower; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "fedahp_flower.mod" in modules
    assert not {"torch", "torch_pruning", "fedahp_plugins.server.server"} & set(modules)
