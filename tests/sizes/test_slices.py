"""Capture computes only the part of a tensor that is used."""

import pytest
import torch
from hypothesis import given, settings
from torch import nn
from torch._decomp import core_aten_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

import hal
from hal.conformance.case import expect
from hal.graph.passes.slices import push_slices_back
from support.chains import CHAINS, values_along
from support.models import Parts
from support.plugins import Interpreted


@pytest.mark.parametrize(("token", "dynamic"), [(0, False), (-1, True)])
def test_any_backend_gets_products_of_only_the_token_that_is_used(token, dynamic, backend):
    def build(request):
        nodes = request.graph().module.graph.nodes
        rows.append([len(node.meta["val"]) for node in nodes if "mm." in str(node.target)])
        return Interpreted(request)

    layers, rows = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)), []
    model = Parts(lambda self, x: self.norm(x + self.layers(x))[:, token], layers=layers, norm=nn.LayerNorm(8))
    fast = hal.compile(model, backend=backend(build), dynamic=dynamic)
    for x in (torch.randn(4, 16, 8), torch.randn(4, 32, 8)):
        expect(fast(x), model(x))
    assert rows and all(each == [4, 4] for each in rows)


@pytest.mark.slow
@settings(max_examples=60)
@given(CHAINS, CHAINS)
def test_slices_move_through_any_chain(steps, others):
    def chain(x, weights):
        values = values_along(steps, x @ weights)
        return [values[-1].select(others[0][1] % values[-1].dim(), -1), *values[1 : len(others) - 3]]

    inputs = torch.randn(2, 4, 6), torch.randn(6, 6)
    module = make_fx(chain, core_aten_decompositions(), "fake")(*inputs)
    push_slices_back(module.graph)
    module.recompile()
    expect(module(*inputs), chain(*inputs))


@pytest.mark.parametrize("cut", [(slice(None), 0), (..., 0)])
def test_a_norm_along_the_cut_dimension_stays_whole(cut, backend):
    model = Parts(lambda self, x: (self.norm(x) + self.layer(x))[cut], norm=nn.LayerNorm([6, 8]), layer=nn.Linear(8, 8))
    assert hal.compile(model, backend=backend(Interpreted), inputs=torch.randn(2, 6, 8)).report.verified
