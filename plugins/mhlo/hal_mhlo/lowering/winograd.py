"""Winograd's F(4x4, 3x3), after Lavin and Gray: a 3x3 convolution with a quarter of the multiplications."""

from __future__ import annotations

import functools
from typing import Sequence

import torch
from torch import Tensor

from hal_mhlo.lowering.preparing import prepared
from hal_mhlo.lowering.primitives import concatenate, matmul, narrow, pad, permute, reshape

_TILE, _SPAN = 4, 6
_MIN_TILES = 48
"""With fewer, reading a kernel four times the size costs more than the multiplications that it saves."""

_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_KERNEL_24THS = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


def pays(batch: int, sizes: Sequence[int]) -> bool:
    """Whether it is faster for an output of this height and width."""
    down, across = _tile_counts(sizes)
    return batch * down * across >= _MIN_TILES and min(sizes) > _TILE


def convolve(image: Tensor, kernel: Tensor, padding: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """From [batch, height, width, channels] to the same, with a stride of 1."""
    batch, (outputs, channels, _, _), (down, across) = len(image), kernel.shape, _tile_counts(sizes)
    for dim, margin, count in zip((1, 2), padding, (down, across)):
        image = pad(image, dim, margin, count * _TILE + 2 - margin - image.shape[dim], 0)
    tiles = _combine(_INPUT, [narrow(image, 2, start, across, _TILE) for start in range(_SPAN)])
    tiles = _combine(_INPUT, [narrow(tiles, 2, start, down, _TILE) for start in range(_SPAN)])

    factor = torch.tensor(_KERNEL_24THS, dtype=torch.float64) / 24
    taps = permute(reshape(kernel, [outputs * channels, 9]), [1, 0])
    weights = prepared(reshape(matmul(factor.kron(factor).to(image.dtype), taps), [_SPAN**2, outputs, channels]))
    products = matmul(reshape(tiles, [_SPAN**2, batch * down * across, channels]), permute(weights, [0, 2, 1]))

    rows = _combine(_OUTPUT, reshape(products, [_SPAN, _SPAN, batch * down * across * outputs]).unbind(0))
    pixels = reshape(_combine(_OUTPUT, rows.unbind(1)), [_TILE, _TILE, batch, down, across, outputs])
    result = reshape(permute(pixels, [2, 3, 1, 4, 0, 5]), [batch, down * _TILE, across * _TILE, outputs])
    return narrow(narrow(result, 1, 0, sizes[0]), 2, 0, sizes[1])


def _tile_counts(sizes: Sequence[int]) -> list[int]:
    return [-(-size // _TILE) for size in sizes]


def _combine(matrix: list[list[int]], parts: Sequence[Tensor]) -> Tensor:
    """Each row's weighted sum of the parts, stacked."""
    sums = [
        functools.reduce(torch.add, [part * weight for weight, part in zip(row, parts) if weight]) for row in matrix
    ]
    return concatenate([reshape(total, [1, *total.shape]) for total in sums], 0)
