"""Convolutions of any rank, transposed or not, as plain 2-D ones."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import convert, convolve, narrow, pad
from hal_mhlo.lowering.tracing import Unsupported, aten
from hal_mhlo.rules.promotion import widen


@rule(aten.convolution.default)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    if not x.is_floating_point():
        raise Unsupported("on integers")
    rank = weight.dim() - 2
    stride, padding, dilation, extra = (per_dim(v, rank) for v in (stride, padding, dilation, output_padding))
    wide, kernel = widen(x), widen(weight)
    if transposed:
        for index in range(rank):
            reach = dilation[index] * (kernel.shape[index + 2] - 1) - padding[index]
            wide = pad(_spread(wide, index + 2, stride[index]), index + 2, reach, reach + extra[index], 0)
        kernel = kernel.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, rank + 2)))
        stride, padding = [1] * rank, [0] * rank
    result = _convolve(wide, kernel, stride, padding, dilation, groups)
    return convert(result if bias is None else result + widen(bias).view(-1, *[1] * rank), x.dtype)


def per_dim(values: Sequence[int] | int, rank: int) -> list[int]:
    """A window setting, which may be given once for all dimensions."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * rank if len(listed) == 1 else listed


def _spread(x: Tensor, dim: int, stride: int) -> Tensor:
    """Put `stride - 1` zeros between neighbours."""
    spaced = pad(x.unsqueeze(dim + 1), dim + 1, 0, stride - 1, 0).flatten(dim, dim + 1)
    return narrow(spaced, dim, 0, (x.shape[dim] - 1) * stride + 1)


def _convolve(
    x: Tensor,
    kernel: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    if x.dim() == 3:
        return convolve(
            x.unsqueeze(2), kernel.unsqueeze(2), [1, *stride], [0, *padding], [1, *dilation], groups
        ).squeeze(2)
    if x.dim() == 4:
        return convolve(x, kernel, stride, padding, dilation, groups)
    # Each depth of the kernel convolves the matching planes, which join the batch.
    x = pad(x, 2, padding[0], padding[0], 0)
    depth = (x.shape[2] - dilation[0] * (kernel.shape[2] - 1) - 1) // stride[0] + 1
    layers: list[Tensor] = []
    for index in range(kernel.shape[2]):
        planes = narrow(x, 2, index * dilation[0], depth, stride[0]).transpose(1, 2).flatten(0, 1)
        layers.append(convolve(planes, kernel[:, :, index], stride[1:], padding[1:], dilation[1:], groups))
    total = sum(layers[1:], layers[0])
    return total.view(len(x), depth, *total.shape[1:]).transpose(1, 2)
