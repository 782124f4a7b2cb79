"""Each pass keeps eager's answers, and does what it is for."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch.nn import functional as F
from torch.testing import assert_close

import hal
from hal.conformance.case import expect
from hal_mhlo.kernels.specs import FromTiles
from support.chains import CHAINS, values_along
from support.lowering import lowered
from support.models import Parts


def checked(function, *shapes, **options):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) for shape in shapes]
    result = lowered(function, *inputs, **options)
    expect(result.results, list(function(*inputs)))
    return result


@settings(max_examples=200)
@given(CHAINS, st.booleans())
def test_permutes_move_through_any_chain(steps, also_first):
    def chain(x):
        values = values_along(steps, x.sin())
        return [values[-1], values[1]] if also_first else [values[-1]]

    checked(chain, (2, 4, 6))


def test_products_of_one_input_are_joined():
    result = checked(lambda x, *w: [F.linear(x, each) for each in w], (70, 8), (4, 8), (6, 8), (2, 8), weights=3)
    assert result.shapes("mm") == [[70, 12]]


@pytest.mark.parametrize(("rows", "shape"), [(5, [9, 5]), (70, [70, 9])])
def test_weights_go_left_when_rows_are_few(rows, shape):
    assert checked(lambda x, w: [x @ w], (rows, 8), (8, 9), weights=1).shapes("mm") == [shape]


sizes = st.tuples(st.integers(1, 3), st.integers(1, 3))


@given(sizes, sizes, sizes, sizes, st.sampled_from([(3, 1), (32, 1), (32, 2)]), st.sampled_from([6, 19]))
def test_every_convolution_algorithm(taps, stride, padding, dilation, kind, size):
    (channels, groups), padding = kind, [margin - 1 for margin in padding]
    assume(all(gap * (count - 1) < size for gap, count in zip(dilation, taps)))
    shapes = (2, channels, size, size + 1), (4, channels // groups, *taps), (4,)
    checked(lambda x, w, b: [F.conv2d(x, w, b, stride, padding, dilation, groups)], *shapes, weights=2)


@pytest.mark.slow
def test_winograd_leaves_what_is_compared_rounded_or_divided_by():
    def forward(self, mask):
        box, *others = self.ones
        counts = [F.conv2d(mask, ones, padding=1) for ones in others]
        rounded = map_rows(lambda x: F.conv2d(x, box, padding=1).floor(), mask[None])
        return counts[0] == 0, rounded, counts[1] / (counts[1] + 1e-8), F.elu(self.smooth(mask))

    ones = nn.ParameterList(torch.ones(32, 32, 3, 3) for _ in range(3))
    model, mask = Parts(forward, ones=ones, smooth=nn.Conv2d(32, 32, 3)), torch.ones(1, 32, 28, 28)
    fast = hal.compile(model, inputs=mask, route="stablehlo-xla")
    mask[..., 5:19, 6:21] = 0
    assert_close(fast(mask)[:3], model(mask)[:3], rtol=0, atol=0)
    specs = [spec for spec, _ in fast._own.variants.latest().executable._interface.kernels]
    assert [spec.height for spec in specs if isinstance(spec, FromTiles)] == [26]


def test_a_chain_of_convolutions_stays_channels_last():
    def block(x, first, second, bias):
        x = F.max_pool2d(F.conv2d(x, first, bias).relu(), 3, 2, 1)
        return [(x + F.conv2d(x, second, bias, padding=1)).relu().mean((2, 3))]

    result = checked(block, (2, 5, 14, 14), (32, 5, 1, 1), (32, 32, 3, 3), (32,), weights=3)
    assert [shape for shape in result.shapes("permute") if len(shape) == 4] == [[2, 14, 14, 5]]


def test_prepared_weights_follow_new_weights_natively():
    def network():
        layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Conv2d(32, 8, 3, 2)]
        layers[1].running_var.uniform_(0.5, 2)
        return nn.Sequential(*layers).eval()

    x, other = torch.randn(1, 3, 32, 32), network()
    fast = hal.compile(network(), inputs=x, route="stablehlo-xla")
    fast.load_state_dict(other.state_dict())
    assert_close(fast(x), other(x), rtol=1e-4, atol=1e-5)
    assert fast.report.compilations == 1


@pytest.mark.parametrize("rows", [1, 8, 80])
@pytest.mark.parametrize("own", [torch.float32, torch.bfloat16])
def test_bfloat16_products_reach_xla_and_sum_in_float32(rows, own):
    model, x = nn.Linear(1024, 600, bias=False).eval().to(own), torch.randn(rows, 1024).to(own)
    fast = hal.compile(model, inputs=x, precision="bfloat16", route="stablehlo-xla", options={"kernels": False})
    exact = F.linear(x.bfloat16().double(), model.weight.bfloat16().double())
    assert_close(fast(x), exact.to(own))
    (program,) = fast._own.variants.latest().executable._runtime.programs[0].executable.hlo_modules()
    assert "f32[600,1024]" not in program.to_string().partition("ENTRY")[2]
