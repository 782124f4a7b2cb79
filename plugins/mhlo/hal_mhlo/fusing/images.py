"""Pooling, depthwise convolutions and Winograd's algorithm as kernels. Images are [batch, channels, height, width]."""

from __future__ import annotations

import math
from typing import Sequence

import torch
from torch import Tensor

from hal_mhlo.fusing.calls import KernelCall, has_plain_rows
from hal_mhlo.kernels.specs import SPAN, TILE, FromTiles, Spec, Stencil, ToTiles, View, Windows
from hal_mhlo.lowering.preparing import prepared
from hal_mhlo.lowering.primitives import matmul, permute, reshape
from hal_mhlo.lowering.tracing import Value

_LEAST_CHANNELS, _LEAST_WORK = 8, 2**16
_MOST_TAPS = 1024
"""A window with more taps would need a more accurate sum."""
_KERNEL_24THS = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
"""Winograd's transform of the weights, times 24."""


def suits_stencil(x: Tensor, windows: Sequence[Windows]) -> bool:
    """Whether `slide` takes this image, and the work is worth starting the kernels' compiler for."""
    if (
        not isinstance(x, Value)
        or not x.tracer.target.kernels
        or (x.dtype, x.dim(), len(windows)) != (torch.float32, 4, 2)
    ):
        return False
    taps, pixels = math.prod(each.taps for each in windows), math.prod(each.count for each in windows)
    work = len(x) * x.shape[1] * pixels * taps
    return x.shape[1] >= _LEAST_CHANNELS and taps <= _MOST_TAPS and pixels > 1 and work >= _LEAST_WORK


def slide(x: Tensor, windows: Sequence[Windows], reduction: str, weights: Tensor | None = None) -> Tensor:
    """The "sum" or "amax" of each window. `weights` are [channels, 1, taps down, taps across]."""
    call, (down, across) = KernelCall(), windows
    image, taps = _channels_last(call, x), None
    if weights is not None:
        by_tap = reshape(permute(weights, [2, 3, 0, 1]), [down.taps, across.taps, x.shape[1]])
        taps = call.view(prepared(by_tap), has_plain_rows)
    return _image(call, Stencil(image, (down, across), reduction, taps), len(x), down.count, across.count, x.shape[1])


def by_winograd(x: Tensor, kernel: Tensor, padding: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """A 3x3 convolution with a stride of 1, as Lavin and Gray compute it."""
    (outputs, channels, _, _), call = kernel.shape, KernelCall()
    down, across = (Windows(-(-size // TILE), SPAN, TILE, 1, margin) for size, margin in zip(sizes, padding))
    spec = ToTiles(_channels_last(call, x), (down, across))
    tiles = call.emit(spec, [len(x) * down.count * across.count, SPAN**2, channels])

    factor = torch.tensor(_KERNEL_24THS, dtype=torch.float64) / 24
    taps = permute(reshape(kernel, [outputs * channels, 9]), [1, 0])
    weights = reshape(matmul(factor.kron(factor).float(), taps), [SPAN**2, outputs, channels])
    products = matmul(permute(tiles, [1, 0, 2]), permute(weights, [0, 2, 1]))

    call = KernelCall()
    by_tap = prepared(reshape(permute(kernel, [2, 3, 1, 0]), [9, channels, outputs]))
    operands = call.view(products), ToTiles(_channels_last(call, x), (down, across)), call.view(by_tap, has_plain_rows)
    return _image(call, FromTiles(*operands, sizes[0], sizes[1]), len(x), *sizes, outputs)


def _channels_last(call: KernelCall, x: Tensor) -> View:
    return call.view(permute(x, [0, 2, 3, 1]), lambda view: view.stride(3) == 1)


def _image(call: KernelCall, spec: Spec, *shape: int) -> Tensor:
    return permute(reshape(call.emit(spec, [1, math.prod(shape[:3]), shape[3]]), shape), [0, 3, 1, 2])
