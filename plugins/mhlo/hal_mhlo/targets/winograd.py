"""3x3 convolutions with a stride of 1 by Winograd's algorithms, as Lavin and Gray apply them.

Images are [batch, height, width, channels].
"""

from __future__ import annotations

import functools
import math
from typing import Callable, Sequence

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
# The same three for F(2, 3).
_PAIR_INPUT = [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]]
_PAIR_KERNEL = [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]
_PAIR_OUTPUT = [[1, 1, 1, 0], [0, 1, -1, -1]]
_MIN_PAIRS = 20


def algorithm_for(batch: int, sizes: Sequence[int], bfloat16: bool) -> Callable[..., Tensor] | None:
    """The fastest for an output of this height and width; None where a plain product, maybe in bfloat16, is."""
    if batch * math.prod(_tile_counts(sizes)) >= _MIN_TILES and min(sizes) > _TILE:
        return _in_tiles
    return _in_pairs if batch * (sizes[0] // 2) * sizes[1] >= _MIN_PAIRS and not bfloat16 else None


def _in_pairs(image: Tensor, kernel: Tensor, padding: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """F(2, 3) down the rows only: two thirds of the multiplications, from a kernel that is a third larger."""
    batch, (outputs, channels, _, _), pairs, width = len(image), kernel.shape, -(-sizes[0] // 2), sizes[1]
    image = pad(image, 1, padding[0], 2 * pairs + 2 - padding[0] - image.shape[1], 0)
    image = pad(image, 2, padding[1], padding[1], 0)
    rows = _combine(_PAIR_INPUT, [narrow(image, 1, start, pairs, 2) for start in range(4)])
    patches = concatenate([narrow(rows, 3, start, width) for start in range(3)], 4)

    taps = reshape(permute(kernel, [2, 0, 3, 1]), [3, outputs * 3 * channels])
    weights = prepared(reshape(matmul(torch.tensor(_PAIR_KERNEL, dtype=image.dtype), taps), [4, outputs, 3 * channels]))
    products = matmul(reshape(patches, [4, batch * pairs * width, 3 * channels]), permute(weights, [0, 2, 1]))

    pixels = reshape(_combine(_PAIR_OUTPUT, products.unbind(0)), [2, batch, pairs, width, outputs])
    return narrow(reshape(permute(pixels, [1, 2, 0, 3, 4]), [batch, 2 * pairs, width, outputs]), 1, 0, sizes[0])


def _in_tiles(image: Tensor, kernel: Tensor, padding: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """F(4x4, 3x3): a quarter of the multiplications."""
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
