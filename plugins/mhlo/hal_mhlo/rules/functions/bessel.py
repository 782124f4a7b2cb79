"""Bessel and Airy functions, in float64: by power series near zero, and far out by asymptotic series or quadrature."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from hal_mhlo.lowering.tracing import Unsupported, aten
from hal_mhlo.rules.functions.transcendentals import floating, polynomial

_EULER = 0.5772156649015329
# Where a power series has lost as many digits as the other method lacks.
_FAR_I, _FAR_J, _FAR_K = 20, 13, 2


def _power_series(x: Tensor, order: int, sign: int) -> Tensor:
    """I for a sign of 1, and J for -1."""
    terms = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(40)]
    return polynomial(sign * x * x / 4, terms[::-1]) * (x / 2) ** order


def _logarithmic_series(x: Tensor, order: int, sign: int) -> Tensor:
    """The part without a pole of K, for a sign of 1, and of Y, for -1."""
    digamma = [sum(1 / j for j in range(1, k + 1)) - _EULER for k in range(33)]
    terms = [(digamma[k] + digamma[k + order]) / (2 * math.factorial(k) * math.factorial(k + order)) for k in range(32)]
    return _power_series(x, order, sign) * (x / 2).log() - polynomial(sign * x * x / 4, terms[::-1]) * (x / 2) ** order


def _hankel_terms(order: float, count: int) -> list[float]:
    """The coefficients of 1 / x in the asymptotic series, lowest power first."""
    return [math.prod((4 * order**2 - (2 * j - 1) ** 2) / (8 * j) for j in range(1, k + 1)) for k in range(count)]


def _wave(x: Tensor, order: float, phase: float) -> Tensor:
    """Hankel's expansion, which tends to sqrt(2 / (pi x)) cos(x - phase)."""
    terms = _hankel_terms(order, 2 * _FAR_J)
    even, odd = (polynomial(-1 / (x * x), terms[start::2][::-1]) for start in (0, 1))
    cosine, sine, odd = math.cos(phase), math.sin(phase), odd / x
    return ((even * cosine + odd * sine) * x.cos() + (even * sine - odd * cosine) * x.sin()) * (math.pi / 2 * x).rsqrt()


def _scaled_i(x: Tensor, order: int) -> Tensor:
    """exp(-|x|) I(x)."""
    size = x.double().abs()
    near, far = size.clamp(max=_FAR_I), size.clamp(min=_FAR_I)
    asymptotic = polynomial(-1 / far, _hankel_terms(order, 14)[::-1]) * (2 * math.pi * far).rsqrt()
    return torch.where(size <= _FAR_I, _power_series(near, order, 1) * (-near).exp(), asymptotic) * x.sign() ** order


def _scaled_far_k(x: Tensor, order: float) -> Tensor:
    """exp(x) K(x), the integral of exp(x - x cosh t) cosh(order t): by the trapezoid rule in sqrt(x cosh t - x)."""
    step, x = 0.4, x.unsqueeze(-1)
    nodes = torch.arange(16, dtype=torch.float64) * step
    weights = step * (-nodes * nodes).exp() * torch.where(nodes == 0, 1, 2)
    stretch = (order * 2 * (nodes * (2 * x).rsqrt()).asinh()).cosh() if order % 1 else 1 + order * nodes * nodes / x
    return (weights * stretch * (2 * x + nodes * nodes).rsqrt()).sum(-1)


def _scaled_k(x: Tensor, order: int) -> Tensor:
    """exp(x) K(x)."""
    x = x.double()
    series = _logarithmic_series(x, order, 1)
    near = (series + 1 / x if order else -series) * x.exp()
    return torch.where(x == 0, math.inf, torch.where(x > _FAR_K, _scaled_far_k(x, order), near))


def _from_float32(x: Tensor) -> Tensor:
    if x.dtype == torch.float64:
        raise Unsupported("in float64, where eager's own result has only six right digits")
    return x.double()


def _j(x: Tensor, order: int) -> Tensor:
    size = _from_float32(x).abs()
    far = _wave(size, order, (2 * order + 1) * math.pi / 4)
    return torch.where(size > _FAR_J, far, _power_series(size, order, -1)) * x.sign() ** order


def _y(x: Tensor, order: int) -> Tensor:
    x = _from_float32(x)
    near = (_logarithmic_series(x, order, -1) - order / x) * (2 / math.pi)
    return torch.where(x == 0, -math.inf, torch.where(x > _FAR_J, _wave(x, order, (2 * order + 3) * math.pi / 4), near))


def _register(order: int) -> None:
    def named(*names: str) -> list[object]:
        return [getattr(aten, name.format(order)).default for name in names]

    floating(*named("special_i{}e"))(lambda x: _scaled_i(x, order))
    floating(*named("special_i1" if order else "i0", "special_modified_bessel_i{}"))(
        lambda x: _scaled_i(x, order) * x.abs().exp()
    )
    floating(*named("special_bessel_j{}"))(lambda x: _j(x, order))
    floating(*named("special_bessel_y{}"))(lambda x: _y(x, order))
    floating(*named("special_scaled_modified_bessel_k{}"))(lambda x: _scaled_k(x, order))
    floating(*named("special_modified_bessel_k{}"))(lambda x: _scaled_k(x, order) * (-x.double()).exp())


_register(0)
_register(1)


@floating(aten.special_spherical_bessel_j0.default)
def spherical_j0(x: Tensor) -> Tensor:
    return torch.where(x == 0, 1, torch.where(x.isinf(), 0, x.sin() / x))


@floating(aten.special_airy_ai.default)
def airy(x: Tensor) -> Tensor:
    x = _from_float32(x)
    even, odd = [3 ** (-2 / 3) / math.gamma(2 / 3)], [3 ** (-1 / 3) / math.gamma(1 / 3)]
    for k in range(3, 90, 3):
        even.append(even[-1] / (k * (k - 1)))
        odd.append(odd[-1] / (k * (k + 1)))
    near = polynomial(x**3, even[::-1]) - x * polynomial(x**3, odd[::-1])
    root = x.abs().sqrt()
    argument = x.abs() * root * (2 / 3)
    decaying = _scaled_far_k(argument, 1 / 3) * (-argument).exp() / math.pi
    far = torch.where(x > 0, decaying, _wave(torch.where(x > 0, 1, argument), 1 / 3, math.pi / 4)) * root / math.sqrt(3)
    return torch.where(argument > torch.where(x > 0, _FAR_K, _FAR_J), far, near)
