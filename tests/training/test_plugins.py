"""What training asks of a plugin that has handles, and no `resident_buffers`."""

import pytest
import torch
from torch import nn

import hal
from hal import plugin
from support.generation import OnDevice
from support.models import Parts

X = torch.ones(2, 4)


def test_a_later_backward_takes_a_route_that_suits_the_inputs():
    routes = []

    class Hooks:
        hal_backend = plugin.hookimpl(lambda self: plugin.Backend("by-inputs"))
        hal_devices = plugin.hookimpl(lambda self: [plugin.Device("chip")])
        hal_routes = plugin.hookimpl(lambda self, request: ["with inputs" if request.inputs else "without"])
        hal_compile = plugin.hookimpl(lambda self, request: routes.append(request.route) or OnDevice(request))

    model = Parts(lambda self, x: (self.first(x), self.second(x)), first=nn.Linear(4, 4), second=nn.Linear(4, 4))
    name = plugin.register(Hooks())
    try:
        hal.compile(model, backend=name, gradients=True)(X)[0].sum().backward()
    finally:
        plugin.unregister(name)
    assert routes == ["with inputs"] * 3


def test_a_step_that_changes_a_frozen_weight_is_refused(backend):
    class Corrupting(OnDevice):
        def run(self, inputs):
            results = super().run(inputs)
            results[-1].tensor.mul_(2)
            return results

    frozen = nn.Linear(4, 4, bias=False).requires_grad_(False)
    model = Parts(lambda self, x: self.head(self.frozen(x)).square().mean(), frozen=frozen, head=nn.Linear(4, 1))
    with pytest.raises(hal.VerificationError, match=r"changes frozen\.weight, which is not trained"):
        hal.compile(model, backend=backend(Corrupting), training=True, optimizer="sgd", inputs=X)
