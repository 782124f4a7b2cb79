"""Comparing and selecting, with eager's treatment of NaN."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hal_mhlo.lowering import primitives
from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import convert, elementwise, scalar
from hal_mhlo.lowering.tracing import Value, aten
from hal_mhlo.rules.promotion import common_dtype, pointwise, promoted


def _comparison(packet: Any) -> None:
    @rule(packet.Tensor, packet.Scalar)
    def compare(a: Any, b: Any) -> Tensor:
        (a, b), dtype = promoted(a, b)
        itself = isinstance(a, Value) and isinstance(b, Value) and a.node is b.node
        if itself and dtype.is_floating_point and packet in (aten.eq, aten.le, aten.ge):
            return ~is_nan(a)  # torch-mlir takes every number to equal itself.
        return elementwise(packet.Tensor, a, b, dtype=torch.bool)


for _packet in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge):
    _comparison(_packet)


@rule(aten.isnan.default)
def is_nan(x: Tensor) -> Tensor:
    return x != x if x.is_floating_point() else torch.zeros((), dtype=torch.bool).expand(x.shape)


@rule(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
def where(condition: Tensor, chosen: Any, other: Any) -> Tensor:
    dtype = common_dtype(chosen, other)
    return primitives.where(convert(condition, torch.bool), scalar(chosen, dtype), scalar(other, dtype))


@rule(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return primitives.where(convert(mask, torch.bool), scalar(value, x.dtype), x)


@rule(aten.maximum.default)
def maximum(a: Any, b: Any) -> Tensor:
    return pointwise(aten.maximum.default, a, b)


@rule(aten.minimum.default)
def minimum(a: Any, b: Any) -> Tensor:
    return pointwise(aten.minimum.default, a, b)


@rule(aten.fmax.default)
def maximum_of_numbers(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a.isnan() | (b > a), b, a)


@rule(aten.fmin.default)
def minimum_of_numbers(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a.isnan() | (b < a), b, a)


@rule(aten.clamp.default, aten.clamp.Tensor)
def clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    dtype = common_dtype(x, *(bound for bound in (low, high) if bound is not None))
    x = convert(x, dtype)
    x = x if low is None else maximum(scalar(_in_range(low, dtype), dtype), x)
    return x if high is None else minimum(scalar(_in_range(high, dtype), dtype), x)


def _in_range(bound: Any, dtype: torch.dtype) -> Any:
    """A bound past an integer type's range must not wrap."""
    if isinstance(bound, Tensor) or dtype.is_floating_point or dtype == torch.bool:
        return bound
    return max(torch.iinfo(dtype).min, min(bound, torch.iinfo(dtype).max))
