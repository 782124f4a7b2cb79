"""The expansions that IREE, and the lowerings that lead to IREE, need."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from hal_mhlo.expansions.table import expands
from hal_mhlo.lowering import primitives
from hal_mhlo.lowering.control import scan
from hal_mhlo.lowering.primitives import elementwise, narrow, ordered_bits, pad, take
from hal_mhlo.lowering.tracing import Target, aten
from hal_mhlo.rules.sorting import order


def is_iree(target: Target) -> bool:
    return target.runtime == "iree"


@expands(primitives.sort, is_iree)
def bitonic_sort(rows: Tensor) -> Tensor:
    """IREE's own sort is a bubble sort."""
    size = rows.shape[1]
    levels = (size - 1).bit_length()
    lanes = torch.arange(2**levels)
    # Each level first compares the mirrored halves of its blocks, and then lanes ever closer together.
    flips = [2**k if k < level else 2 ** (k + 1) - 1 for level in range(levels) for k in range(level, -1, -1)]

    def exchange(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        partner = lanes ^ items[0]
        own, other = state[0], take(state[0], 1, partner)
        return [torch.where((own < other) == (lanes < partner), own, other)], []

    padded = pad(rows, 1, 0, len(lanes) - size, torch.iinfo(torch.int64).max)
    return narrow(scan(exchange, [padded], [torch.tensor(flips)], [])[0][0], 1, 0, size)


@expands(primitives.top_k, is_iree)
def top_by_sorting(rows: Tensor, count: int) -> Tensor:
    return narrow(order(ordered_bits(rows), descending=True), 1, 0, count).int()


@expands(aten.flip.default, lambda target: is_iree(target) and target.lowering == "stablehlo")
def flip_by_index(x: Tensor, dims: Sequence[int]) -> Tensor:
    """IREE rejects the linalg that StableHLO's reverse becomes."""
    for dim in dims:
        x = take(x, dim, torch.arange(x.shape[dim] - 1, -1, -1))
    return x


@expands(aten.convolution.default, lambda target: is_iree(target) and not target.shaders)
def convolve_without_leftovers(x: Tensor, kernel: Tensor, *settings: Any) -> Tensor:
    """Where one window is all that fits along a dimension, IREE needs it to fit exactly."""
    _, stride, padding, dilation, _, _, groups = settings
    margins = list(padding)
    for index, size in enumerate(primitives.convolved_sizes(x, kernel, stride, padding, dilation)):
        if size == 1:
            reach = dilation[index] * (kernel.shape[index + 2] - 1) + 1
            x, margins[index] = pad(x, index + 2, padding[index], reach - padding[index] - x.shape[index + 2], 0), 0
    return primitives.convolve(x, kernel, stride, margins, dilation, groups)


def _keeping_nan(op: Any) -> None:
    """The direct linalg drops a NaN in the first operand."""
    expands(op, lambda target: target.lowering == "linalg")(
        lambda a, b: primitives.where(a.isnan(), a, elementwise(op, a, b))
    )


_keeping_nan(aten.maximum.default)
_keeping_nan(aten.minimum.default)
