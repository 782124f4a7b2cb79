"""The functions that IREE lacks, or approximates loosely or on only part of their domain."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor

from hal_mhlo.expansions.iree import is_iree
from hal_mhlo.expansions.table import expands
from hal_mhlo.lowering.primitives import convert, elementwise, guard
from hal_mhlo.lowering.tracing import Tracer, Unsupported, aten
from hal_mhlo.rules.functions.transcendentals import polynomial

# Three parts of pi/2, the first two short enough that their products with a whole number are exact.
_HALF_PI = (1.570796012878418, 3.139164164167596e-07, 6.223372171896613e-14)
# The same for float32, in which the whole numbers have 11 bits.
_SHORT_HALF_PI = (1.5703125, 0.0004837512969970703, 7.549533620476723e-08, 2.5633440682570896e-12)


def _in_float64(op: Any, function: Callable[[Tensor], Tensor]) -> None:
    expands(op, is_iree)(lambda x: function(x) if x.dtype == torch.float64 else elementwise(op, x))


def _lacking(x: Tensor) -> Tensor:
    raise Unsupported("IREE lacks it in float64")


def _expm1(x: Tensor) -> Tensor:
    series = x * polynomial(x, [1 / math.factorial(k) for k in range(7, 0, -1)])
    return torch.where(x.abs() < 0.01, series, x.exp() - 1)


def _log1p(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 0.01, x * polynomial(-x, [1 / k for k in range(8, 0, -1)]), (1 + x).log())


def _tanh(x: Tensor) -> Tensor:
    growth = (2 * x.clamp(-20, 20)).expm1()
    return growth / (growth + 2)


_in_float64(aten.expm1.default, _expm1)
_in_float64(aten.log1p.default, _log1p)
_in_float64(aten.tanh.default, _tanh)
for _op in (aten.asin, aten.acos, aten.atan, aten.erf):
    _in_float64(_op.default, _lacking)


def _reduced(angle: Tensor) -> tuple[Tensor, Tensor]:
    """Range reduction: the remainder of the angle, and the number of quarter turns that were subtracted."""
    turns = (angle * (2 / math.pi)).round()
    for part in _HALF_PI:
        angle = angle - turns * part
    return angle, turns


def _reduced_in_float32(angle: Tensor) -> tuple[Tensor, Tensor]:
    turns = (angle * (2 / math.pi)).round()
    many = (turns / 2048).round() * 2048
    for part in _SHORT_HALF_PI:
        angle = angle - many * part - (turns - many) * part
    return angle, turns


def _sine(x: Tensor, quarter_turns: int) -> Tensor:
    """sin(x + quarter_turns * pi/2), by Taylor series."""
    has_float64 = Tracer.current().target.has_float64
    bits = 31 if has_float64 else 22
    guard(~(x.abs() > 2.0**bits) | x.isinf(), f"an angle past 2**{bits} is too large for the iree runtime")
    angle, turns = _reduced(x.double()) if has_float64 else _reduced_in_float32(x)
    terms = range(8 if x.dtype == torch.float64 else 5, -1, -1)
    sine = angle * polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    cosine = polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n) for n in terms])
    quadrant = torch.where(turns.abs() <= 2.0**31, turns, 0).int() + quarter_turns
    result = torch.where(quadrant & 1 == 0, sine, cosine)
    return torch.where(quadrant & 2 == 0, result, -result)


expands(aten.sin.default, is_iree)(lambda x: convert(_sine(x, 0), x.dtype))
expands(aten.cos.default, is_iree)(lambda x: convert(_sine(x, 1), x.dtype))
expands(aten.tan.default, is_iree)(lambda x: convert(_sine(x, 0) / _sine(x, 1), x.dtype))


@expands(aten.atan2.default, is_iree)
def angle_of(y: Tensor, x: Tensor) -> Tensor:
    slope = torch.where((y == 0) & (x == 0), 0, torch.where(y.isinf() & x.isinf(), 1, y.abs() / x.abs()))
    angle = torch.where(x.signbit(), math.pi - slope.atan(), slope.atan())
    return torch.where(y.signbit(), -angle, angle)


@expands(aten.pow.Tensor_Tensor, is_iree)
def power_by_logarithm(base: Tensor, exponent: Tensor) -> Tensor:
    dtype, tracer = base.dtype, Tracer.current()
    if tracer.target.has_float64 or tracer.place in tracer.sensitive:  # In float32, 2**3 may be 7.9999995.
        base, exponent = base.double(), exponent.double()
    size = (exponent * base.abs().log()).exp()
    size = torch.where((exponent == 0) | (base == 1) | ((base == -1) & exponent.isinf()), 1, size)
    whole = exponent.floor() == exponent
    odd = whole & ((exponent / 2).floor() != exponent / 2)
    signed = torch.where(base.signbit() & odd, -size, size)
    return convert(torch.where((base < 0) & ~base.isinf() & ~whole, math.nan, signed), dtype)
