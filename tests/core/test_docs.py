"""The manual's code runs, and its lists are complete."""

import re
from dataclasses import fields
from pathlib import Path

import pytest
import torch

import fedahp_plugins as ahp
from fedahp_loop import Federation
from fedahp_plugins import hooks
from fedahp_plugins.methods import METHODS
from tests import support

DOCS = Path(__file__).parents[2] / "docs"


def run_examples(*pages):
    names = {}
    for page in pages:
        for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            exec(block, names)
    return names


def test_the_loop_page_and_the_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples(DOCS / "loop.md")
    assert names["evaluate"](names["model"]) > 0.9
    (block,) = re.findall(
        r"```python\n(.*?)```", (DOCS.parent / "README.md").read_text(), re.DOTALL
    )
    names |= {"model": names["make_model"](), "x": names["example"][0], "client_ids": ["a"]}
    exec(block, names)
    assert names["evaluate"](names["final_model"]) > 0.9


def test_the_worked_plugin():
    assert run_examples(DOCS / "hooks.md")["report"].events[0].kind == "clip"


def test_scaffold_mends_drift_in_few_bytes_and_follows_a_prune():
    scaffold = run_examples(DOCS / "hooks.md")["Scaffold"]
    optima, rates = torch.randn(4, 100, 100), 0.05 + 0.5 * torch.rand(4, 100, 100) ** 2

    def train(client, arrays):
        for _ in range(5):
            arrays["w"] += rates[client] * (optima[client] - arrays["w"])
        return 1, None

    def error(plugins, **options):
        config = ahp.Config(**options)
        run = Federation({"w": torch.randn(100, 100)}, config=config, plugins=plugins)
        for _ in range(40):
            run.round(range(4), train)
        best = (rates * optima).sum(0) / rates.sum(0)
        return (run.model["w"] - best).norm()

    plain, corrected = error([]), error([scaffold(4)])
    assert corrected < 0.7 * plain
    assert corrected < 1.05 * error([scaffold(4)], method="fedavg")
    run = support.federation(support.mlp(2000), [scaffold(4)])
    for number in range(12):
        report = run.round(range(4), support.train)
        if number == 5:
            run.prune(0.3)
    assert support.accuracy(run.model) > 0.8
    assert report.saving > 25


def test_a_client_can_read_its_tensors_as_the_server_will():
    seen = {}

    class Echo:
        name, needs = "echo", "nothing"

        @ahp.hookimpl
        def on_broadcast(self, broadcast):
            broadcast.settings[self.name] = None

        @ahp.hookimpl
        def on_client_update(self, update):
            seen["exact"] = torch.randn(100, 100)
            update.tensors.update(first={"w": torch.randn(100, 100)}, second={"w": seen["exact"]})

        @ahp.hookimpl
        def on_client_sent(self, tensors):
            seen["client"] = tensors["second"]["w"]

        @ahp.hookimpl
        def on_aggregate(self, aggregation):
            seen["server"] = aggregation.tensors["second"]["w"]

    def train(client, arrays):
        arrays["w"] += torch.randn(100, 100)
        return 1, None

    Federation({"w": torch.randn(100, 100)}, plugins=[Echo()]).round([0], train)
    assert torch.equal(seen["client"], seen["server"])
    assert not torch.equal(seen["client"], seen["exact"])


@pytest.mark.parametrize("kind", ["Broadcast", "Download", "Update", "Receipt", "Aggregation"])
def test_every_field_that_a_plugin_sees_is_listed(kind):
    section = (DOCS / "hooks.md").read_text().partition(f"### `{kind}`")[2].partition("###")[0]
    names = [field.name for field in fields(getattr(ahp, kind))]
    assert [name for name in names if not re.search(f"`{name}[`(]", section)] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("options.md", ahp.Config.model_fields),
        ("methods.md", METHODS),
        ("hooks.md", [name for name in vars(hooks) if name.startswith("on_")]),
    ],
)
def test_nothing_is_left_out(page, names):
    text = (DOCS / page).read_text()
    assert [name for name in names if not re.search(f"`{name}[`(]", text)] == []


def test_the_slow_devices_page():
    assert run_examples(DOCS / "slow-devices.md")["report"].uploads == 3
