"""Running sums, products and extremes, in a logarithmic number of steps."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import concatenate, convert, narrow
from hal_mhlo.lowering.tracing import aten
from hal_mhlo.rules.promotion import axis, positions, widen
from hal_mhlo.rules.reductions import total_dtype

Combine = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


def scan(tensors: Sequence[Tensor], dim: int, combine: Combine) -> Sequence[Tensor]:
    """Each position, combined with all before it. `combine(earlier, later)` must be associative."""
    size, reach = tensors[0].shape[dim] if tensors[0].dim() else 1, 1
    while reach < size:
        earlier, later = ([narrow(t, dim, start, size - reach) for t in tensors] for start in (0, reach))
        tensors = [
            concatenate([narrow(t, dim, 0, reach), new], dim) for t, new in zip(tensors, combine(earlier, later))
        ]
        reach *= 2
    return tensors


def _running(op: Any, pair: Callable[[Tensor, Tensor], Tensor]) -> None:
    @rule(op)
    def running(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
        dtype = total_dtype(x, dtype)
        return convert(scan([widen(x, dtype)], axis(x, dim), lambda a, b: [pair(a[0], b[0])])[0], dtype)


def _log_of_sum(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a == b, a + math.log(2), torch.maximum(a, b) + (-(a - b).abs()).exp().log1p())


_running(aten.cumsum.default, torch.add)
_running(aten.cumprod.default, torch.mul)
_running(aten.logcumsumexp.default, _log_of_sum)


def _running_extreme(op: Any, at_least: Callable[[Tensor, Tensor], Tensor]) -> None:
    def keep(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
        wins = at_least(later[0], earlier[0]) | later[0].isnan()
        return [torch.where(wins, new, old) for old, new in zip(earlier, later)]

    @rule(op)
    def running(x: Tensor, dim: int) -> tuple[Tensor, ...]:
        index = positions(x, axis(x, dim)).expand(x.shape) if x.dim() else torch.tensor(0)
        return tuple(scan([x, index], axis(x, dim), keep))


_running_extreme(aten.cummax.default, torch.ge)
_running_extreme(aten.cummin.default, torch.le)
