"""Fake quantization and integer products, rounded exactly as in eager."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import convert, guard, matmul, scalar
from hal_mhlo.lowering.tracing import Unsupported, aten
from hal_mhlo.rules.arithmetic import rounded_product
from hal_mhlo.rules.captured import may_use, node_of
from hal_mhlo.rules.promotion import widen

_OBSERVER = aten._fused_moving_avg_obs_fq_helper_functional.default
_QUANTIZE = (aten.quantize_per_tensor.default, aten.quantize_per_tensor.tensor_qparams)
_SMALLEST_SCALE = 6.1e-5
_STORAGE = {torch.quint8: torch.uint8, torch.qint8: torch.int8}
# So many products of two bytes add up exactly in float32, whose matrix products are far faster than integer ones.
_EXACT_TERMS = 512


@rule(aten._int_mm.default)
def integer_product(a: Tensor, b: Tensor) -> Tensor:
    pieces = zip(a.float().split(_EXACT_TERMS, 1), b.float().split(_EXACT_TERMS, 0))
    first, *rest = (matmul(*pair).int() for pair in pieces)
    return sum(rest, first)


@rule(aten._weight_int8pack_mm.default)
def scaled_product(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return convert(matmul(widen(x), weight.float().t()) * widen(scales), x.dtype)


def _along(x: Tensor, dim: int, *parameters: Tensor) -> list[Tensor]:
    """Parameters for each channel, to broadcast against `x`."""
    return [parameter.reshape([-1] + [1] * (x.dim() - dim % x.dim() - 1)) for parameter in parameters]


def _restored(level: Tensor, scale: Tensor, zero: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    """The value that a level stands for, and whether it is in range. NaN counts as the lowest."""
    return (torch.where(level > low, level.clamp(max=high), low) - zero) * scale, (level >= low) & (level <= high)


@rule(aten.fake_quantize_per_tensor_affine_cachemask.default)
def fake_quantize(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    scale, zero = (scalar(parameter, torch.float32).reshape(()) for parameter in (scale, zero))
    result, mask = _restored((widen(x) * scale.reciprocal()).round() + zero, scale, zero, low, high)
    return convert(result.float(), x.dtype), mask


@rule(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def fake_quantize_if(x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, *limits: int) -> tuple[Tensor, Tensor]:
    return _if_enabled(enabled, x, *fake_quantize(x, scale, zero.int(), *limits))


def _if_enabled(enabled: Tensor, x: Tensor, result: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    disabled = enabled.reshape(()) == 0
    return torch.where(disabled, x, result), mask | disabled


@rule(aten.fake_quantize_per_channel_affine_cachemask.default)
def fake_quantize_channels(
    x: Tensor, scale: Tensor, zero: Tensor, dim: int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    scale, zero = _along(x, dim, scale.float(), zero)
    steps = rounded_product(widen(x), scale.reciprocal())
    if zero.is_floating_point():
        level = (steps + zero).float().round().double()
    else:
        guard((zero >= low) & (zero <= high), "a zero point is not between quant_min and quant_max")
        level = steps.round() + zero
    # Eager passes the level through int64, where whatever overflows is the least.
    result, mask = _restored(torch.where(level < 2.0**63, level, -torch.inf), scale, zero, low, high)
    return convert(result, x.dtype), mask


@rule(aten._fake_quantize_learnable_per_tensor_affine.default)
def fake_quantize_learnt(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, gradient: float) -> Tensor:
    return fake_quantize(x, scale[0], zero[0].round().clamp(low, high), low, high)[0]


@rule(aten._fake_quantize_learnable_per_channel_affine.default)
def fake_quantize_learnt_channels(
    x: Tensor, scale: Tensor, zero: Tensor, dim: int, low: int, high: int, gradient: float
) -> Tensor:
    return fake_quantize_channels(x, scale, zero.round().clamp(low, high).int(), dim, low, high)[0]


@rule(_OBSERVER)
def observe_and_fake_quantize(
    x: Tensor,
    observing: Tensor,
    enabled: Tensor,
    least: Tensor,
    most: Tensor,
    scale: Tensor,
    zero: Tensor,
    rate: float,
    low: int,
    high: int,
    dim: int,
    per_channel: bool,
    symmetric: bool,
) -> tuple[Tensor, ...]:
    if not least.numel():
        raise Unsupported("its observer has seen no data yet")
    rows = (x.movedim(dim, 0) if per_channel else x).float().reshape(least.numel(), -1)
    bounds = []
    for position, old, seen in ((2, least, rows.amin(1)), (3, most, rows.amax(1))):
        moved = torch.where(old.isinf(), seen, old + rate * (seen - old))
        bounds.append(torch.where(observing != 0, moved, old).view(old.shape))
        if not may_use(_OBSERVER, position):  # The example left it as it was, so it is not kept as state.
            guard(bounds[-1] == old, "an observer's range moves, which it did not when compiled: disable observers")
    chosen = _parameters(bounds[0], bounds[1], low, high, symmetric)
    scale, zero = (torch.where(enabled != 0, new.to(old.dtype), old) for new, old in zip(chosen, (scale, zero)))
    if per_channel:
        quantized = fake_quantize_channels(x, scale, zero, dim, low, high)
    else:
        quantized = fake_quantize(x, scale, zero, low, high)
    return *_if_enabled(enabled, x, *quantized), *bounds, scale, zero


def _parameters(least: Tensor, most: Tensor, low: int, high: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    """The scale and the zero point that the fused observer chooses for a range."""
    centered, half = (least < 0) & (most > 0) & symmetric, (high - low) // 2
    step = torch.maximum(-least / (half + 1), most / half)
    least = torch.where(centered, -step * (half + 1), least.clamp(max=0)).double()
    most = torch.where(centered, step * half, most.clamp(min=0)).double()
    scale = ((most - least) / (high - low)).float()
    scale = torch.where(scale.reciprocal().isinf(), 0.1, scale)
    below, above = -least / scale, most / scale
    zero = torch.where(abs(low) + below < abs(high) + above, low + below, high - above)
    return scale.clamp(min=_SMALLEST_SCALE), torch.where(centered, (low + high) / 2, zero).round().clamp(low, high)


def _is_only_dequantized(node: Any) -> bool:
    """Export takes a quantized tensor for a float one. It can be carried as one, if nothing else sees it."""
    is_bytes = node is not None and node.target in _QUANTIZE and node.args[3] in _STORAGE
    return is_bytes and all(user.target is aten.dequantize.self for user in node.users)


def _adds_before_rounding() -> bool:
    """torch 2.13 adds the zero point in a fused step before it rounds, and 2.16 afterwards. A tie tells them apart."""
    return bool(torch.quantize_per_tensor(torch.full([64], 0.5), 1.0, 1, torch.quint8).int_repr()[0] == 2)


@rule(*_QUANTIZE)
def quantize(x: Tensor, scale: Any, zero: Any, dtype: torch.dtype) -> Tensor:
    if not _is_only_dequantized(node_of(*_QUANTIZE)):
        raise Unsupported("a quantized tensor must have 8 bits, and can only be dequantized")
    limits = torch.iinfo(_STORAGE[dtype])
    scale, zero = (scalar(parameter, torch.float32).reshape(()) for parameter in (scale, zero))
    if _adds_before_rounding():
        level = (x.double() * scale.reciprocal() + zero).float().round()
    else:
        level = (x * scale.reciprocal()).round() + zero
    # Unlike in the fake kind, NaN counts as the highest.
    return _restored(torch.where(x.isnan(), torch.inf, level), scale, zero, limits.min, limits.max)[0]


@rule(aten.dequantize.self)
def dequantize(x: Tensor) -> Tensor:
    node = node_of(aten.dequantize.self)
    if node is None or not _is_only_dequantized(node.args[0]):
        raise Unsupported("its operand must come straight from quantize_per_tensor")
    return x
