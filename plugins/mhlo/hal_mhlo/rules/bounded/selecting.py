"""Operators that make a size which depends on values, and reading and writing by an index that has one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import dynamic_slice, guard, narrow, pad, take
from hal_mhlo.lowering.tracing import aten
from hal_mhlo.rules.bounded.along import SAFE_INDEX, on_padded
from hal_mhlo.rules.bounded.tensors import RULES, Bounded, among, open_dims
from hal_mhlo.rules.indexing import checked, span, start_of, true_places
from hal_mhlo.rules.promotion import axis


def _chosen(x: Tensor, dim: int, mask: Tensor) -> Bounded:
    """The positions of `x` along `dim` at which a mask is true."""
    return Bounded(take(x, dim, true_places(mask, mask.numel())), dim, mask.sum())


def _is_mask(index: Any) -> bool:
    return index is not None and getattr(index, "padded", index).dtype in (torch.bool, torch.uint8)


@rule(aten.nonzero.default, table=RULES)
def nonzero(expected: Any, x: Any) -> Any:
    x = x.filled(0) if isinstance(x, Bounded) else x
    return Bounded(x.nonzero_static(size=x.numel()), 0, (x != 0).sum()) if x.dim() else NotImplemented


@rule(aten.masked_select.default, table=RULES)
def masked_select(expected: Any, x: Any, mask: Any) -> Any:
    if among((x, mask)):
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    return _chosen(x.reshape(-1), 0, mask)


@rule(aten.unique_consecutive.default, table=RULES)
def first_of_each_run(expected: Any, x: Any, inverse: bool, counts: bool, dim: int | None = None) -> Any:
    if among(x) or inverse or counts or dim is not None:
        return NotImplemented
    flat = x.reshape(-1)
    return _chosen(flat, 0, pad(flat[1:] != flat[:-1], 0, 1, 0, True)), None, None


@rule(aten.slice.Tensor, table=RULES)
def slice_of(expected: Any, x: Any, dim: int, start: Any, end: Any, step: int) -> Any:
    if among(x) or step != 1:
        return NotImplemented
    dim, size = axis(x, dim), x.shape[dim]
    if not open_dims(expected):
        return dynamic_slice(x, dim, start_of(size, start, end, expected.shape[dim]), expected.shape[dim])
    first, length = span(size, start, end)
    return Bounded(take(x, dim, (first + torch.arange(size)).clamp(max=size - 1)), dim, length)


@rule(aten.index.Tensor, table=RULES)
def index(expected: Any, x: Any, indices: Sequence[Any]) -> Any:
    (dim, mask), *others = [(dim, each) for dim, each in enumerate(indices) if each is not None]
    if not any(map(_is_mask, indices)):
        return NotImplemented if among(x) else on_padded(aten.index.Tensor, (x, indices), {}, expected, SAFE_INDEX)
    if isinstance(x, Bounded) and isinstance(mask, Bounded) and x.dim == dim + mask.dim:
        x, mask = x.padded, mask.fitted(x.size, x.bound).filled(0)
    if others or among((x, mask)):
        return NotImplemented
    return _chosen(x.flatten(dim, dim + mask.dim() - 1), dim, mask.bool())


@rule(aten.index_select.default, table=RULES)
def index_select(expected: Any, x: Any, dim: int, places: Any) -> Any:
    if among(x):
        return NotImplemented
    return on_padded(aten.index_select.default, (x, dim, places), {}, expected, SAFE_INDEX)


@rule(aten.index_put.default, table=RULES)
def index_put(expected: Any, x: Any, indices: Sequence[Any], values: Any, accumulate: bool) -> Any:
    """The padding is written to one more position, which is then dropped."""
    dim = next(dim for dim, each in enumerate(indices) if each is not None)
    given = list(indices[dim:])
    if len(given) == 1 and _is_mask(given[0]) and not among(given):
        found = nonzero(None, given[0])
        given = [replace(found, padded=column) for column in found.padded.unbind(1)]
    if among(x) or not all(
        isinstance(each, Bounded) and each.padded.dim() == 1 and not _is_mask(each) for each in given
    ):
        return NotImplemented
    first, length = given[0], x.shape[dim]
    rows = replace(first, padded=checked(first.filled(SAFE_INDEX), length, from_end=True)).filled(length)
    others = tree_map_only(Bounded, lambda each: each.fitted(first.size, first.bound).filled(SAFE_INDEX), given[1:])
    values = _one_for_each(values, dim + len(given) - x.dim() - 1, first)
    if values is None:
        return NotImplemented
    written = aten.index_put.default(pad(x, dim, 0, 1, 0), [*indices[:dim], rows, *others], values, accumulate)
    return narrow(written, dim, 0, length)


def _one_for_each(values: Tensor | Bounded, dim: int, index: Bounded) -> Tensor | None:
    """The values at the index's bound along `dim`, which counts from the end. A single one is for all."""
    if not isinstance(values, Bounded):
        if values.dim() < -dim or values.shape[dim] == 1:
            return values
        values = Bounded(values, values.dim() + dim, torch.tensor(values.shape[dim]))
    if values.dim != values.padded.dim() + dim:
        return None
    guard((values.size == index.size) | (values.size == 1), "the number of values is not that of the places to write")
    return values.repeating(index.bound)
