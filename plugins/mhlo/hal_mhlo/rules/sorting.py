"""Sorting and searching. torch-mlir's own sort is not stable, and mishandles NaN."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import convert, narrow, take
from hal_mhlo.lowering.tracing import Unsupported, Value, aten
from hal_mhlo.rules.promotion import axis, promoted, widen

# Every pair is compared at once. A sorting network would do less work, but XLA takes minutes to compile one.
_SHORT_ROW, _MAX_PAIRS = 512, 2**26
_FEW = 16
_STABLE_IN_EAGER = 16


def _precedes(a: Tensor, a_index: Tensor, b: Tensor, b_index: Tensor, descending: bool) -> Tensor:
    """A total order, in which NaN is the largest value and equals keep their places."""
    low, high = (b, a) if descending else (a, b)
    tied = (a == b) | (a.isnan() & b.isnan())
    return torch.where(tied, a_index < b_index, (low < high) | high.isnan())


def _order(rows: Tensor, descending: bool) -> Tensor:
    """The indices that sort each row of a matrix."""
    size = rows.shape[1]
    if size > _SHORT_ROW and rows.numel() * size > _MAX_PAIRS:
        raise Unsupported(f"on rows as long as {size}")
    index = torch.arange(size, dtype=torch.int32)
    before = _precedes(rows.unsqueeze(1), index, rows.unsqueeze(2), index.unsqueeze(1), descending)
    rank = before.sum(2, dtype=torch.int32)
    return torch.where(rank.unsqueeze(1) == index.unsqueeze(1), index, 0).sum(2)


def _leading(rows: Tensor, count: int, descending: bool) -> Tensor:
    """The first `count` indices of `_order`, picked one by one."""
    size = rows.shape[1]
    lane, picks = torch.arange(size, dtype=torch.int32), []
    free = torch.ones(rows.shape, dtype=torch.bool)
    for _ in range(count):
        if descending:
            best = torch.where(free, rows, -torch.inf).amax(1, keepdim=True)
        else:
            numbers = free & ~rows.isnan()
            best = torch.where(
                numbers.any(1, keepdim=True), torch.where(numbers, rows, torch.inf).amin(1, keepdim=True), torch.nan
            )
        matches = free & ((rows == best) | (rows.isnan() & best.isnan()))
        picks.append(torch.where(matches, lane, size - 1).amin(1, keepdim=True))
        free = free & (lane != picks[-1])
    return torch.cat(picks, 1).long()


def _ranked(x: Tensor, dim: int, start: int, count: int, descending: bool) -> tuple[Tensor, Tensor]:
    """`count` values of the sorted order from `start`, and their indices."""
    if x.dim() == 0:
        return x, torch.tensor(0)
    moved = x.movedim(dim, -1)
    rows = widen(moved).reshape(-1, x.shape[dim])
    few = rows.is_floating_point() and 0 < start + count <= _FEW and rows.shape[1] > _FEW
    index = narrow(_leading(rows, start + count, descending) if few else _order(rows, descending), 1, start, count)
    values = take(rows.reshape(-1), 0, index + torch.arange(len(rows)).unsqueeze(1) * rows.shape[1])
    shape = [*moved.shape[:-1], count]
    return convert(values, x.dtype).view(shape).movedim(-1, dim), index.view(shape).movedim(-1, dim)


def _refuse_likely_ties(x: Tensor, remedy: str = "") -> None:
    """Which of equal values eager picks is an accident of its algorithm, and coarse types are full of equals."""
    place = x.tracer.place if isinstance(x, Value) else None
    uses_indices = place is not None and any(user.args[1:] != (0,) and user.users for user in place.users)
    if uses_indices and x.dtype not in (torch.float32, torch.float64):
        raise Unsupported(f"among equal {x.dtype} values, its indices would differ from eager's{remedy}")


@rule(aten.sort.default, aten.sort.stable)
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    size = x.shape[dim] if x.dim() else 1
    if not stable and size > _STABLE_IN_EAGER:
        _refuse_likely_ties(x, "; pass stable=True")
    return _ranked(x, dim, 0, size, descending)


@rule(aten.topk.default)
def top(x: Tensor, count: int, dim: int, largest: bool, in_order: bool) -> tuple[Tensor, Tensor]:
    if not in_order and count > 1:
        raise Unsupported("with sorted=False, its order would differ from eager's")
    _refuse_likely_ties(x)
    return _ranked(x, dim, 0, count, largest)


@rule(aten.kthvalue.default)
def kth_value(x: Tensor, k: int, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    _refuse_likely_ties(x)
    return tuple(part if keepdim else part.squeeze(dim) for part in _ranked(x, dim, k - 1, 1, False))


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
