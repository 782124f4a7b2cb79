"""The error, gamma and zeta functions, by series and continued fractions."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.tracing import aten
from hal_mhlo.rules.functions.transcendentals import floating, polynomial
from hal_mhlo.rules.promotion import common_dtype

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
# Arguments are stepped up by this much, to where the asymptotic series are exact in float64.
_STEPS = 10


def _tail_start(x: Tensor) -> float:
    """The argument past which 1 - erf(x) has lost too many digits."""
    return 3.0 if x.dtype == torch.float64 else 1.5


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x * x) * erfc(x), past `_tail_start`."""
    denominator = x = x.clamp(min=_tail_start(x))
    for step in range(32, 0, -1):
        denominator = x + (step / 2) / denominator
    return (1 / math.sqrt(math.pi)) / denominator


@floating(aten.erfc.default)
def erfc(x: Tensor) -> Tensor:
    return torch.where(x > _tail_start(x), (-x * x).exp() * _scaled_tail(x), 1 - x.erf())


@floating(aten.special_erfcx.default)
def scaled_erfc(x: Tensor) -> Tensor:
    return torch.where(x > _tail_start(x), _scaled_tail(x), (x * x).exp() * (1 - x.erf()))


def _inverse_erfc(tail: Tensor) -> Tensor:
    """For a tail in [0, 1], by Newton's method on the logarithm."""
    target = tail.log()
    x = (-(tail * (2 - tail)).log()).clamp(min=0).sqrt() * 0.9
    for _ in range(5 if tail.dtype == torch.float64 else 3):
        scaled = scaled_erfc(x)
        x = x + (scaled.log() - x * x - target) * scaled * (math.sqrt(math.pi) / 2)
    return torch.where(tail == 0, math.inf, x)


@floating(aten.erfinv.default)
def erfinv(y: Tensor) -> Tensor:
    x = _inverse_erfc(1 - y.abs()) * y.sign()
    # Near zero, 1 - |y| has lost digits that a step on erf itself recovers.
    return torch.where(y.abs() < 0.5, x - (x.erf() - y) * (x * x).exp() * (math.sqrt(math.pi) / 2), x)


@floating(aten.special_ndtri.default)
def normal_quantile(p: Tensor) -> Tensor:
    return math.sqrt(2) * _inverse_erfc(2 * torch.minimum(p, 1 - p)) * (p - 0.5).sign()


def _reflected(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In float64: an argument that is positive, the angle of the reflection formula, and where the poles are."""
    x = x.double()
    return torch.where(x < 0, 1 - x, x), math.pi * (x - x.round()), (x <= 0) & (x == x.floor())


@floating(aten.lgamma.default)
def log_gamma(x: Tensor) -> Tensor:
    positive, angle, pole = _reflected(x)
    far = positive + _STEPS
    series = polynomial(far**-2, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)][::-1]) / far
    steps = (positive.unsqueeze(-1) + torch.arange(_STEPS)).log().sum(-1)
    result = (far - 0.5) * far.log() - far + math.log(2 * math.pi) / 2 + series - steps
    result = torch.where(x < 0, (math.pi / angle.sin().abs()).log() - result, result)
    return torch.where(pole | x.isinf(), math.inf, torch.where((x == 1) | (x == 2), 0, result))


@floating(aten.digamma.default)
def digamma(x: Tensor) -> Tensor:
    positive, angle, pole = _reflected(x)
    far = positive + _STEPS
    series = polynomial(far**-2, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)][::-1]) / (far * far)
    result = far.log() - 0.5 / far - series - (positive.unsqueeze(-1) + torch.arange(_STEPS)).reciprocal().sum(-1)
    return torch.where(x < 0, torch.where(pole, math.nan, result - math.pi / angle.tan()), result)


@rule(aten.polygamma.default)
def polygamma(order: int, x: Tensor) -> Tensor:
    if order == 0:
        return x.digamma()
    positive, angle, pole = _reflected(x)
    # The order-th derivative of pi * cot(pi * x) is a polynomial in the cotangent, lowest power first.
    coefficients = [0.0, math.pi]
    for _ in range(order):
        derivative = [power * c for power, c in enumerate(coefficients)][1:]
        coefficients = [-math.pi * (a + b) for a, b in zip([*derivative, 0, 0], [0, 0, *derivative])]
    sign = (-1) ** (order + 1)
    result = sign * math.factorial(order) * _zeta(order + 1, positive)
    result = torch.where(x < 0, -sign * result - polynomial(1 / angle.tan(), coefficients[::-1]), result)
    if order == 1:  # Eager gives rounding noise at the negative poles.
        return result.to(common_dtype(x, floating=True))
    return torch.where(pole, sign * math.inf, result).to(common_dtype(x, floating=True))


def _zeta(power: Any, offset: Tensor) -> Tensor:
    """Hurwitz's zeta function for a positive offset, by Euler-Maclaurin. The power is a number, or like the offset."""
    far, series = offset + _STEPS, torch.zeros(())
    for k, b in reversed(list(enumerate(_BERNOULLI, 1))):
        series = b / math.factorial(2 * k) + series * ((power + 2 * k - 1) / far) * ((power + 2 * k) / far)
    last = far**-power
    tail = last * far / (power - 1) + torch.where(last == 0, 0, last * (0.5 + series * power / far))
    steps = torch.arange(_STEPS).view(-1, *[1] * offset.dim())
    return ((offset + steps) ** -power).sum(0) + tail  # type: ignore[no-any-return]


@floating(aten.special_zeta.default, aten.special_zeta.self_scalar, aten.special_zeta.other_scalar)
def zeta(power: Tensor, offset: Tensor) -> Tensor:
    power, offset = torch.broadcast_tensors(power.double(), offset.double())
    # The terms with negative bases are a difference of two further sums.
    starts = [torch.where(offset > 0, offset, offset - offset.floor()), offset.ceil() - offset, 1 - offset]
    positive, mirrored, beyond = _zeta(power, torch.stack(starts))
    negative = torch.where(power == power.floor(), (1 - 2 * (power % 2)) * (mirrored - beyond), math.nan)
    result = torch.where(offset > 0, positive, torch.where(offset == offset.floor(), math.inf, positive + negative))
    return torch.where(power == 1, math.inf, torch.where(power < 1, math.nan, result))
