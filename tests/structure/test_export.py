"""An export runs without us, takes the sizes that the model does, and never costs a result."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import fedahp_plugins as ahp
from fedahp_plugins.structure.export import export_or_warn
from fedahp_plugins.structure.inputs import run as outputs_of
from fedahp_plugins.structure.untrained import mark_untrained
from tests import support
from tests.structure import zoo
from tests.structure.zoo import Net


def test_the_exported_model_runs_without_us(tmp_path):
    run = support.federation(support.mlp(norm=True))
    run.round([0], support.train)
    run.prune(0.5)
    ahp.export_model(run.finish(), (support.X[:1],), tmp_path)
    fresh = support.mlp(norm=True)
    ahp.load_state_dict(fresh, load_file(tmp_path / "model.safetensors"))
    support.assert_same(fresh.state_dict(), run.model.state_dict())
    script = """
import sys, torch
sys.modules["fedahp_plugins"] = None
model = torch.export.load("model.pt2").module()
print([model(torch.ones(n, 8))[0].tolist() for n in (1, 5)][1])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert json.loads(printed) == pytest.approx(
        fresh.eval()(torch.ones(1, 8))[0].tolist(), abs=1e-5
    )


def images():
    layers = [nn.Conv2d(3, 8, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)]
    return nn.Sequential(*layers), (torch.randn(1, 3, 16, 16),), (torch.randn(5, 3, 21, 30),)


def text():
    layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True)
    model = nn.Sequential(nn.Embedding(100, 16), layer)
    return model, (zoo.tokens(),), (torch.randint(100, (1, 31)),)


def graph():
    def forward(m, x, edges):
        x = m.a(x)
        return m.b(x.index_add(0, edges[1], x[edges[0]]))

    example, other = ((torch.randn(n, 4), torch.randint(n, (2, e))) for n, e in [(6, 6), (9, 20)])
    return Net(forward, a=nn.Linear(4, 8), b=nn.Linear(8, 2)), example, other


def compiled():
    return torch.compile(support.mlp(), backend="eager"), (support.X,), (torch.randn(7, 8),)


def parallel():
    return nn.DataParallel(support.mlp()), (support.X,), (torch.randn(7, 8),)


def adapted():
    model, example = zoo.with_lora(lambda: (support.mlp(), (support.X,)), target_modules=["0"])
    return model, example, (torch.randn(7, 8),)


@pytest.mark.parametrize("build", [images, text, graph, compiled, parallel, adapted])
def test_the_program_takes_other_sizes(build, tmp_path):
    model, example, other = build()
    server = ahp.Server(model, example, ahp.Config(method="fedavg"))
    assert server.prune(0.5)
    ahp.export_model(server.model, example, tmp_path)
    program = torch.export.load(tmp_path / "model.pt2")
    expected = outputs_of(server.model.eval(), other)
    torch.testing.assert_close(outputs_of(program.module(), other), expected)
    assert not any(x.any() for x in program.example_inputs[0])


@pytest.mark.parametrize("as_list", [False, True])
def test_arrays_are_saved_without_a_program(as_list, tmp_path):
    (tmp_path / "model.pt2").write_bytes(b"of an older model")
    arrays = {"0": np.arange(6.0).reshape(2, 3).T, "1": torch.tensor(3)}
    assert export_or_warn(list(arrays.values()) if as_list else arrays, None, tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert [saved[key].tolist() for key in arrays] == [x.tolist() for x in arrays.values()]
    assert not (tmp_path / "model.pt2").exists()


@pytest.mark.parametrize("dtype", [torch.cfloat, torch.cdouble])
def test_complex_weights_and_extra_state_are_saved(dtype, tmp_path):
    def build():
        return nn.Sequential(nn.Linear(3, 2, dtype=dtype), zoo.Tagged())

    model, fresh = build(), build()
    ahp.export_model(model, None, tmp_path)
    ahp.load_state_dict(fresh, load_file(tmp_path / "model.safetensors"))
    assert torch.equal(fresh[0].weight, model[0].weight)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["1._extra_state"]) == {"tag": 7}


def test_a_failure_is_only_a_warning_at_the_end_of_a_run(tmp_path, caplog):
    branching = Net(lambda m, x: m.a(x) if x.sum() > 0 else x, a=nn.Linear(8, 8))
    assert not export_or_warn(branching, (support.X,), tmp_path)
    assert "weights are saved" in caplog.text
    assert "a.weight" in load_file(tmp_path / "model.safetensors")
    assert not export_or_warn(support.mlp(), None, tmp_path / "model.safetensors" / "below")


def test_untrained_local_layers_are_refused_until_a_site_has_trained_them(tmp_path):
    model = support.mlp(norm=True)
    mark_untrained(model, [key for key in model.state_dict() if key.startswith("1.")])
    site = ahp.copy_model(model)
    with pytest.raises(ahp.ModelError, match="site_model"):
        ahp.export_model(site, None, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["shared.safetensors"]
    support.train(0, site)
    ahp.export_model(site, None, tmp_path)


def test_frozen_local_weights_are_exported(tmp_path):
    model = support.mlp()
    model[0].requires_grad_(False)
    mark_untrained(model, ["0.weight", "0.bias"])
    assert export_or_warn(model, None, tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_the_page_on_exports_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (Path(__file__).parents[2] / "docs/export.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    torch.testing.assert_close(torch.from_numpy(names["logits"]), names["model"](names["images"]))
