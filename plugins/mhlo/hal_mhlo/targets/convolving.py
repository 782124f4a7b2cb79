"""A plain 2-D convolution, by whichever algorithm XLA's CPU code runs fastest for its shape."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from hal_mhlo.lowering import primitives
from hal_mhlo.lowering.preparing import is_fixed, prepared
from hal_mhlo.lowering.primitives import concatenate, matmul, narrow, pad, permute, reshape
from hal_mhlo.lowering.tracing import Tracer, Value, aten
from hal_mhlo.targets import winograd
from hal_mhlo.targets.expansions import expands

_SMALL_IMAGE = 256
"""Up to this many output pixels, copying patches costs less than XLA's convolution loses."""
_MANY_CHANNELS = 32
_MANY_TAPS = 25


@expands(aten.convolution.default, lambda target: target.is_xla_cpu)
def convolve(x: Tensor, kernel: Tensor, *settings: Any) -> Tensor:
    _, stride, padding, dilation, _, _, groups = settings
    tracer = Tracer.current()
    if not isinstance(x, Value) or not kernel.numel():
        return primitives.convolve(x, kernel, stride, padding, dilation, groups)
    outputs, channels, *taps = kernel.shape
    sizes = primitives.convolved_sizes(x, kernel, stride, padding, dilation)
    image, count = permute(x, [0, 2, 3, 1]), taps[0] * taps[1]
    wide = groups == 1 and channels >= _MANY_CHANNELS and count <= _MANY_TAPS
    dense = wide and [*taps, *stride, *dilation] == [3, 3, 1, 1, 1, 1] and outputs >= _MANY_CHANNELS
    algorithm = winograd.algorithm_for(len(x), sizes, tracer.target.bfloat16)
    if dense and algorithm and tracer.target.winograd and is_fixed(kernel) and tracer.place not in tracer.sensitive:
        return permute(algorithm(image, kernel, padding, sizes), [0, 3, 1, 2])
    if groups == 1 and [*taps, *padding] == [*stride, 0, 0] and [*dilation] == [1, 1]:
        patches = _tiles(image, taps, sizes)
    elif (groups == 1 and count == 1) or (wide and sizes[0] * sizes[1] <= _SMALL_IMAGE):
        patches = _patches(image, taps, stride, padding, dilation, sizes)
    else:
        # XLA wants the kernel as [height, width, in, out], and cancels the permute back.
        laid_out = permute(prepared(permute(kernel, [2, 3, 1, 0])), [3, 2, 0, 1])
        result = primitives.convolve(x, laid_out, stride, padding, dilation, groups)
        # The two permutes are kept apart, so that the second can sink to the next convolution.
        last = permute(result, [0, 2, 3, 1])
        return primitives.emit(aten.permute.default, (last, [0, 3, 1, 2]), result.shape, result.dtype)
    matrix = reshape(permute(kernel, [0, 2, 3, 1]), [outputs, count * channels])
    result = matmul(reshape(patches, [len(x) * sizes[0] * sizes[1], count * channels]), permute(matrix, [1, 0]))
    return permute(reshape(result, [len(x), *sizes, outputs]), [0, 3, 1, 2])


def _tiles(image: Tensor, taps: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """Patches that lie side by side, as in a 1x1 convolution or a vision transformer's first layer."""
    covered = narrow(narrow(image, 1, 0, sizes[0] * taps[0]), 2, 0, sizes[1] * taps[1])
    split = reshape(covered, [len(image), sizes[0], taps[0], sizes[1], taps[1], image.shape[3]])
    return permute(split, [0, 1, 3, 2, 4, 5])


def _patches(
    image: Tensor,
    taps: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    sizes: Sequence[int],
) -> Tensor:
    """For each output pixel, the channels of every tap."""
    padded = pad(pad(image, 1, padding[0], padding[0], 0), 2, padding[1], padding[1], 0)
    rows = [narrow(padded, 1, tap * dilation[0], sizes[0], stride[0]) for tap in range(taps[0])]
    shifted = [narrow(row, 2, tap * dilation[1], sizes[1], stride[1]) for row in rows for tap in range(taps[1])]
    return concatenate(shifted, 3)
