"""Operators that move elements without looking at them: by a shape, a slice or a tensor of indices."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import fx

from hal.frontend.domain import Size, symbols_in
from hal.sizes.layouts import regrouped
from hal.sizes.padder import Padder, aten, rule, shape_of, size_of


@rule("alias clone expand permute t transpose unsqueeze", sized=True)
def rearrange(p: Padder, x: fx.Node, *args: Any, **kwargs: Any) -> None:
    if x in p.aranges:
        p.aranges[p.node] = p.aranges[x]


@rule("squeeze")
def squeeze(p: Padder, x: fx.Node, *args: Any) -> None:
    if len(p.padded_dims(x)) != len(p.padded_dims(p.node)):
        p.refuse_dims(x)


@rule(aten.view.default, "_unsafe_view reshape", sized=True)
def view(p: Padder, x: fx.Node, size: Any) -> None:
    shape = shape_of(p.node)
    if not x.meta["val"].numel():
        p.refuse(*shape_of(x), *shape)
    factors = tuple(factor for dim in range(len(shape_of(x))) for factor in p.layout(x, dim))
    layouts = regrouped(factors, tuple(map(p.in_padded_symbols, shape)))
    if isinstance(layouts, set):
        return p.refuse(*layouts)
    p.layouts[p.node] = {size: layout for size, layout in zip(shape, layouts) if len(layout) > 1}
    for size, layout in zip(shape, layouts):
        if p.layouts[p.node].get(size, layout) != layout:
            p.refuse(size)
    return rearrange(p, x)


@rule("repeat", sized=True)
def repeat(p: Padder, x: fx.Node, repeats: Sequence[Any]) -> None:
    for size, count in zip(shape_of(x)[::-1], repeats[::-1]):
        if size != 1 and count != 1:
            p.refuse(size, count)


@rule(aten.slice.Tensor, sized=True)
def slice_(p: Padder, x: fx.Node, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> fx.Node | None:
    if start in (None, 0) and step == 1 and shape_of(x) == shape_of(p.node):
        return rearrange(p, x)
    p.refuse(step)
    p.reads_positions(x, [dim])
    p.reads_positions(p.node, [dim])
    p.mixed |= symbols_in(size_of(end))
    if _ignores_padding(p, x, dim, start or 0):
        return None
    steps = p.emit(aten.mul.Tensor, p.arange(p.extent(shape_of(p.node)[dim]), x), step)
    return _take(p, x, dim, p.emit(aten.add.Tensor, steps, p.number(_from_start(x, dim, start))))


@rule(aten.select.int, sized=True)
def select(p: Padder, x: fx.Node, dim: int, index: Any) -> fx.Node | None:
    p.reads_positions(x, [dim])
    if _ignores_padding(p, x, dim, index):
        return None
    position = p.emit(aten.add.Tensor, p.arange(1, x), p.number(_from_start(x, dim, index)))
    return p.emit(aten.squeeze.dims, _take(p, x, dim, position), [dim])


@rule("flip")
def flip(p: Padder, x: fx.Node, dims: Sequence[int]) -> fx.Node | None:
    p.reads_positions(x, dims)
    padded, flipped = p.padded_dims(x, dims), x
    for dim in padded:
        size = shape_of(x)[dim]
        flipped = _take(p, flipped, dim, p.emit(aten.sub.Tensor, p.number(f"{size} - 1"), p.arange(p.extent(size), x)))
    others = [dim for dim in dims if not p.padded_dims(x, [dim])]
    return (p.emit(aten.flip.default, flipped, others) if others else flipped) if padded else None


@rule("cat")
def cat(p: Padder, tensors: Sequence[fx.Node], dim: int = 0) -> fx.Node | None:
    tensors = [x for x in tensors if shape_of(x) != (0,)]  # PyTorch ignores these, whatever the others' rank.
    for x in tensors:
        if len(tensors) > 1:
            p.reads_positions(x, [dim])
    if not any(p.padded_dims(x, [dim]) for x in tensors[:-1]):
        return None
    places = positions = p.arange(p.extent(shape_of(p.node)[dim]), tensors[0])
    end: Size = 0
    for x in tensors[:-1]:  # Each position past a tensor's real end skips that tensor's padding.
        size = shape_of(x)[dim]
        end = f"{end} + ({size})"
        skipped = p.emit(aten.add.Tensor, positions, p.number(f"{p.extent(size)} - ({size})"))
        positions = p.emit(aten.where.self, p.emit(aten.lt.Tensor, places, p.number(end)), positions, skipped)
    return _take(p, p.emit(aten.cat.default, tensors, dim), dim, positions)


@rule("constant_pad_nd", sized=True)
def constant_pad(p: Padder, x: fx.Node, pad: Sequence[Any], value: Any = 0) -> None:
    p.refuse(value, *pad[::2])
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2]), 1):
        if (before, after) != (0, 0):
            p.reads_positions(x, [-back])
            p.reads_positions(p.node, [-back])
            p.fill(x, [-back], value)


@rule("unfold unfold_copy")
def unfold(p: Padder, x: fx.Node, dim: int, size: Any, step: Any) -> None:
    p.refuse_dims(x, [dim])


@rule("select_scatter")
def select_scatter(p: Padder, x: fx.Node, source: fx.Node, dim: int, index: Any) -> None:
    p.reads_positions(x, [dim])
    if not _ignores_padding(p, x, dim, index):
        p.refuse_dims(x, [dim])


@rule("slice_scatter", sized=True)
def slice_scatter(
    p: Padder, x: fx.Node, source: fx.Node, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> None:
    if start not in (None, 0) or step != 1 or shape_of(x) != shape_of(source):
        p.refuse(shape_of(x)[dim], start, end, step)


def _ignores_padding(p: Padder, x: fx.Node, dim: int, index: Any) -> bool:
    """Whether an index means the same position with padding as without."""
    if size_of(index) is None:  # The index depends on a tensor's values.
        p.refuse_dims(x, [dim])
        return True
    return not p.is_padded(index) and (p.extent(index) >= 0 or not p.padded_dims(x, [dim]))


def _from_start(x: fx.Node, dim: int, index: Any) -> str:
    index = size_of(index)
    return f"max(({index}) + ({shape_of(x)[dim]}), 0) if ({index}) < 0 else {index}"


def _take(p: Padder, x: fx.Node, dim: int, positions: fx.Node) -> fx.Node:
    """Select these positions of `x`. Any that are out of range belong to the result's padding, and are clamped."""
    inside = p.emit(aten.clamp.default, positions, 0, x.meta["val"].shape[dim] - 1)
    return p.emit(aten.index_select.default, x, dim, inside)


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
