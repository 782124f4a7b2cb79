"""A repeated layer is traced once, and the graph is the model all the same."""

import logging

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hal
from hal.graph import describe
from hal.graph.passes.repeats import templates
from support.plugins import Interpreted

X = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))


class Layer(nn.Module):
    def __init__(self, number, body):
        super().__init__()
        self.linear, self.number, self.body = nn.Linear(4, 4), number, body

    def forward(self, x, notes):
        return self.body(self, self.linear(x).tanh() * 2, x, notes)


class Stack(nn.Module):
    def __init__(self, body, between=lambda x: x):
        super().__init__()
        self.layers, self.between = nn.ModuleList(Layer(number, body) for number in range(4)), between

    def forward(self, x):
        notes, x = [], x + 1
        for layer in self.layers:
            x = self.between(layer(x, notes))
        return x, notes


def noting(layer, y, x, notes):
    notes.append((y - x).sum(1))
    return y + x


def asserting(layer, y, x, notes):
    assert (x.abs() < 1e6).all()
    return y * 1e3


def swallowing(layer, y, x, notes):
    try:
        return y.sin() if layer.number < 2 else y.cos()
    except Exception:
        return y


ALIKE = {
    "plain": lambda layer, y, x, notes: y + x,
    "with side effects in Python": noting,
    "in place on its own tensors": lambda layer, y, x, notes: y.add_(x).relu_(),
    "with constants and sizes": lambda layer, y, x, notes: (
        y * torch.tensor([1.0, 2, 3, 4], device=y.device) / x.shape[1]
    ),
}
UNLIKE = {
    "another constant": lambda layer, y, x, notes: y / (layer.number + 1),
    "another function": lambda layer, y, x, notes: y.sin() if layer.number != 2 else y.cos(),
    "one more call": lambda layer, y, x, notes: y.neg() if layer.number == 3 else y,
    "one call less": lambda layer, y, x, notes: y if layer.number == 3 else y.neg(),
    "another operand": lambda layer, y, x, notes: y * (x if layer.number == 2 else y),
    "another slice": lambda layer, y, x, notes: y + y[..., layer.number : layer.number + 1],
    "a small constant": lambda layer, y, x, notes: y.roll(int(torch.tensor(layer.number)), -1),
    "a write to its input": lambda layer, y, x, notes: x.add_(y) + 1,
    "results that are views": lambda layer, y, x, notes: (notes.append(y[0]), y)[1],
    "a caught exception": swallowing,
}


def compiled(backend, model, **config):
    graphs = []
    name = backend(lambda request: (graphs.append(request.graph()), Interpreted(request))[1])
    return hal.compile(model.eval(), backend=name, inputs=X, verify=False, **config), graphs


@pytest.mark.parametrize("kind", ALIKE)
def test_like_layers_are_traced_once(backend, monkeypatch, caplog, kind):
    traced, record = [], templates._Template.finish
    monkeypatch.setattr(templates._Template, "finish", lambda self: (traced.append(self), record(self)))
    model = Stack(ALIKE[kind])
    with caplog.at_level(logging.INFO, "hal"):
        fast, graphs = compiled(backend, model, dynamic=kind == "with constants and sizes")
    assert len(traced) == 1 and "by itself" not in caplog.text
    assert_close(fast(X), model(X))
    uses = [describe(node) for node in graphs[0].module.graph.nodes if "tanh" in node.name]
    assert [use.module for use in uses] == [f"layers.{number}" for number in range(4)]


@pytest.mark.parametrize("kind", UNLIKE)
def test_layers_that_differ_keep_their_differences(backend, kind):
    model = Stack(UNLIKE[kind], between=lambda x: x.mul_(0.5) if kind == "results that are views" else x)
    assert_close(compiled(backend, model)[0](X), model(X))


def test_each_copy_keeps_its_assertions(backend):
    model = Stack(asserting, between=lambda x: x * 1)
    graph = compiled(backend, model)[1][0].module.graph
    assert sum("assert_async" in str(node.target) for node in graph.nodes) == 4
