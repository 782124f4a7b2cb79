"""Operators that take a tensor of indices."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import fx

from hal.frontend.domain import symbols_in
from hal.sizes.padder import Padder, aten, rule, shape_of


@rule("embedding")
def embedding(p: Padder, table: fx.Node, ids: fx.Node, *args: Any) -> None:
    p.swap(ids, _safe_index(p, table, 0, ids))


@rule("index_select")
def index_select(p: Padder, x: fx.Node, dim: int, index: fx.Node) -> None:
    p.node.update_arg(2, _safe_index(p, x, dim, index))


@rule("gather")
def gather(p: Padder, x: fx.Node, dim: int, index: fx.Node, **kwargs: Any) -> None:
    for other, (size, taken) in enumerate(zip(shape_of(x), shape_of(index))):
        if size != taken and other != dim % len(shape_of(x)):
            p.reads_positions(x, [other])
            p.reads_positions(index, [other])
    p.node.update_arg(2, _safe_index(p, x, dim, index))


@rule(aten.index.Tensor)
def index(p: Padder, x: fx.Node, indices: Sequence[fx.Node | None]) -> None:
    safe = list(indices)
    p.mixed |= symbols_in(p.aranges.get(x))
    for dim, each in enumerate(indices):
        if each is not None and each.meta["val"].dtype in (torch.bool, torch.uint8):
            p.refuse(*shape_of(x), *shape_of(each))
        if each is not None and (p.aranges.get(each), len(p.layout(x, dim))) != (shape_of(x)[dim], 1):
            p.mixed |= symbols_in(p.aranges.get(each))
            safe[dim] = _safe_index(p, x, dim, each, from_end=True)
    p.node.update_arg(1, safe)


@rule("scatter scatter_add scatter_reduce")
def scatter(p: Padder, x: fx.Node, dim: int, index: fx.Node, source: Any, *args: Any, **kwargs: Any) -> None:
    for tensor in (x, index, *([source] if isinstance(source, fx.Node) and shape_of(source) else [])):
        p.refuse_dims(tensor, [dim])
        for size, other in zip(shape_of(x), shape_of(tensor)):
            if size != other:
                p.refuse(size, other)
    p.node.update_arg(2, _safe_index(p, x, dim, index))


def _safe_index(p: Padder, x: fx.Node, dim: int, index: fx.Node, from_end: bool = False) -> fx.Node:
    """The index, with 0 for its own padding, and out of range where it points into the padding of `x`."""
    safe = index
    if p.padded_dims(x, [dim]):
        p.reads_positions(x, [dim])
        size, like = shape_of(x)[dim], index.meta["val"]
        if from_end:
            wrapped = p.emit(aten.add.Tensor, index, p.number(size))
            safe = p.emit(aten.where.self, p.emit(aten.lt.Scalar, index, 0), wrapped, index)
        inside = p.emit(aten.lt.Tensor, safe, p.number(size)), p.emit(aten.ge.Scalar, safe, 0)
        safe = p.emit(aten.where.self, p.emit(aten.logical_and.default, *inside), safe, p.scalar(p.extent(size), like))
    return p.masked(safe, p.real_mask(index), 0)
