"""Functions of float32 vectors, within three units in the last place. The coefficients are minimax fits."""

from __future__ import annotations

import math
from typing import Sequence

from hal_mhlo.kernels.language import FLOAT, INT32, Term, greatest, intrinsic, least, multiply_add, where

_EXP = (0.00139464824, 0.00836660232, 0.0416662816, 0.166665429, 0.5)
_ERF_ABOVE = (2.10825522e-06, 0.000285676321, 0.00367402558, 0.0524799999, 0.187900002, 1.12837915)
_ERF_BELOW = (3.87317401e-05, 0.00114552277, 0.0147850843, 0.113129902, 0.499854915, 1.0)
_ERF_IS_ONE = 3.85
_LOG_2 = (355 / 512, math.log(2) - 355 / 512)
"""log(2) in two parts, the first so short that its product with an exponent is exact."""
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
"""Adding this number leaves the nearest integer in the low bits."""


def rounded(x: Term) -> Term:
    """The nearest int32, for a size below 2**22."""
    return (x + _ROUNDER).bits_as(INT32) - _ROUNDER_BITS


def exp(x: Term) -> Term:
    """The power of two is applied in halves, as it may be out of range where the result is not."""
    exponent, excess = _reduced(least(89.0, greatest(-104.0, x)))
    # Underflow is slow on some CPUs, so a result that is certain to be 0, such as a masked score's, is made exactly.
    second_half = where(x < -104.0, 0.0, _power_of_two(exponent - (exponent >> 1)))
    result: Term = (excess + 1.0) * _power_of_two(exponent >> 1) * second_half
    return result


def exp_of_negative(x: Term) -> Term:
    """A quicker exp, for x of at most 0. It gives 0 below -87.7."""
    exponent, excess = _reduced(greatest(-88.0, x))
    return multiply_add(excess, _power_of_two(exponent), _power_of_two(exponent))


def sigmoid(x: Term) -> Term:
    """As in eager, it is subnormal below -87.3, and 0 from where exp(-x) overflows."""
    exponent, excess = _reduced(least(89.0, greatest(-80.0, -x)))
    return 1.0 / multiply_add(multiply_add(excess, 2.0, 2.0), _power_of_two(exponent - 1), 1.0)


def tanh(x: Term) -> Term:
    exponent, excess = _reduced(least(20.0, intrinsic("fabs", x) * 2.0))
    growth = multiply_add(excess, _power_of_two(exponent), _power_of_two(exponent) - 1.0)
    return intrinsic("copysign", growth / (growth + 2.0), x)


def erf(x: Term) -> Term:
    size, square = intrinsic("fabs", x), x * x
    near = size * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW)
    return intrinsic("copysign", where(size > _ERF_IS_ONE, 1.0, least(1.0, near)), x)


def _reduced(x: Term) -> tuple[Term, Term]:
    """n and e, such that exp(x) is 2**n * (1 + e)."""
    shifted = multiply_add(x, 1 / math.log(2), _ROUNDER)
    for part in _LOG_2:
        x = multiply_add(shifted - _ROUNDER, -part, x)
    return shifted.bits_as(INT32) - _ROUNDER_BITS, multiply_add(_polynomial(x, _EXP), x * x, x)


def _power_of_two(exponent: Term) -> Term:
    return (exponent + 127 << 23).bits_as(FLOAT)


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    result = multiply_add(x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        result = multiply_add(result, x, coefficient)
    return result
