"""Operators that combine the elements along some dimensions."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import fx

from hal.sizes.padder import Padder, aten, rule, shape_of

_NEUTRAL = {"sum": 0, "any": 0, "cumsum": 0, "prod": 1, "all": 1, "cumprod": 1}


@rule(aten.max.default, aten.min.default, "sum any all prod amax amin logsumexp _softmax _log_softmax")
def reduce(p: Padder, x: fx.Node, dim: Any = None, *args: Any, **kwargs: Any) -> None:
    p.fill(x, _dims(x, dim), neutral(p, x))


@rule(aten.max.dim, aten.min.dim, "argmax argmin cumsum cumprod")
def reduce_in_order(p: Padder, x: fx.Node, dim: Any = None, *args: Any, **kwargs: Any) -> None:
    """Among equal elements the first wins, and real elements come before the padding."""
    if dim is None:
        p.refuse_dims(x, range(1, len(shape_of(x))))
    p.reads_positions(x, _dims(x, dim))
    reduce(p, x, dim)


@rule("linalg_vector_norm")
def norm(p: Padder, x: fx.Node, order: Any = 2, dim: Any = None, *args: Any, **kwargs: Any) -> None:
    if not isinstance(order, (int, float)) or order < 0:
        p.refuse_dims(x, _dims(x, dim))
    p.fill(x, _dims(x, dim), 0)


@rule("mean")
def mean(p: Padder, x: fx.Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> fx.Node | None:
    dims = _dims(x, dim)
    if not p.padded_dims(x, dims):
        return None
    return _average(p, widened(p, x, dtype), p.real_mask(x, dims), dims, count_of(x, dims), keepdim)


@rule(aten.var.correction, aten.var_mean.correction)
def variance(p: Padder, x: fx.Node, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    dims, correction = _dims(x, dim), 1 if correction is None else correction
    if correction not in (0, 1) or x.meta["val"].is_complex():
        p.refuse_dims(x, dims)
    if not p.padded_dims(x, dims):
        return None
    results = moments(p, widened(p, x), p.real_mask(x, dims), dims, count_of(x, dims), int(correction))[1:]
    results = tuple(each if keepdim else p.emit(aten.squeeze.dims, each, dims) for each in results)
    return results[0] if p.node.target is aten.var.correction else results


@rule(aten.sort.default, aten.sort.stable, "topk kthvalue split_with_sizes unbind")
def needs_exact_dim(p: Padder, x: fx.Node, *args: Any, **kwargs: Any) -> None:
    """These operators take padding in every dimension but the one that they work along."""
    p.refuse_dims(x, [p.argument("dim")])


def moments(
    p: Padder, x: fx.Node, real: fx.Node | None, dims: Sequence[int], count: str, correction: int = 0
) -> tuple[fx.Node, ...]:
    """`x` less its mean, its variance, and its mean, over the real elements."""
    average = _average(p, x, real, dims, count, True)
    centred = p.emit(aten.sub.Tensor, x, average)
    squares = p.emit(aten.mul.Tensor, centred, centred)
    return centred, _average(p, squares, real, dims, f"max({count} - {correction}, 0)", True), average


def widened(p: Padder, x: fx.Node, dtype: Any = None) -> fx.Node:
    """`x` in the dtype that PyTorch would sum it in."""
    wide = torch.promote_types(dtype or x.meta["val"].dtype, torch.float32)
    return x if wide == x.meta["val"].dtype else p.emit(aten._to_copy.default, x, dtype=wide)


def count_of(x: fx.Node, dims: Sequence[int]) -> str:
    """An expression for the number of real elements in these dimensions."""
    return " * ".join(f"({shape_of(x)[dim]})" for dim in dims)


def neutral(p: Padder, x: fx.Node) -> Any:
    """The value that the operator ignores."""
    op: Any = p.node.target
    name, dtype = op.overloadpacket.__name__, x.meta["val"].dtype
    if name in _NEUTRAL:
        return _NEUTRAL[name]
    if dtype.is_floating_point or dtype == torch.bool:
        least, most = (False, True) if dtype == torch.bool else (-math.inf, math.inf)
        return most if "min" in name else least
    return torch.iinfo(dtype).max if "min" in name else torch.iinfo(dtype).min


def _average(p: Padder, x: fx.Node, real: fx.Node | None, dims: Sequence[int], count: str, keepdim: bool) -> fx.Node:
    total = p.emit(aten.sum.dim_IntList, p.masked(x, real, 0), dims, keepdim)
    return p.emit(aten.div.Tensor, total, p.emit(aten._to_copy.default, p.number(count), dtype=total.meta["val"].dtype))


def _dims(x: fx.Node, dim: Any) -> list[int]:
    """The dimensions that a reduction's `dim` names. None, or an empty list, means all."""
    return [dim] if isinstance(dim, int) else list(dim or range(len(shape_of(x))))
