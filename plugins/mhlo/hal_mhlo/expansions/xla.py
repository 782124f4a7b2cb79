"""What XLA needs spelt out."""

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
    hidden = b.node.target is not aten.broadcast_to.default if isinstance(b, Value) else _is_power_of_two(b)
    return elementwise(aten.div.Tensor, a, b if hidden or not isinstance(a, Value) else torch.where(a.isnan(), a, b))


def _is_power_of_two(x: Tensor) -> bool:
    first = x[(0,) * x.dim()]
    return abs(math.frexp(first.item())[0]) == 0.5 and bool((x == first).all())
