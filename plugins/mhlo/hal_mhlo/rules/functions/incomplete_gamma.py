"""The regularized incomplete gamma functions P and Q, in float64."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from hal_mhlo.lowering.control import State, loop
from hal_mhlo.lowering.tracing import aten
from hal_mhlo.rules.functions.transcendentals import floating, polynomial

# Iteration takes about sqrt(a) steps, so past this Temme's expansion is used.
_LARGE = 1e5
_SMALL = 1e-4


def _deviance(a: Tensor, x: Tensor) -> Tensor:
    """x - a - a log(x / a), without its cancellation near x = a."""
    excess = (x - a) / a
    series = excess * excess * polynomial(-excess, [1 / k for k in range(10, 1, -1)])
    return a * torch.where(excess.abs() < 0.02, series, excess - (x / a).log())


def _density(a: Tensor, x: Tensor) -> Tensor:
    """x**a exp(-x) / gamma(a)."""
    stirling = (a / (2 * math.pi)).log() / 2 - _deviance(a, x) - (1 / 12 - 1 / (360 * a * a)) / a
    return torch.where(a > 100, stirling, a * x.log() - x - a.lgamma()).exp()


def _iterated(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """P by its power series where x is small, and elsewhere Q by Legendre's continued fraction, summed as a series."""
    is_near = x < a + 1

    def step(state: State) -> State:
        k, term, total, ratio = state
        denominator, numerator = x - a + 2 * k + 1, k * (a - k)
        following = 1 / (denominator + numerator * ratio)
        term = term * torch.where(is_near, x / (a + k), -numerator * ratio * following)
        return [k + 1, term, total + term, following]

    first = 1 / torch.where(is_near, a, x - a + 1)
    start = [torch.ones((), dtype=torch.float64), first, first, first]
    part = loop(lambda state: (state[1].abs() > 1e-16 * state[2].abs()).any(), step, start)[2] * _density(a, x)
    return torch.where(is_near, part, 1 - part), torch.where(is_near, 1 - part, part)


def _upper_for_small(a: Tensor, x: Tensor) -> Tensor:
    """Q for a small a and x < a + 1, where 1 - P has lost its digits."""
    # The polynomial is log gamma(1 + a) / a.
    power = a * (x.log() - polynomial(a, [-1.2020569 / 3, math.pi**2 / 12, -0.5772156649015329]))
    k = torch.arange(1, 18, dtype=torch.float64)
    terms = (k * x.log().unsqueeze(-1) - (k + 1).lgamma()).exp() * (-1) ** k / (a.unsqueeze(-1) + k)
    return -power.expm1() - a * power.exp() * terms.sum(-1)


def _both(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    a, x = torch.broadcast_tensors(a.double(), x.double())
    edge = torch.where(a == 0, torch.where(x > 0, 1, math.nan), torch.where((x == 0) | a.isinf(), 0, 1))
    is_inside = (a > 0) & (x > 0) & a.isfinite() & x.isfinite()
    is_valid = (a == 0) | (x == 0) | (a.isinf() != x.isinf())
    edge = torch.where(is_valid & ~(a < 0) & ~(x < 0), edge, math.nan)
    a, x = (torch.where(is_inside, operand, 1) for operand in (a, x))
    is_large, deviance = a > _LARGE, _deviance(a, x).clamp(max=1e3)
    # Temme's leading term is erfc(sqrt(deviance)) / 2, which is Q(1/2, deviance) / 2.
    lower, upper = _iterated(torch.where(is_large, 0.5, a), torch.where(is_large, deviance, x))
    side = torch.where(x < a, -1, 1)
    series = polynomial(side * (2 * deviance / a).sqrt(), [1 / 2835, 1 / 864, -2 / 135, 1 / 12, -1 / 3]) - 1 / (540 * a)
    tail = upper / 2 + side * series * (-deviance).exp() * (2 * math.pi * a).rsqrt()
    upper = torch.where((a < _SMALL) & (x < a + 1), _upper_for_small(a, x), upper)
    lower = torch.where(is_large, torch.where(x < a, tail, 1 - tail), lower)
    upper = torch.where(is_large, torch.where(x < a, 1 - tail, tail), upper)
    return torch.where(is_inside, lower, edge), torch.where(is_inside, upper, 1 - edge)


floating(aten.igamma.default)(lambda a, x: _both(a, x)[0])
floating(aten.igammac.default)(lambda a, x: _both(a, x)[1])
