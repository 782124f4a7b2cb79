"""`quantize="int8"` in the core, for any backend."""

import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import hal
from hal.frontend.int8 import Int8Weight, quantized
from hal.frontend.shadow import slots
from support.models import Parts
from support.plugins import Traced

X = torch.linspace(-1, 1, 64).view(4, 16)


def network():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8)).eval()


@given(st.integers(-30, 30), st.sampled_from([torch.float32, torch.float64]), st.booleans())
def test_each_channel_is_within_half_a_step_and_never_saturates(exponent, dtype, is_transposed):
    layer = (nn.ConvTranspose1d if is_transposed else nn.Conv1d)(6, 6, 3, dtype=dtype)
    channels = layer.weight.data.transpose(0, int(is_transposed))
    channels *= torch.tensor([0, 1e-3, 1, 1, 1, 1e3]).view(6, 1, 1) * 10.0**exponent
    weight = quantized("weight", slots(layer)["weight"])
    errors = (weight - layer.weight).transpose(0, int(is_transposed)).abs().amax((1, 2))
    assert isinstance(weight, Int8Weight) and weight.dtype == dtype and weight.integers.min() >= -127
    assert (errors <= channels.abs().amax((1, 2)) / 253.9).all()


@pytest.mark.parametrize("name", ["torch", "traced"])
def test_the_report_keeps_the_two_errors_apart_and_the_model_is_untouched(name, traced):
    model = network()
    exact = model(X)
    fast = hal.compile(model, backend=name, inputs=X, quantize="INT8")
    report, error = fast.report, (fast(X) - exact).norm() / exact.norm()
    assert report.verified and report.max_scaled_error < 1e-5
    assert 1e-3 < error < 2e-2 and report.quantization_error == pytest.approx(error.item(), rel=0.01)
    assert "from the float model's results" in str(report)
    assert torch.equal(model(X), exact)
    assert_close(pickle.loads(pickle.dumps(fast))(X), fast(X))
    with torch.no_grad():
        model[2].weight.mul_(3)
    assert_close(fast(X), model(X), rtol=0, atol=0.03)


def test_an_example_of_zeros_does_not_hide_the_error():
    model = nn.Sequential(nn.Embedding(50, 16, padding_idx=0), nn.Linear(16, 8, bias=False)).eval()
    tokens = torch.arange(48).view(4, 12)
    fast = hal.compile(model, backend="torch", inputs=torch.zeros_like(tokens), quantize="int8")
    reported, exact = fast.report.quantization_error, model(tokens).detach()
    assert reported == pytest.approx(float((fast(tokens) - exact).norm() / exact.norm()), rel=0.3)


def test_verification_is_tight(backend):
    class Off(Traced):
        def run(self, inputs):
            return [result * 1.004 for result in super().run(inputs)]

    with pytest.raises(hal.VerificationError):
        hal.compile(network(), backend=backend(Off), inputs=X, quantize="int8")


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_weight_that_int8_cannot_hold_is_named(value):
    model = network()
    model[2].weight.data[1, 1] = value
    with pytest.raises(hal.ModelLoadError, match=r"2\.weight holds a NaN"):
        hal.compile(model, backend="torch", inputs=X, quantize="int8")


def test_it_warns_when_it_does_nothing_or_too_much():
    with pytest.warns(hal.HalWarning, match="no weight to quantize"):
        hal.compile(nn.LayerNorm(16).eval(), backend="torch", inputs=X, quantize="int8")
    model = nn.Linear(16, 4, bias=False).eval()
    model.weight.data[:, 0] = 1000
    with pytest.warns(hal.HalWarning, match="changes the model's results by more than"):
        hal.compile(model, backend="torch", inputs=X * (torch.arange(16) > 0), quantize="int8")


def test_what_cannot_be_quantized_is_refused():
    with pytest.raises(hal.ConfigError, match="int8"):
        hal.compile(network(), quantize="int4")
    with pytest.raises(hal.HalError, match="cannot have it quantized"):
        hal.compile(network(), backend="ipu", device="emulator", quantize="int8")


def test_a_copy_of_a_weight_can_be_written_to_and_a_weight_can_be_returned():
    def forward(self, x):
        copies = self.layer.weight.clone(), self.layer.weight.double()
        for each in copies:
            each[0] = 0
        return x @ copies[0].T, x.double() @ copies[1].T, self.layer.weight

    model = Parts(forward, layer=nn.Linear(16, 16).requires_grad_(False))
    results = hal.compile(model, backend="torch", quantize="int8")(X)
    assert not results[0][:, 0].any() and not results[1][:, 0].any() and type(results[2]) is torch.Tensor
    assert_close(results, model(X), rtol=0, atol=0.02)


def test_each_group_of_a_transposed_convolution_has_its_own_scale():
    layer = nn.ConvTranspose2d(4, 4, 4, groups=4)
    layer.weight.data[0] *= 1000
    assert_close(quantized("weight", slots(layer)["weight"])[1:], layer.weight[1:], rtol=0, atol=2e-3)
