"""Operators on the bits of floats. Done in integers, they are exact for subnormal numbers too."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import bitcast, convert
from hal_mhlo.lowering.tracing import aten
from hal_mhlo.rules.promotion import common_dtype, widen

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _sign_and_size(x: Tensor) -> tuple[Tensor, Tensor]:
    """The sign bit in its place, and all the other bits."""
    bits = bitcast(x, _INTEGERS[x.dtype.itemsize])
    return bits & torch.iinfo(bits.dtype).min, bits & torch.iinfo(bits.dtype).max


@rule(aten.nextafter.default)
def next_after(x: Tensor, target: Tensor) -> Tensor:
    dtype = common_dtype(x, target)
    (sign, size), (target_sign, target_size) = (_sign_and_size(convert(operand, dtype)) for operand in (x, target))
    sign = torch.where(size == 0, target_sign, sign)
    step = torch.where(sign == target_sign, (target_size - size).sign(), -1)
    return torch.where(x.isnan() | target.isnan(), math.nan, bitcast(sign | (size + step), dtype))


@rule(aten.frexp.Tensor)
def mantissa_and_exponent(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = widen(x)
    limits = torch.finfo(wide.dtype)
    width, half = -int(math.log2(limits.eps)), -int(math.log2(limits.tiny))  # `half` is the exponent field of 0.5.
    sign, size = _sign_and_size(wide)
    # Converting a subnormal number's bits, as an integer, normalizes them.
    is_subnormal = size >> width == 0
    normal = torch.where(is_subnormal, _sign_and_size(size.to(wide.dtype))[1], size)
    exponent = (normal >> width) - torch.where(is_subnormal, 2 * half + width, half)
    mantissa = bitcast(sign | (half << width) | (normal & ((1 << width) - 1)), wide.dtype)
    is_special = (size == 0) | ~wide.isfinite()
    return torch.where(is_special, x, convert(mantissa, x.dtype)), torch.where(is_special, 0, exponent).int()
