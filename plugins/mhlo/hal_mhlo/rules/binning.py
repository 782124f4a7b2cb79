"""Reductions over bins and segments."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import convert, guard
from hal_mhlo.lowering.tracing import aten
from hal_mhlo.rules.promotion import widen

_NEUTRAL = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}


def _even_edges(x: Tensor, count: int, span: Sequence[float] | None) -> Tensor:
    if span:
        margin = 0.5 * (span[0] == span[1])
        return torch.linspace(span[0] - margin, span[1] + margin, count + 1, dtype=x.dtype)
    guard(x.isfinite(), "the range of a histogram is not finite")
    widening = 0.5 * (x.min() == x.max())
    low, high, index = x.min() - widening, x.max() + widening, torch.arange(count + 1)
    # As linspace does it: from the nearer end, with one rounding.
    step = ((high - low) / count).double()
    return torch.where(index < (count + 1) // 2, low + step * index, high - step * (count - index)).to(x.dtype)


@rule(aten._histogramdd_bin_edges.default)
def even_edges(x: Tensor, counts: Sequence[int], *, range: Sequence[float] | None, **weighting: Any) -> list[Tensor]:
    return [_even_edges(x[..., i], count, range and range[2 * i : 2 * i + 2]) for i, count in enumerate(counts)]


@rule(aten._histogramdd_from_bin_tensors.default)
def count_between(x: Tensor, edges: Sequence[Tensor], *, weight: Tensor | None, density: bool) -> Tensor:
    points = x.reshape(-1, len(edges))
    place, inside, volume = torch.tensor(0), torch.tensor(True), torch.ones((), dtype=x.dtype)
    for along, own in zip(points.unbind(1), edges):
        inside = inside & (along >= own[0]) & (along <= own[-1])
        place = place * (len(own) - 1) + (torch.searchsorted(own, along, right=True) - 1).clamp(0, len(own) - 2)
        volume = volume.unsqueeze(-1) * own.diff()
    amounts = inside.to(x.dtype) if weight is None else torch.where(inside, weight.reshape(-1), 0)
    totals = torch.zeros(volume.numel(), dtype=x.dtype).scatter_add(0, place, amounts).view(volume.shape)
    return totals / totals.sum() / volume if density else totals


@rule(aten._histogramdd_from_bin_cts.default)
def count_evenly(x: Tensor, counts: Sequence[int], *, range: Sequence[float] | None, **weighting: Any) -> Tensor:
    return count_between(x, even_edges(x, counts, range=range), **weighting)


@rule(aten.histogram.bin_ct, aten.histogram.bins_tensor)
def histogram(x: Tensor, bins: Any, *, range: Sequence[float] | None = None, **weighting: Any) -> tuple[Tensor, Tensor]:
    edges = bins if isinstance(bins, Tensor) else _even_edges(x, bins, range)
    return count_between(x, [edges], **weighting), edges


@rule(aten.histc.default)
def count_in_range(x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    flat = widen(x).reshape(-1)
    if low == high:
        low, high = flat.min(), flat.max()
        guard(low.isfinite() & high.isfinite(), "the range of a histogram is not finite")
        low, high = low - (low == high).int(), high + (low == high).int()
    inside = (flat >= low) & (flat <= high)
    place = torch.where(inside, (flat - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return torch.zeros(bins, dtype=torch.int64).scatter_add(0, place, inside.long()).to(x.dtype)


@rule(aten.segment_reduce.default)
def reduce_segments(
    x: Tensor, reduce: str, *, lengths: Any, indices: None, offsets: Any, axis: int, unsafe: bool, initial: Any
) -> Tensor:
    axis %= x.dim()
    if offsets is None:
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
        if not unsafe:
            guard((lengths >= 0) & (offsets[..., -1:] == x.shape[axis]), "the lengths of segments do not add up")
    count, trailing = offsets.shape[-1] - 1, [1] * (x.dim() - axis - 1)
    places = torch.arange(x.shape[axis]).expand(x.shape[: axis + 1]).contiguous()
    # Two further segments take what lies before the first offset and after the last.
    segment = torch.searchsorted(offsets.long(), places, right=True).view(*places.shape, *trailing).expand(x.shape)
    shape = (*x.shape[:axis], count + 2, *x.shape[axis + 1 :])
    start = torch.full(shape, _NEUTRAL[reduce] if initial is None else initial, dtype=widen(x).dtype)
    combine = {"mean": "sum", "max": "amax", "min": "amin"}.get(reduce, reduce)
    result = start.scatter_reduce(axis, segment, widen(x), combine).narrow(axis, 1, count)
    if reduce == "mean":
        sizes = offsets.diff().view(*x.shape[:axis], count, *trailing)
        result = result / (sizes if initial is None else sizes.clamp(min=1))
    return convert(result, x.dtype)
