"""Sums, extremes and moments."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import convert, narrow, pad, reduce, reshape, take
from hal_mhlo.lowering.tracing import Tracer, Value, aten
from hal_mhlo.rules.promotion import axes, axis, positions, widen

Dims = Any  # None, one dimension, or a list of them.
_LONG_ROW, _BLOCK = 8192, 256


def total_dtype(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """Integers add up and multiply as int64."""
    return dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)


def _reduced(op: Any, x: Tensor, dims: Sequence[int], keepdim: bool) -> Tensor:
    return _shaped(convert(reduce(op, widen(x), dims), x.dtype), x, dims, keepdim)


def _shaped(result: Tensor, x: Tensor, dims: Sequence[int], keepdim: bool) -> Tensor:
    return reshape(
        result, [1 if dim in dims else size for dim, size in enumerate(x.shape) if keepdim or dim not in dims]
    )


@rule(aten.sum.dim_IntList, aten.sum.default)
def total(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return _reduced(aten.sum.dim_IntList, convert(x, total_dtype(x, dtype)), axes(x, dims), keepdim)


@rule(aten.mean.dim, aten.mean.default)
def mean(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    count = math.prod(x.shape[dim] for dim in axes(x, dims))
    sums = total(widen(x, dtype), dims, keepdim)
    return convert(share_in_norm(sums, count) if _is_square(x) else sums / count, dtype or x.dtype)


def share_in_norm(sums: Tensor, count: int) -> Tensor:
    """A mean inside a normalization. An exact division would keep XLA from making that one kernel on an accelerator."""
    return sums * (1 / count) if count and Tracer.current().target.is_xla_accelerator else sums / count


def _is_square(x: Tensor) -> bool:
    """Whether `x` is a tensor times itself, as in a root mean square."""
    return isinstance(x, Value) and x.node.target is aten.mul.Tensor and len(x.node.all_input_nodes) == 1


@rule(aten.prod.dim_int, aten.prod.default)
def product(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    dtype = total_dtype(x, dtype)
    factors, dim = (widen(x, dtype).reshape(-1), 0) if dims is None or not x.dim() else (widen(x, dtype), axis(x, dims))
    while factors.shape[dim] > 1:
        half = (factors.shape[dim] + 1) // 2
        factors = pad(factors, dim, 0, factors.shape[dim] % 2, 1)
        factors = narrow(factors, dim, 0, half, 2) * narrow(factors, dim, 1, half, 2)
    return _shaped(convert(factors, dtype), x, axes(x, dims), keepdim)


@rule(aten.amax.default, aten.max.default)
def largest(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return _reduced(aten.amax.default, x, axes(x, dims), keepdim)


@rule(aten.amin.default, aten.min.default)
def smallest(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return _reduced(aten.amin.default, x, axes(x, dims), keepdim)


@rule(aten.any.default, aten.any.dim, aten.any.dims)
def any_true(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return x.bool() if dims in ([], ()) else largest(x.bool(), dims, keepdim)


def _extreme(find: Any, with_index: Any, index_only: Any, loser: float) -> None:
    def by_blocks(rows: Tensor) -> tuple[Tensor, Tensor]:
        """One pass finds the block that holds each row's best, and only that block is searched for its index."""
        blocks = reshape(
            pad(rows, 1, 0, -rows.shape[1] % _BLOCK, loser), [len(rows), -(-rows.shape[1] // _BLOCK), _BLOCK]
        )
        best, block = value_and_index(find(blocks, 2, False), 1, False)
        chosen = take(blocks.flatten(0, 1), 0, positions(block, 0) * blocks.shape[1] + block)
        return best, block * _BLOCK + value_and_index(chosen, 1, False)[1]

    @rule(with_index)
    def value_and_index(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
        if x.dim() == 0:
            return x, torch.zeros((), dtype=torch.int64)
        dim = axis(x, dim)
        is_long_row = dim == x.dim() - 1 and x.shape[dim] >= _LONG_ROW and x.is_floating_point()
        if is_long_row and x.numel() and Tracer.current().target.is_xla_cpu:
            best, index = by_blocks(x.reshape(-1, x.shape[dim]))
            return _shaped(best, x, [dim], keepdim), _shaped(index, x, [dim], keepdim)
        best = find(x, dim, True)
        # The first of equals wins, and NaN beats everything.
        places = positions(x, dim).to(torch.int32 if x.shape[dim] < 2**31 else torch.int64)
        index = smallest(torch.where((x == best) | x.isnan(), places, x.shape[dim] - 1), dim, keepdim)
        return _shaped(best, x, [dim], keepdim), index.long()

    @rule(index_only)
    def index(x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
        if dim is None:
            return _shaped(value_and_index(x.reshape(-1), 0, False)[1], x, range(x.dim()), keepdim)
        return value_and_index(x, dim, keepdim)[1]


_extreme(largest, aten.max.dim, aten.argmax.default, -math.inf)
_extreme(smallest, aten.min.dim, aten.argmin.default, math.inf)


@rule(aten.var_mean.correction)
def variance_and_mean(x: Tensor, dims: Dims, *, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    wide, covered = widen(x), axes(x, dims)
    center = mean(wide, covered, True)
    freedom = math.prod(x.shape[dim] for dim in covered) - (1 if correction is None else correction)
    variance = total((wide - center).square(), covered, keepdim) / max(freedom, 0)
    return convert(variance, x.dtype), _shaped(convert(center, x.dtype), x, covered, keepdim)


@rule(aten.var.correction)
def variance(x: Tensor, dims: Dims, **options: Any) -> Tensor:
    return variance_and_mean(x, dims, **options)[0]
