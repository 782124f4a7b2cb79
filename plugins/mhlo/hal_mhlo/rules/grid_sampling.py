"""Sampling a volume at given points. PyTorch has a decomposition for images only."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import convert, take
from hal_mhlo.lowering.tracing import aten
from hal_mhlo.rules.arithmetic import rounded_product
from hal_mhlo.rules.promotion import widen

_NEAREST = 1
_ZEROS, _BORDER, _REFLECTION = range(3)


def _coordinate(x: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    """From [-1, 1] to voxels. As in eager, each step is rounded to the dtype, and padding takes NaN to the far end."""
    x = rounded_product((x + 1) / 2, size - 1) if align_corners else (rounded_product(x + 1, size) - 1) / 2
    if padding == _REFLECTION:
        margin, span = (0, size - 1) if align_corners else (0.5, size)
        distance = (x + margin).abs()
        extra, flips = distance.fmod(span), widen(distance / span).floor()
        x = torch.where((flips < 2**31) & (flips.int() & 1 == 1), span - extra, extra) - margin
    return x if padding == _ZEROS else torch.where(x < size - 1, x.clamp(min=0), size - 1)


def _taps(x: Tensor, size: int, mode: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Along one dimension, for each voxel that a point reads: its index, whether it is inside, and its weight."""
    low = x.floor()
    taps = [(x.round(), torch.ones_like(x))] if mode == _NEAREST else [(low, low + 1 - x), (low + 1, x - low)]
    inside = [(place >= 0) & (widen(place) < size) for place, _ in taps]
    return [(torch.where(valid, place, 0).long(), valid, weight) for (place, weight), valid in zip(taps, inside)]


@rule(aten.grid_sampler_3d.default)
def sample_volume(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    sizes = x.shape[2:]
    voxels = widen(x).movedim(1, -1).flatten(0, 3)
    coordinates = (_coordinate(grid[..., 2 - dim], size, padding, align_corners) for dim, size in enumerate(sizes))
    total = torch.zeros((), dtype=voxels.dtype)
    for corner in itertools.product(*(_taps(along, size, mode) for along, size in zip(coordinates, sizes))):
        indices, inside, weights = zip(*corner)
        place = torch.arange(len(x)).view(-1, 1, 1, 1)
        for index, size in zip(indices, sizes):
            place = place * size + index
        term = take(voxels, 0, place) * (weights[2] * weights[1] * weights[0]).unsqueeze(-1)
        total = total + torch.where((inside[0] & inside[1] & inside[2]).unsqueeze(-1), term, 0)
    return convert(total.movedim(-1, 1), x.dtype)
