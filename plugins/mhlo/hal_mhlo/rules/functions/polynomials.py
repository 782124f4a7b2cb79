"""Orthogonal polynomials, by their three-term recurrences."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor

from hal_mhlo.lowering.control import State, loop
from hal_mhlo.lowering.primitives import guard
from hal_mhlo.lowering.tracing import aten
from hal_mhlo.rules.functions.transcendentals import floating

Recurrence = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From x, k, and the polynomials of degrees k and k - 1, to the polynomial of degree k + 1."""

_HIGHEST_DEGREE = 2**24
_HIGHEST_HERMITE = {torch.float32: 128, torch.float64: 512}
"""Past these degrees, eager gives NaN."""


def _evaluate(x: Tensor, degree: Tensor, first: Callable[[Tensor], Tensor], following: Recurrence) -> Tensor:
    """In float64, but overflowing where the dtype of `x` does."""
    guard(degree <= _HIGHEST_DEGREE, f"a polynomial's degree is past the limit of {_HIGHEST_DEGREE}")
    wide, degree = torch.broadcast_tensors(x.double(), degree.clamp(max=_HIGHEST_DEGREE))

    def step(state: State) -> State:
        k, current, previous = state
        new = following(wide, k, current, previous)
        new = torch.where(new.abs() > torch.finfo(x.dtype).max, new * math.inf, new)
        return [k + 1, torch.where(k < degree, new, current), current]

    start = [torch.ones((), dtype=torch.float64), first(wide), torch.ones_like(wide)]
    result = loop(lambda state: state[0] < degree.max(), step, start)[1]
    return torch.where(degree < 0, 0, torch.where(degree == 0, 1, result))


def _register(name: str, first: Callable[[Tensor], Tensor], following: Recurrence, by_angle: Any = None) -> None:
    packet = getattr(aten, f"special_{name}")

    @floating(packet.default, packet.x_scalar, packet.n_scalar)
    def polynomial(x: Tensor, n: Tensor) -> Tensor:
        degree = torch.where(n.abs() < 2.0**63, n.trunc(), -1)  # What overflows int64 becomes negative.
        if name.startswith("hermite"):
            beyond = degree > _HIGHEST_HERMITE[x.dtype]
            return torch.where(beyond, math.nan, _evaluate(x, torch.where(beyond, 0, degree), first, following))
        x = 2 * x - 1 if name.startswith("shifted") else x
        result = _evaluate(x, degree, first, following)
        if by_angle is None or x.dtype != torch.float32:
            return result
        # At high degrees eager takes the closed form, whose rounding shows near the roots.
        highest_by_steps = 6 if name.startswith("shifted") or name.endswith("_t") else 8
        return torch.where((degree > highest_by_steps) & (x.abs() < 1), by_angle(degree, x.acos()), result)


# Of each kind: that of degree 1, and the closed form in acos(x).
_CHEBYSHEV: dict[str, Any] = {
    "t": (lambda x: x, lambda n, angle: (n * angle).cos()),
    "u": (lambda x: 2 * x, lambda n, angle: ((n + 1) * angle).sin() / angle.sin()),
    "v": (lambda x: 2 * x - 1, lambda n, angle: ((n + 0.5) * angle).cos() / (angle / 2).cos()),
    "w": (lambda x: 2 * x + 1, lambda n, angle: ((n + 0.5) * angle).sin() / (angle / 2).sin()),
}
for _kind, (_first, _by_angle) in _CHEBYSHEV.items():
    for _prefix in ("", "shifted_"):
        _register(f"{_prefix}chebyshev_polynomial_{_kind}", _first, lambda x, k, p, q: 2 * x * p - q, _by_angle)
_register("hermite_polynomial_h", lambda x: 2 * x, lambda x, k, p, q: 2 * x * p - 2 * k * q)
_register("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * p - k * q)
_register("laguerre_polynomial_l", lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1))
_register("legendre_polynomial_p", lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1))
