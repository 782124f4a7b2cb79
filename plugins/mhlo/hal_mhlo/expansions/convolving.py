"""A plain 2-D convolution on the CPU, by whichever algorithm is fastest for its shape."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from hal_mhlo.expansions.table import expands
from hal_mhlo.fusing.images import by_winograd, slide, suits_stencil
from hal_mhlo.fusing.products import LEAST_WORK
from hal_mhlo.kernels.specs import TILE, Windows
from hal_mhlo.lowering import primitives
from hal_mhlo.lowering.preparing import is_fixed, prepared
from hal_mhlo.lowering.primitives import matmul, narrow, pad, permute, reshape, windows
from hal_mhlo.lowering.tracing import Tracer, Value, aten
from hal_mhlo.passes.scales import is_narrow

_SMALL_IMAGE = 256
"""Up to this many output pixels, copying patches costs less than XLA's convolution loses."""
_MANY_CHANNELS = 32
_MANY_TAPS = 25
_LEAST_TILES = 16
"""Per image. With fewer tiles, reading weights of four times the size costs more than Winograd's algorithm saves."""


@expands(aten.convolution.default, lambda target: target.is_xla_cpu)
def convolve(x: Tensor, kernel: Tensor, *settings: Any) -> Tensor:
    _, stride, padding, dilation, _, _, groups = settings
    if not isinstance(x, Value) or not kernel.numel():
        return primitives.convolve(x, kernel, stride, padding, dilation, groups)
    outputs, channels, *taps = kernel.shape
    sizes, count = primitives.convolved_sizes(x, kernel, stride, padding, dilation), math.prod(taps)
    sliding = [*map(Windows, sizes, taps, stride, dilation, padding)]
    if groups == outputs and channels == 1 and suits_stencil(x, sliding):
        return slide(x, sliding, "sum", kernel)
    work = len(x) * math.prod(sizes) * kernel.numel()
    is_read_in_place = x.tracer.target.kernels and x.dtype == torch.float32 and is_fixed(kernel) and work >= LEAST_WORK
    if is_read_in_place and groups == 1 and _suits_winograd(kernel, sliding):
        return by_winograd(x, kernel, padding, sizes)
    image, is_wide = permute(x, [0, 2, 3, 1]), channels >= _MANY_CHANNELS and count <= _MANY_TAPS
    if groups == 1 and [*taps, *padding] == [*stride, 0, 0] and [*dilation] == [1, 1]:
        patches = _tiles(image, taps, sizes)
    elif is_read_in_place or (groups == 1 and (count == 1 or (is_wide and math.prod(sizes) <= _SMALL_IMAGE))):
        padded = pad(pad(image, 1, padding[0], padding[0], 0), 2, padding[1], padding[1], 0)
        patches = windows(padded, taps, stride, dilation)
    else:
        # XLA wants the kernel as [height, width, in, out], and cancels the permute back.
        laid_out = permute(prepared(permute(kernel, [2, 3, 1, 0])), [3, 2, 0, 1])
        result = primitives.convolve(x, laid_out, stride, padding, dilation, groups)
        # The two permutes are kept apart, so that the second can sink to the next convolution.
        last = permute(result, [0, 2, 3, 1])
        return primitives.emit(aten.permute.default, (last, [0, 3, 1, 2]), result.shape, result.dtype)
    result = _multiplied(reshape(patches, [len(x) * math.prod(sizes), count, groups, channels]), kernel)
    return permute(reshape(result, [len(x), *sizes, outputs]), [0, 3, 1, 2])


def _suits_winograd(kernel: Tensor, sliding: Sequence[Windows]) -> bool:
    """The batch plays no part, so that all batch sizes share one form of the weights."""
    tracer = Tracer.current()
    return (
        tracer.target.winograd
        and tracer.place not in tracer.sensitive
        and not is_narrow(kernel)
        and min(kernel.shape[:2]) >= _MANY_CHANNELS
        and all((each.taps, each.stride, each.dilation) == (3, 1, 1) and each.count > TILE for each in sliding)
        and math.prod(-(-each.count // TILE) for each in sliding) >= _LEAST_TILES
    )


def _multiplied(patches: Tensor, kernel: Tensor) -> Tensor:
    """From [pixels, taps, groups, channels] to the pixels' outputs."""
    pixels, count, groups, channels = patches.shape
    stack, depth = [groups] * (groups > 1), count * channels
    rows = reshape(permute(patches, [2, 0, 1, 3]), [*stack, pixels, depth])
    columns = reshape(permute(kernel, [0, 2, 3, 1]), [*stack, len(kernel) // groups, depth])
    result = matmul(rows, permute(columns, [0, 2, 1] if stack else [1, 0]))
    return permute(result, [1, 0, 2]) if stack else result


def _tiles(image: Tensor, taps: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """Patches that lie side by side, as in a 1x1 convolution or a vision transformer's first layer."""
    covered = narrow(narrow(image, 1, 0, sizes[0] * taps[0]), 2, 0, sizes[1] * taps[1])
    split = reshape(covered, [len(image), sizes[0], taps[0], sizes[1], taps[1], image.shape[3]])
    return permute(split, [0, 1, 3, 2, 4, 5])
