"""The expansions that XLA needs."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from hal_mhlo.expansions.table import expands
from hal_mhlo.lowering.primitives import elementwise
from hal_mhlo.lowering.tracing import Value, aten


@expands(aten.div.Tensor, lambda target: target.runtime == "xla")
def divide_exactly(a: Tensor, b: Tensor) -> Tensor:
    """XLA multiplies by the reciprocal of a known or broadcast divisor, and then floor(41 / 41) is 0."""
    hidden = b.node.target is not aten.broadcast_to.default if isinstance(b, Value) else _has_exact_reciprocal(b)
    return elementwise(aten.div.Tensor, a, b if hidden or not isinstance(a, Value) else torch.where(a.isnan(), a, b))


def _has_exact_reciprocal(x: Tensor) -> bool:
    """Whether every element is the same power of two, whose reciprocal does not overflow."""
    first = x[(0,) * x.dim()]
    is_exact = abs(math.frexp(first.item())[0]) == 0.5 and bool(first.double().reciprocal().to(x.dtype).isfinite())
    return is_exact and bool((x == first).all())
