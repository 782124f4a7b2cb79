"""Plugins that tests install through real entry points."""

import itertools
import os
import textwrap

from torch.fx.experimental.proxy_tensor import make_fx

from hal import plugin
from hal.registry import loading

_numbers = itertools.count()

PRELUDE = """
import hal
from hal.plugin import *

@hookimpl
def hal_backend():
    return Backend({name!r}, precisions=("float32", "bfloat16"))

@hookimpl
def hal_devices():
    return [Device("chip")]

def alter(results, inputs, request):
    return results

class Eager(Executable):
    def __init__(self, request):
        self.request = request

    def run(self, inputs):
        return alter([result.detach() for result in self.request.module(*inputs)], inputs, self.request)

@hookimpl
def hal_compile(request):
    return Eager(request)
"""


class Site:
    def __init__(self, path, monkeypatch):
        self.path = path
        self._monkeypatch = monkeypatch
        path.mkdir()
        monkeypatch.setenv("PYTHONPATH", str(path), prepend=os.pathsep)

    def install(self, name, source):
        """Install `source` as the entry point `name`. Returns its module's name."""
        module = f"hal_test_plugin_{next(_numbers)}"
        (self.path / f"{module}.py").write_text(textwrap.dedent(source))
        info = self.path / f"{module}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[hal]\n{name} = {module}\n")
        self._monkeypatch.syspath_prepend(self.path)
        self._monkeypatch.setattr(loading, "_registry", None)
        return module

    def backend(self, name, changes=""):
        """Install a working backend that runs eagerly; `changes` redefines any part of it."""
        return self.install(name, PRELUDE.format(name=name) + textwrap.dedent(changes))


class Traced(plugin.Executable):
    """Like a compiler, it fixes all of a model's Python, and its weights; but it is quick, and runs on any torch."""

    def __init__(self, request):
        self.trace = make_fx(lambda *inputs: request.module(*inputs))(*request.inputs)
        for name in {node.target for node in self.trace.graph.nodes if node.op == "get_attr"}:
            tensor = getattr(self.trace, name)
            delattr(self.trace, name)
            vars(self.trace)[name] = tensor.detach().clone()

    def run(self, inputs):
        return [result.clone() for result in self.trace.forward(*inputs)]


class Interpreted(plugin.Executable):
    """Runs the graph in PyTorch, and like a compiler takes no other shapes than the request's."""

    def __init__(self, request):
        self.graph, self.shapes = request.graph(), [tensor.shape for tensor in request.inputs]
        self.refresh(request)

    def refresh(self, request):
        self.weights = [weight.read(request.module).clone() for weight in self.graph.weights]
        return True

    def run(self, inputs):
        assert [tensor.shape for tensor in inputs] == self.shapes
        assert all(tensor.is_contiguous() for tensor in inputs)
        return [result.clone() for result in self.graph.module(*self.weights, *inputs)]


def register(build, name="acme", routes=None, **abilities):
    """Add a backend to this process, whose `hal_compile` is `build`."""

    class Hooks:
        hal_backend = plugin.hookimpl(lambda self: plugin.Backend(name, **abilities))
        hal_devices = plugin.hookimpl(lambda self: [plugin.Device("chip")])
        hal_routes = plugin.hookimpl(lambda self, request: routes)
        hal_compile = plugin.hookimpl(lambda self, request: build(request))

    return plugin.register(Hooks())
