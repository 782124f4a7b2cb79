"""Operators that work across the data-dependent dimension, and so must leave its padding out."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import convert, guard, take, update_slice
from hal_mhlo.lowering.scalars import as_tensor, storage_offset
from hal_mhlo.lowering.tracing import aten
from hal_mhlo.rules.bounded.tensors import RULES, Bounded, among, open_dims
from hal_mhlo.rules.promotion import axes, axis, widen


@rule(aten.sym_size.int, table=RULES)
def size_of(expected: Any, x: Bounded, dim: int) -> Any:
    return x.size if axis(x.padded, dim) == x.dim else x.padded.shape[dim]


@rule(aten.sym_numel.default, table=RULES)
def element_count(expected: Any, x: Bounded) -> Tensor:
    return x.size * (x.padded.numel() // x.bound)


@rule(aten._assert_tensor_metadata.default, table=RULES)
def checked_at_export(expected: Any, *args: Any, **kwargs: Any) -> None:
    return None


@rule(aten.select.int, table=RULES)
def select(expected: Any, x: Bounded, dim: int, place: Any) -> Any:
    if axis(x.padded, dim) != x.dim:
        return NotImplemented
    place = as_tensor(place)
    guard((place >= -x.size) & (place < x.size), "an index is out of range", is_index=True)
    return take(x.padded, x.dim, torch.where(place < 0, place + x.size, place).clamp(0, x.bound - 1))


@rule(aten.view.default, aten._unsafe_view.default, aten.reshape.default, table=RULES)
def view(expected: Any, x: Any, sizes: Sequence[Any]) -> Any:
    if not among(x):
        return NotImplemented
    each = x.padded.numel() // x.bound
    if not open_dims(expected):
        return x.exactly(expected.numel() // each).reshape(expected.shape)
    (dim,) = open_dims(expected)
    before, after = expected.shape[:dim], expected.shape[dim + 1 :]
    outer, inner, had = math.prod(before), math.prod(after), math.prod(x.padded.shape[: x.dim])
    size, bound = x.size * each // (outer * inner), x.padded.numel() // (outer * inner)
    if had == outer:
        padded = x.padded.reshape(outer, -1)[:, : bound * inner]
    else:  # Each row then starts at a place that depends on the size.
        element = torch.arange(outer)[:, None] * size * inner + torch.arange(bound * inner)
        used, held = (x.size * (each // had)).clamp(min=1), x.padded.numel() // had
        places = element if had == 1 else element // used * held + element % used
        padded = take(x.padded.reshape(-1), 0, places.clamp(max=x.padded.numel() - 1))
    return replace(x, padded=padded.reshape(*before, bound, *after), dim=dim, size=size)


rule(aten.sym_storage_offset.default, table=RULES)(lambda expected, x: storage_offset(x.padded))


@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, table=RULES)
def squeeze(expected: Any, x: Bounded, dims: Any = None) -> Any:
    """Export has assumed that the data-dependent dimension is not squeezed."""
    if not open_dims(expected):
        return NotImplemented
    if x.dim in axes(x.padded, dims):
        guard(x.size != 1, "squeeze would drop a dimension whose size depends on values; name the dimension to squeeze")
    (dim,) = open_dims(expected)
    return replace(x, padded=x.padded.reshape(*expected.shape[:dim], x.bound, *expected.shape[dim + 1 :]), dim=dim)


@rule(aten.expand.default, table=RULES)
def expand(expected: Any, x: Any, sizes: Sequence[Any], implicit: bool = False) -> Any:
    if not among(x) or not open_dims(expected):
        return NotImplemented
    (dim,) = open_dims(expected)
    return replace(x, padded=x.padded.expand(*expected.shape[:dim], x.bound, *expected.shape[dim + 1 :]), dim=dim)


@rule(aten.cat.default, table=RULES)
def cat(expected: Any, parts: Sequence[Any], dim: int) -> Any:
    """Each part is written over the padding of the one before it."""
    dim = axis(expected, dim)
    if open_dims(expected) != [dim]:
        return NotImplemented
    parts = [x if isinstance(x, Bounded) else Bounded(x, dim, torch.tensor(x.shape[dim])) for x in parts]
    joined, size = torch.cat([part.padded for part in parts], dim), parts[0].size
    for part in parts[1:]:
        joined, size = update_slice(joined, dim, size, convert(part.padded, joined.dtype)), size + part.size
    return Bounded(joined, dim, size)


@rule(aten.mean.default, aten.mean.dim, table=RULES)
def mean(expected: Any, x: Bounded, dims: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if open_dims(expected):
        return NotImplemented
    covered = axes(x.padded, dims)
    count = x.size * math.prod(x.padded.shape[dim] for dim in covered if dim != x.dim)
    return widen(x.filled(0), dtype).sum(covered, keepdim) / count


def _with_neutral(op: Any, neutral: int, expected: Any, x: Bounded, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if any(map(open_dims, tree_leaves(expected))) else op(x.filled(neutral), *args, **kwargs)


def _extreme(op: Any, expected: Any, x: Bounded, *args: Any) -> Any:
    """The padding repeats the last position, which wins no tie."""
    if any(map(open_dims, tree_leaves(expected))):
        return NotImplemented
    guard(x.size > 0, "the largest or smallest of no values is asked for")
    return op(x.repeating(x.bound), *args)


for _op in (aten.sum.default, aten.sum.dim_IntList, aten.any.default, aten.any.dim, aten.any.dims):
    RULES[_op] = functools.partial(_with_neutral, _op, 0)
for _op in (aten.all.default, aten.all.dim, aten.all.dims, aten.prod.default, aten.prod.dim_int):
    RULES[_op] = functools.partial(_with_neutral, _op, 1)
for _op in (aten.amax.default, aten.amin.default, aten.max.default, aten.min.default, aten.max.dim, aten.min.dim):
    RULES[_op] = functools.partial(_extreme, _op)
