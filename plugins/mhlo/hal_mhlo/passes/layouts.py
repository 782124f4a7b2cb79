"""Rearrangements as strides, so that a kernel reads the tensor beneath them and nothing is copied."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

from torch import fx

from hal_mhlo.kernels.specs import Axis
from hal_mhlo.lowering.primitives import windows
from hal_mhlo.lowering.tracing import aten
from hal_mhlo.passes.rewriting import shape_of

DEEPEST = 16
"""How many nodes to look through, in search of a tensor's source."""


class Layout(NamedTuple):
    """Where a tensor's elements lie in another's memory. No axis has the size 1."""

    dims: tuple[tuple[Axis, ...], ...]
    start: int = 0

    @classmethod
    def dense(cls, shape: Sequence[int]) -> Layout:
        """Row-major."""
        return cls(tuple(_axis(size, math.prod(shape[dim + 1 :])) for dim, size in enumerate(shape)))

    @property
    def axes(self) -> list[Axis]:
        return [axis for axes in self.dims for axis in axes]

    def after(self, node: Any) -> Layout | None:
        """The layout of a node's result, if this is its operand's. None unless the node only rearranges, by strides."""
        dims, shape = self.dims, shape_of(node)
        if node.target is aten.permute.default:
            return Layout(tuple(dims[dim] for dim in node.args[1]), self.start)
        if node.target is aten.reshape.default:
            return self._reshaped(shape)
        if node.target is aten.broadcast_to.default:
            aligned = [()] * (len(shape) - len(dims)) + list(dims)
            return Layout(tuple(axes or _axis(size, 0) for axes, size in zip(aligned, shape)), self.start)
        if node.target is aten.slice.Tensor and len(dims[node.args[1]]) == 1:
            _, dim, first, _, step = node.args
            stride = dims[dim][0].stride
            return Layout(
                (*dims[:dim], _axis(shape[dim], stride * step), *dims[dim + 1 :]), self.start + first * stride
            )
        if node.target is windows and len(dims[1]) <= 1 and len(dims[2]) <= 1:
            strides = [axes[0].stride if axes else 0 for axes in dims[1:3]] * 2
            spatial = zip(shape[1:5], strides, [*node.args[2], *node.args[3]])
            return Layout((dims[0], *(_axis(size, own * step) for size, own, step in spatial), dims[3]), self.start)
        return None

    def _reshaped(self, shape: Sequence[int]) -> Layout | None:
        left: list[Axis] = []
        for axis in self.axes:
            is_joined = left and left[-1].stride == axis.size * axis.stride
            left.append(Axis(left.pop().size * axis.size, axis.stride) if is_joined else axis)
        dims = []
        for size in shape:
            own = []
            while size > 1:
                whole, stride = left.pop(0)
                part = min(whole, size)
                if whole % part or size % part:
                    return None
                own.append(Axis(part, stride * whole // part))
                left[:0], size = _axis(whole // part, stride), size // part
            dims.append(tuple(own))
        return Layout(tuple(dims), self.start)


def beneath(node: fx.Node, depth: int = DEEPEST) -> list[tuple[fx.Node, Layout]]:
    """The nodes that this node only rearranges, earliest first, each with this node's layout in its memory."""
    source = node.args[0] if node.target in REARRANGEMENTS and "prepared" not in node.meta else None
    earlier = beneath(source, depth - 1) if depth and isinstance(source, fx.Node) else []
    found = [(base, own) for base, layout in earlier if (own := layout.after(node))]
    return [*found, (node, Layout.dense(shape_of(node)))]


REARRANGEMENTS = (aten.permute.default, aten.reshape.default, aten.broadcast_to.default, aten.slice.Tensor, windows)


def _axis(size: int, stride: int) -> tuple[Axis, ...]:
    return (Axis(size, stride),) if size > 1 else ()
