"""Sorting and searching. Equal values keep their order, and NaN is the largest."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hal_mhlo.lowering import primitives
from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import bitcast, narrow, ordered_bits, take
from hal_mhlo.lowering.tracing import aten
from hal_mhlo.rules.promotion import axis, promoted, widen
from hal_mhlo.rules.scans import scan

_LOW_HALF = 2**32 - 1
_FEW = 8
"""Top-k is quicker than a full sort for up to one value in this many."""
_GROUP = 32
"""The length of the groups whose maxima make a shortlist."""


def order(rows: Tensor, descending: bool) -> Tensor:
    """The indices that sort each row of a matrix in a working dtype.

    A key and its index are sorted as one int64: it is stable, and XLA sorts one array five times as fast as two.
    """
    keys = ordered_bits(_canonical(rows)) if rows.is_floating_point() else rows
    keys = ~keys if descending else keys
    if keys.dtype == torch.int32:
        return primitives.sort(keys.long() * 2**32 + torch.arange(rows.shape[1])) & _LOW_HALF
    by_low_half = order(((keys & _LOW_HALF) - 2**31).int(), False)
    return _picked(by_low_half, order((_picked(keys, by_low_half) >> 32).int(), False))


def _canonical(x: Tensor) -> Tensor:
    """With one NaN and one zero, so that the order of the bits is that of the values."""
    return torch.where(x.isnan(), torch.nan, torch.where(x == 0, 0, x))


def _picked(rows: Tensor, index: Tensor) -> Tensor:
    return take(rows.reshape(-1), 0, index + torch.arange(len(rows)).unsqueeze(1) * rows.shape[1])


def _keys(rows: Tensor, descending: bool) -> Tensor:
    """Float32 values whose `ordered_bits` are largest for those that come first."""
    keys = _canonical(rows)
    return keys if descending else bitcast(bitcast(keys, torch.int32) ^ -(2**31), torch.float32)


def _from_ordered_bits(bits: Tensor) -> Tensor:
    """`ordered_bits` flips the same bits each time, so a second pass undoes the first."""
    return bitcast(ordered_bits(bitcast(bits, torch.float32)), torch.float32)


def _shortlist(rows: Tensor, count: int, descending: bool) -> Tensor:
    """Places in each row that include its first `count`: the groups with the best maxima, and the remainder.

    Maxima are found with vector instructions, whereas top-k looks at one value at a time.
    """
    height, size = rows.shape
    grouped = size - size % _GROUP
    best = ordered_bits(_keys(narrow(rows, 1, 0, grouped), descending)).view(height, -1, _GROUP).amax(2)
    groups = primitives.top_k(_from_ordered_bits(best), count).long()
    groups = primitives.sort(groups)  # Back in the row's order, which decides among equals.
    members = groups.unsqueeze(2) * _GROUP + torch.arange(_GROUP)
    return torch.cat([members.view(height, -1), torch.arange(grouped, size).expand(height, -1)], 1)


def _first(rows: Tensor, count: int, descending: bool) -> Tensor:
    """The start of `order`, for float32."""
    if count * _GROUP * _FEW > rows.shape[1]:
        return primitives.top_k(_keys(rows, descending), count).long()
    places = _shortlist(rows, count, descending)
    return _picked(places, primitives.top_k(_keys(_picked(rows, places), descending), count).long())


def _ranked(x: Tensor, dim: int, start: int, count: int, descending: bool) -> tuple[Tensor, Tensor]:
    """`count` values of the sorted order from `start`, and their indices."""
    if x.dim() == 0:
        return x, torch.tensor(0)
    moved = x.movedim(dim, -1)
    rows = moved.reshape(-1, x.shape[dim])
    wide = widen(rows)
    if wide.dtype == torch.float32 and 0 < (start + count) * _FEW <= rows.shape[1]:
        index = _first(wide, start + count, descending)
    else:
        index = order(wide, descending)
    index, shape = narrow(index, 1, start, count), [*moved.shape[:-1], count]
    return _picked(rows, index).view(shape).movedim(-1, dim), index.view(shape).movedim(-1, dim)


@rule(aten.sort.default, aten.sort.stable)
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    return _ranked(x, dim, 0, x.shape[dim] if x.dim() else 1, descending)


@rule(aten.topk.default)
def top(x: Tensor, count: int, dim: int, largest: bool, in_order: bool) -> tuple[Tensor, Tensor]:
    return _ranked(x, dim, 0, count, largest)


@rule(aten.kthvalue.default)
def kth_value(x: Tensor, k: int, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    return tuple(part if keepdim else part.squeeze(dim) for part in _ranked(x, dim, k - 1, 1, False))


@rule(aten.mode.default)
def commonest(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    """The smallest of the commonest values, and the last place that has it."""
    if x.dim() == 0:
        return x, torch.tensor(0)
    values, index = sort(x.movedim(dim, -1))
    lanes = torch.arange(x.shape[dim])
    starts = torch.where(values != values.roll(1, -1), lanes, 0)
    (run_start,) = scan([starts], x.dim() - 1, lambda a, b: [torch.maximum(a[0], b[0])])
    end = (lanes - run_start).argmax(-1, keepdim=True)
    picked = (part.gather(-1, end).movedim(-1, dim) for part in (values, index))
    return tuple(part if keepdim else part.squeeze(dim) for part in picked)


def _median(packet: Any, skip_nan: bool) -> None:
    @rule(packet.dim)
    def along(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
        if x.dim() == 0:
            return x, torch.tensor(0)
        numbers = (~x.isnan()).sum(dim, keepdim=True)
        middle = (numbers - 1).clamp(min=0) // 2
        place = middle if skip_nan else torch.where(numbers < x.shape[dim], numbers, middle)
        picked = (part.gather(dim, place) for part in sort(x, axis(x, dim), stable=True))
        return tuple(part if keepdim else part.squeeze(dim) for part in picked)

    rule(packet.default)(lambda x: along(x.reshape(-1), 0, False)[0])


_median(aten.median, skip_nan=False)
_median(aten.nanmedian, skip_nan=True)


@rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def search(
    edges: Tensor, x: Any, *, out_int32: bool, right: bool, side: str | None = None, sorter: Tensor | None = None
) -> Tensor:
    (edges, x), _ = promoted(edges if sorter is None else edges.gather(-1, sorter), x)
    size = edges.shape[-1]
    low, high = torch.zeros(x.shape, dtype=torch.int64), torch.full(x.shape, size)
    for _step in range(size.bit_length()):
        middle = low + ((high - low) >> 1)
        place = middle.clamp(max=size - 1)
        edge = take(edges, 0, place) if edges.dim() == 1 else edges.gather(-1, place)
        goes_left = (edge > x if right or side == "right" else edge >= x) | (low >= high)
        low, high = torch.where(goes_left, low, middle + 1), torch.where(goes_left, middle, high)
    return low.int() if out_int32 else low


@rule(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(x: Any, edges: Tensor, *, out_int32: bool, right: bool) -> Tensor:
    return search(edges, x, out_int32=out_int32, right=right)
