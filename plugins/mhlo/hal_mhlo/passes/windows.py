"""Copying out a convolution's windows (im2col), where no kernel reads them in place."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor, fx

from hal_mhlo.lowering.primitives import concatenate, narrow, reshape, windows
from hal_mhlo.lowering.tracing import Value
from hal_mhlo.passes.rewriting import rewrite, shape_of


def copy_windows(results: Sequence[Value]) -> list[Value]:
    """For each output pixel, the channels of every tap."""

    def change(node: fx.Node, args: Any) -> Tensor | None:
        if node.target is not windows:
            return None
        (image, taps, stride, dilation), shape = args, shape_of(node)
        rows = [narrow(image, 1, tap * dilation[0], shape[1], stride[0]) for tap in range(taps[0])]
        shifted = [narrow(row, 2, tap * dilation[1], shape[2], stride[1]) for row in rows for tap in range(taps[1])]
        return reshape(concatenate(shifted, 3), shape)

    return rewrite(results, change)
