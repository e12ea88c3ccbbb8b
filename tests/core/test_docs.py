"""The manual's code runs, and its lists are complete."""

import re
from pathlib import Path

import pytest

import fedahp_plugins as ahp
from fedahp_plugins import hooks
from fedahp_plugins.methods import METHODS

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
