"""Pooling, one dimension at a time, with every window's edges worked out here."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from hal_mhlo.fusing.images import slide, suits_stencil
from hal_mhlo.kernels import specs
from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import convert, pad, take
from hal_mhlo.lowering.tracing import aten
from hal_mhlo.rules.convolutions import per_dim
from hal_mhlo.rules.promotion import widen

# Up to this many taps are combined one by one, which compilers fuse; more are gathered and reduced.
_FUSED_TAPS = 8

Windows = Tensor
"""For one dimension: the input position of each tap of each window. One outside the input is padding."""


def _sliding(
    x: Tensor, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[Windows]:
    settings = (per_dim(setting, rank) for setting in (kernel, stride or kernel, padding, dilation))
    windows = []
    for size, taps, step, margin, gap in zip(x.shape[-rank:], *settings):
        count = (size + 2 * margin - gap * (taps - 1) - 1 + (step - 1) * ceil_mode) // step + 1
        if ceil_mode and (count - 1) * step >= size + margin:  # A window may not start in the far padding.
            count -= 1
        windows.append(torch.arange(count)[:, None] * step - margin + torch.arange(taps) * gap)
    return windows


def _adaptive(x: Tensor, counts: Sequence[int]) -> list[Windows]:
    windows = []
    for size, count in zip(x.shape[-len(counts) :], counts):
        starts, ends = torch.arange(count) * size // count, -(-torch.arange(1, count + 1) * size // count)
        taps = starts[:, None] + torch.arange(int((ends - starts).max()))
        windows.append(torch.where(taps < ends[:, None], taps, -1))
    return windows


def _evenly_spaced(taps: Windows) -> specs.Windows | None:
    first, stride, dilation = int(taps[0, 0]), int(taps[:2, 0].diff().sum()), int(taps[0, :2].diff().sum())
    found = specs.Windows(len(taps), taps.shape[1], stride, dilation, -first)
    return found if taps.equal(found.place(torch.arange(found.count)[:, None], torch.arange(found.taps))) else None


def _fold(
    x: Tensor,
    windows: list[Windows],
    name: str,
    filler: float,
    pair: Callable[..., Tensor],
    many: Callable[..., Tensor],
) -> Tensor:
    even = [*filter(None, map(_evenly_spaced, windows))]
    if len(even) == len(windows) and suits_stencil(x, even):
        return slide(x, even, name)
    for dim, taps in reversed(list(enumerate(windows, x.dim() - len(windows)))):
        before, after = max(-int(taps.min()), 0), max(int(taps.max()) + 1 - x.shape[dim], 0)
        padded = pad(x, dim, before, after, filler)
        if taps.shape[1] <= _FUSED_TAPS and len(taps) > 1:
            x = functools.reduce(pair, (take(padded, dim, tap + before) for tap in taps.unbind(1)))
        else:
            x = many(take(padded, dim, taps + before), dim + 1)
    return x


def _sum(x: Tensor, windows: list[Windows]) -> Tensor:
    return _fold(x, windows, "sum", 0, torch.add, functools.partial(torch.sum, dtype=x.dtype))


def max_and_index(x: Tensor, windows: list[Windows]) -> tuple[Tensor, Tensor]:
    """Each window's largest value, and its place in the flattened plane."""
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    largest = _fold(x, windows, "amax", lowest, torch.maximum, torch.amax)
    plane = x.shape[-len(windows) :]
    index = torch.arange(math.prod(plane)).view(plane).expand(x.shape)
    for dim, taps in reversed(list(enumerate(windows, x.dim() - len(windows)))):
        # Padding repeats the window's first real tap, which then wins ties as it should.
        real = (taps >= 0) & (taps < x.shape[dim])
        first = taps.gather(1, real.int().argmax(1, keepdim=True)).clamp(0, x.shape[dim] - 1)
        taps = torch.where(real, taps, first)
        values, places = take(x, dim, taps), take(index, dim, taps)
        x = values.amax(dim + 1)
        # Eager keeps the first of equal values, but the last NaN.
        equal = torch.where(values == x.unsqueeze(dim + 1), places, math.prod(plane)).amin(dim + 1)
        index = torch.where(x.isnan(), torch.where(values.isnan(), places, 0).amax(dim + 1), equal)
    return largest, index


def _register(rank: int) -> None:
    average = getattr(aten, f"avg_pool{rank}d").default

    @rule(getattr(aten, f"max_pool{rank}d_with_indices").default)
    def max_pool(x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
        return max_and_index(x, _sliding(x, rank, *settings))

    @rule(getattr(aten, f"adaptive_max_pool{rank}d").default)
    def adaptive_max_pool(x: Tensor, counts: Sequence[int]) -> Any:
        return max_and_index(x, _adaptive(x, per_dim(counts, rank))) if all(counts) else (x[..., :0],) * 2

    @rule(average)
    def average_pool(x: Tensor, kernel: Any, stride: Any, padding: Any, ceil_mode: bool, *divisor: Any) -> Tensor:
        windows = _sliding(x, rank, kernel, stride, padding, 1, ceil_mode)
        # Pooling a plane of ones shows what eager divides each window by.
        ones = torch.ones(1, *x.shape[-rank:], dtype=torch.float64)
        divisors = (_sum(ones, windows) / average(ones, kernel, stride, padding, ceil_mode, *divisor))[0].round()
        return _averaged(x, windows, divisors)

    @rule(getattr(aten, f"_adaptive_avg_pool{rank}d").default)
    def adaptive_average_pool(x: Tensor, counts: Sequence[int]) -> Tensor:
        if not all(counts):
            return x[..., :0]
        windows = _adaptive(x, per_dim(counts, rank))
        return _averaged(x, windows, _sum(torch.ones(x.shape[-rank:]), windows))


def _averaged(x: Tensor, windows: list[Windows], divisors: Tensor) -> Tensor:
    totals = _sum(widen(x), windows)
    mode = None if x.is_floating_point() else "trunc"
    return convert(torch.div(totals, divisors.to(totals.dtype), rounding_mode=mode), x.dtype)


_register(2)
_register(3)
