"""The operators of models that PT2E has converted. Their kernels are Python, and serve as rules where they can."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import convert, guard, scalar
from hal_mhlo.rules.arithmetic import rounded_product

with contextlib.suppress(ImportError):
    import torch.ao.quantization.fx._decomposed  # It defines the operators.

# These kernels never read a tensor's values into Python. choose_qparams_per_token is left out: export is told
# other dtypes than it returns, so what follows it would round differently.
_TRACEABLE = (
    "quantize_per_channel dequantize_per_channel dequantize_per_token dequantize_per_channel_group"
    " choose_qparams_per_token_asymmetric convert_element_type"
)


def _overloads(names: str) -> list[Any]:
    packets = filter(None, (getattr(torch.ops.quantized_decomposed, name, None) for name in names.split()))
    return [getattr(packet, overload) for packet in packets for overload in packet.overloads()]


for _op in _overloads(_TRACEABLE):
    rule(_op)(functools.partial(_op._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd))


def _number(value: Any) -> Tensor:
    """As `.item()` gives it: precise, but with no say in the dtype of a result."""
    return scalar(value, torch.float64).reshape(())


@rule(*_overloads("quantize_per_tensor"))
def quantize(x: Tensor, scale: Any, zero: Any, low: Any, high: Any, dtype: torch.dtype) -> Tensor:
    level = (x.float() * _number(scale).reciprocal().float()).round() + _number(zero).float()
    return convert(level.clamp(_number(low).float(), _number(high).float()), dtype)


@rule(*_overloads("dequantize_per_tensor"))
def dequantize(x: Tensor, scale: Any, zero: Any, *storage: Any, out_dtype: torch.dtype | None) -> Tensor:
    dtype = out_dtype or torch.float32
    factor = _number(scale).to(torch.promote_types(dtype, torch.float32))
    return convert((x.to(dtype) - _number(zero).to(dtype)) * factor, dtype)


@rule(*_overloads("quantize_per_token"))
def quantize_rows(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, dtype: torch.dtype) -> Tensor:
    return convert((rounded_product(x, scale.reciprocal()) + zero).round().clamp(low, high), dtype)


@rule(*_overloads("quantize_per_channel_group"))
def quantize_groups(
    x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, dtype: torch.dtype, size: int
) -> Tensor:
    guard(~x.isnan(), "quantize_per_channel_group met a NaN")
    groups = x.reshape(-1, min(size, x.shape[-1]))
    return quantize_rows(groups, scale.reshape(-1, 1), zero.reshape(-1, 1), low, high, dtype).view(x.shape)


def _range(x: Tensor) -> tuple[Tensor, Tensor]:
    guard(~x.isnan(), "choose_qparams met a NaN")
    return x.min().clamp(max=0).view(1), x.max().clamp(min=0).view(1)


@rule(*_overloads("choose_qparams"))
def choose(x: Tensor, low: int, high: int, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    least, most = _range(x)
    scale = ((most - least) / (high - low)).float().clamp(min=epsilon)
    return scale.double(), (low - (least / scale).round().long()).clamp(low, high)


@rule(*_overloads("choose_qparams_symmetric"))
def choose_symmetric(x: Tensor, low: int, high: int, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    least, most = _range(x)
    scale = (torch.maximum(-least, most) / ((high - low) / 2)).float().clamp(min=epsilon)
    return scale.double(), torch.tensor([128 if dtype == torch.uint8 else 0])
