import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import run_hal

MODEL = """
import torch
from torch import nn

class Squash(nn.Module):
    def forward(self, x):
        return (x + 1).tanh() * 2

def build():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), Squash(), nn.Linear(4, 4), Squash()).eval(), torch.randn(2, 4)
"""
BACKEND = """
import torch

class Interpreter(torch.fx.Interpreter):
    def call_function(self, target, args, kwargs):
        return super().call_function(target, args, kwargs) * (1.1 if "tanh" in str(target) else 1)

class Interpreted(Executable):
    def __init__(self, request):
        self.graph = request.graph()
        self.weights = [weight.read(request.module) for weight in self.graph.weights]
        if CRASH and "tanh" in str(self.graph.module.graph):
            with Workspace(request.timeout) as workspace:
                workspace.run("cc", ["sh", "-c", "ulimit -c 0; kill -SEGV $$"])

    def run(self, inputs):
        return Interpreter(self.graph.module).run(*self.weights, *inputs)

@hookimpl
def hal_compile(request):
    return Interpreted(request)
"""


@pytest.mark.parametrize(("crash", "code"), [(False, 5), (True, 4)])
@pytest.mark.slow
def test_bisection_names_the_operator_and_writes_a_reproducer(site, capfd, tmp_path, monkeypatch, crash, code):
    site.backend("acme", f"CRASH = {crash}\n{BACKEND}")
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(MODEL)
    assert "--debug" in run_hal(capfd, "compile", "net.py:build", "-b", "acme").err
    assert not list(tmp_path.glob("hal-debug-*"))

    result = run_hal(capfd, "compile", "net.py:build", "-b", "acme", "--debug", "--json")
    assert result.code == code
    assert result.json["error"]["notes"][0].startswith("the first operator at fault is aten.tanh.default in 2, at ")
    (folder,) = tmp_path.glob("hal-debug-*")
    assert (folder / "model.py").read_text().count("torch.ops.aten.") == 1
    assert "torch" in json.loads((folder / "versions.json").read_text())
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    assert subprocess.run(["sh", folder / "reproduce.sh"], capture_output=True).returncode == code
