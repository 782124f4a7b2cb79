"""Exponentials, powers and trigonometry."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import convert, elementwise
from hal_mhlo.lowering.tracing import Value, aten
from hal_mhlo.rules.promotion import promoted

Function = Callable[..., Tensor]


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


_PRIMITIVES = "exp expm1 log log1p sqrt rsqrt sigmoid tanh erf sin cos tan asin acos atan atan2"
for _name in _PRIMITIVES.split():
    _op = getattr(aten, _name).default
    floating(_op)(functools.partial(elementwise, _op))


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
