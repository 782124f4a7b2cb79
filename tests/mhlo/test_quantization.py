"""Quantization must round exactly as eager does, so the inputs lie on and beside the ties."""

import copy
import math

import pytest
import torch
from torch import nn

import hal
import hal_mhlo.rules  # noqa: F401
from hal.conformance.case import Function

SCALES = torch.tensor([0.1, 0.013, 0.37, 0.25])
ZEROS = torch.tensor([3, 0, -7, 10], dtype=torch.int32)
TIES = torch.arange(-300, 300) * 0.5 * SCALES[:, None]
X = torch.cat([TIES, TIES.nextafter(TIES + 1), TIES.nextafter(TIES - 1)], 1)
RANGE = (-128, 127)


def fake(x, scales, zeros):
    return [
        torch.fake_quantize_per_tensor_affine(x, 0.1, 3, *RANGE),
        torch.fake_quantize_per_tensor_affine(x, scales[0], zeros[0], *RANGE),
        torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, *RANGE),
        torch.fake_quantize_per_channel_affine(x, scales, zeros + 0.3, 0, *RANGE),
        torch._fake_quantize_learnable_per_tensor_affine(x, scales[:1], zeros[:1] + 0.5, *RANGE),
        torch._fake_quantize_learnable_per_channel_affine(x, scales, zeros + 0.5, 0, *RANGE),
        torch.quantize_per_tensor(x, 0.1, 3, torch.quint8).dequantize(),
    ]


def decomposed(x, scales, zeros):
    ops, storage = torch.ops.quantized_decomposed, (*RANGE, torch.int8)
    by_row = scales[:, None], zeros[:, None]
    by_group = [part.repeat(1, 2) for part in by_row]
    chosen = ops.choose_qparams.tensor(x, *RANGE, 1e-7, torch.int8)
    whole = ops.quantize_per_tensor.tensor(x, *chosen, *storage)
    channels = ops.quantize_per_channel(x, scales, zeros, 0, *storage)
    return [
        ops.quantize_per_tensor(x, 0.1, 3, 0, 255, torch.uint8),
        ops.dequantize_per_tensor.tensor(whole, *chosen, *storage),
        ops.dequantize_per_channel(channels, scales, zeros, 0, *storage),
        ops.dequantize_per_token(ops.quantize_per_token(x, *by_row, *storage), *by_row, *storage, torch.float32),
        ops.quantize_per_channel_group(x, *by_group, *storage, 900),
        ops.choose_qparams_symmetric.tensor(x, 0, 255, 1e-7, torch.uint8),
        ops.choose_qparams_per_token_asymmetric(x, torch.int8),
        torch._int_mm(channels, whole.t()),
    ]


def test_rounding_is_exactly_eagers():
    model = Function(lambda x, edges, *parameters: (fake(edges, *parameters), decomposed(x, *parameters)))
    edges = torch.cat([X, torch.tensor([math.nan, math.inf, -math.inf, 1e30]).expand(4, 4)], 1)
    inputs = X, edges, SCALES, ZEROS
    torch.testing.assert_close(hal.compile(model, verify=False)(*inputs), model(*inputs), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
def test_a_model_from_quantization_aware_training():
    quantization = pytest.importorskip("torch.ao.quantization")
    model, x = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 4)), torch.randn(5, 8)
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)(x)
    model.eval().apply(quantization.disable_observer)
    compiled = hal.compile(model, inputs=x)
    torch.testing.assert_close(compiled(x * 2), copy.deepcopy(model)(x * 2))
    model.apply(quantization.enable_observer)
    with pytest.raises(hal.InputError, match="disable observers"):
        compiled(x * 2)
