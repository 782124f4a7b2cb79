"""Functions whose approximations in XLA and IREE take a subnormal argument for zero, or give zero for such a result.

Each is computed in the normal range and scaled back, which leaves all other values exactly as they were.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, fx

from hal_mhlo.lowering.tracing import Value, aten
from hal_mhlo.passes.rewriting import rewrite

_SCALE = 2.0**64
"""Multiplying by this makes any subnormal float32 or float64 normal."""
_SHIFT = 40.0
"""As `_SCALE`, but added to the argument of exp. The addition is exact."""


def extend_to_subnormals(results: Sequence[Value]) -> list[Value]:
    """This pass runs after fusing, since the kernels' own functions handle subnormal numbers."""

    def change(node: fx.Node, args: Any) -> Tensor | None:
        return _FUNCTIONS[node.target](*args) if node.target in _FUNCTIONS else None

    return rewrite(results, change)


def _exp(x: Tensor) -> Tensor:
    """What underflows in any case, such as a masked score, is not shifted: underflow is slow on some CPUs."""
    limits = torch.finfo(x.dtype)
    is_small = (x < math.log(limits.tiny) + 1) & (x > math.log(limits.tiny) + math.log(limits.eps) - 1)
    power = torch.where(is_small, x + _SHIFT, x).exp()
    return torch.where(is_small, power * math.exp(-_SHIFT), power)


def _log(x: Tensor) -> Tensor:
    is_small = x < torch.finfo(x.dtype).tiny
    logarithm = torch.where(is_small, x * _SCALE, x).log()
    return torch.where(is_small, logarithm - math.log(_SCALE), logarithm)


def _rsqrt(x: Tensor) -> Tensor:
    is_small = x < torch.finfo(x.dtype).tiny
    root = torch.where(is_small, x * _SCALE, x).rsqrt()
    return torch.where(is_small, root * math.sqrt(_SCALE), root)


_FUNCTIONS: dict[Any, Callable[[Tensor], Tensor]] = {
    aten.exp.default: _exp,
    aten.log.default: _log,
    aten.rsqrt.default: _rsqrt,
}
