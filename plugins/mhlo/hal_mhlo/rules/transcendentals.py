"""Exponentials, powers and trigonometry.

IREE approximates some of these loosely, or only on part of their domain; for it they are spelt out here.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import convert, elementwise, guard, runs_on
from hal_mhlo.lowering.tracing import Unsupported, Value, aten
from hal_mhlo.rules.promotion import promoted

Function = Callable[..., Tensor]

# Three parts of pi/2, the first two short enough that their products with a whole number are exact.
_HALF_PI = (1.570796012878418, 3.139164164167596e-07, 6.223372171896613e-14)
_LARGEST_ANGLE = 2.0**31


def floating(*operators: Any) -> Callable[[Function], Function]:
    """Register a function of tensors in float32 or float64, for operators that make floats from anything."""

    def register(function: Function) -> Function:
        @rule(*operators)
        def lowered(*operands: Any) -> Tensor:
            wide, dtype = promoted(*operands, floating=True)
            return convert(function(*wide), dtype)

        return function

    return register


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Horner's rule, highest power first."""
    result = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        result = result * x + coefficient
    return result


def _native(op: Any, float64_on_iree: bool = True) -> Function:
    def function(*operands: Tensor) -> Tensor:
        if not float64_on_iree and operands[0].dtype == torch.float64 and runs_on("iree", *operands):
            raise Unsupported("IREE lacks it in float64")
        return elementwise(op, *operands)

    return function


for _op in (aten.exp, aten.log, aten.sqrt, aten.rsqrt, aten.sigmoid):
    floating(_op.default)(_native(_op.default))
for _op in (aten.asin, aten.acos, aten.atan, aten.erf):
    floating(_op.default)(_native(_op.default, float64_on_iree=False))


@floating(aten.expm1.default)
def expm1(x: Tensor) -> Tensor:
    if x.dtype == torch.float64 and runs_on("iree", x):
        series = x * polynomial(x, [1 / math.factorial(k) for k in range(7, 0, -1)])
        return torch.where(x.abs() < 0.01, series, x.exp() - 1)
    return elementwise(aten.expm1.default, x)


@floating(aten.log1p.default)
def log1p(x: Tensor) -> Tensor:
    if x.dtype == torch.float64 and runs_on("iree", x):
        return torch.where(x.abs() < 0.01, x * polynomial(-x, [1 / k for k in range(8, 0, -1)]), (1 + x).log())
    return elementwise(aten.log1p.default, x)


@floating(aten.log2.default)
def log2(x: Tensor) -> Tensor:
    return _exact_at_powers(x, 2.0)


@floating(aten.log10.default)
def log10(x: Tensor) -> Tensor:
    return _exact_at_powers(x, 10.0)


def _exact_at_powers(x: Tensor, base: float) -> Tensor:
    """Callers take the floor of these, so log2(8) must not be 2.9999998."""
    result = x.double().log() / math.log(base)
    return torch.where((result - result.round()).abs() < 4e-16 * result.abs(), result.round(), result)


@floating(aten.exp2.default)
def exp2(x: Tensor) -> Tensor:
    return power(2.0, x)


@floating(aten.tanh.default)
def tanh(x: Tensor) -> Tensor:
    if x.dtype == torch.float64 and runs_on("iree", x):
        growth = (2 * x.clamp(-20, 20)).expm1()
        return growth / (growth + 2)
    return elementwise(aten.tanh.default, x)


@floating(aten.sinh.default)
def sinh(x: Tensor) -> Tensor:
    root = (x.abs() / 2).exp()
    return torch.where(x.abs() < 20, (x.expm1() - (-x).expm1()) / 2, root * (root * x.sign() / 2))


@floating(aten.cosh.default)
def cosh(x: Tensor) -> Tensor:
    return (x - math.log(2)).exp() + (-x - math.log(2)).exp()


@floating(aten.asinh.default)
def asinh(x: Tensor) -> Tensor:
    size = x.abs()
    moderate = (size + size * size / (1 + (1 + size * size).sqrt())).log1p()
    return torch.where(size > 1e9, size.log() + math.log(2), moderate) * x.sign()


@floating(aten.acosh.default)
def acosh(x: Tensor) -> Tensor:
    excess = x - 1
    moderate = (excess + excess.sqrt() * (x + 1).sqrt()).log1p()
    return torch.where(x > 1e9, x.log() + math.log(2), moderate)


@floating(aten.atanh.default)
def atanh(x: Tensor) -> Tensor:
    return (x.log1p() - (-x).log1p()) / 2


@floating(aten.sin.default)
def sin(x: Tensor) -> Tensor:
    return _sine(x, 0) if runs_on("iree", x) else elementwise(aten.sin.default, x)


@floating(aten.cos.default)
def cos(x: Tensor) -> Tensor:
    return _sine(x, 1) if runs_on("iree", x) else elementwise(aten.cos.default, x)


@floating(aten.tan.default)
def tan(x: Tensor) -> Tensor:
    return _sine(x, 0) / _sine(x, 1) if runs_on("iree", x) else elementwise(aten.tan.default, x)


def _sine(x: Tensor, quarter_turns: int) -> Tensor:
    """sin(x + quarter_turns * pi/2), by Taylor series in float64."""
    guard(~(x.abs() > _LARGEST_ANGLE) | x.isinf(), "an angle past 2**31 is too large for the iree runtime")
    angle = x.double()
    turns = (angle * (2 / math.pi)).round()
    for part in _HALF_PI:
        angle = angle - turns * part
    terms = range(8 if x.dtype == torch.float64 else 5, -1, -1)
    sine = angle * polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    cosine = polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n) for n in terms])
    quadrant = torch.where(turns.abs() <= _LARGEST_ANGLE, turns, 0).int() + quarter_turns
    result = torch.where(quadrant & 1 == 0, sine, cosine)
    return torch.where(quadrant & 2 == 0, result, -result)


@floating(aten.atan2.default)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    if not runs_on("iree", y, x):
        return elementwise(aten.atan2.default, y, x)
    slope = torch.where((y == 0) & (x == 0), 0, torch.where(y.isinf() & x.isinf(), 1, y.abs() / x.abs()))
    angle = torch.where(x.signbit(), math.pi - slope.atan(), slope.atan())
    return torch.where(y.signbit(), -angle, angle)


@floating(aten.hypot.default)
def hypot(a: Tensor, b: Tensor) -> Tensor:
    large, small = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    ratio = torch.where(large == 0, 0, small / large)
    return torch.where(a.isinf() | b.isinf(), math.inf, large * (1 + ratio * ratio).sqrt())


@rule(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def power(base: Any, exponent: Any) -> Tensor:
    number = None if isinstance(exponent, Tensor) else exponent
    (base, exponent), dtype = promoted(base, exponent)
    if number in (0.5, -0.5):
        result = base.sqrt() if number > 0 else base.rsqrt()
    elif number is not None and abs(number) <= 4 and number == int(number):
        result = _repeated_product(base, abs(int(number)))
        result = result if number >= 0 else result.reciprocal()
    elif not dtype.is_floating_point:
        result = _integer_power(base, exponent)
    elif runs_on("iree", base, exponent):
        result = _power_by_logarithm(base, exponent)
    else:
        result = elementwise(aten.pow.Tensor_Tensor, base, exponent)
    return convert(result, dtype)


def _repeated_product(x: Tensor, count: int) -> Tensor:
    return torch.ones_like(x) if count == 0 else x if count == 1 else _repeated_product(x, count - 1) * x


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    odd = exponent & 1 == 1
    inverse = torch.where(base == 1, 1, torch.where(base == -1, torch.where(odd, -1, 1), 0)).to(base.dtype)
    bits = base.dtype.itemsize * 8 - 1 if isinstance(exponent, Value) else int(exponent.max()).bit_length()
    result = torch.ones_like(base)
    for bit in range(bits):
        result = torch.where(exponent & (1 << bit) != 0, result * base, result)
        base = base * base
    return torch.where(exponent < 0, inverse, result)


def _power_by_logarithm(base: Tensor, exponent: Tensor) -> Tensor:
    base, exponent = base.double(), exponent.double()
    size = (exponent * base.abs().log()).exp()
    size = torch.where((exponent == 0) | (base == 1) | ((base == -1) & exponent.isinf()), 1, size)
    whole = exponent.floor() == exponent
    odd = whole & ((exponent / 2).floor() != exponent / 2)
    signed = torch.where(base.signbit() & odd, -size, size)
    return torch.where((base < 0) & ~base.isinf() & ~whole, math.nan, signed)
