"""Moving elements about, changing their dtype, and making tensors like others."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from hal_mhlo.lowering import primitives
from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import (
    concatenate,
    convert,
    dynamic_slice,
    expand,
    narrow,
    reshape,
    scalar,
    take,
    update_slice,
    with_rank,
)
from hal_mhlo.lowering.scalars import as_tensor
from hal_mhlo.lowering.tracing import Value, aten, is_constant
from hal_mhlo.rules.indexing import checked, start_of
from hal_mhlo.rules.promotion import axis, positions


@rule(aten.alias.default, aten.detach.default, aten.clone.default, aten.lift_fresh_copy.default)
@rule(aten.lift_fresh.default, aten._conj.default, aten._conj_physical.default, aten.conj_physical.default)
def same(x: Tensor, **layout: Any) -> Tensor:
    return x


@rule(aten._to_copy.default, torch.ops.prims.convert_element_type.default)
def to_dtype(x: Any, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    return scalar(x, dtype or x.dtype)


@rule(aten.copy.default)
def copy(x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    source = scalar(source, x.dtype)
    return expand(reshape(source, source.shape[max(source.dim() - x.dim(), 0) :]), x.shape)


@rule(aten.fill.Scalar, aten.fill.Tensor, aten.full_like.default)
def full_like(x: Tensor, value: Any, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    return scalar(value, dtype or x.dtype).expand(x.shape)


@rule(aten.zeros_like.default, aten.empty_like.default, aten.zero.default)
def zeros_like(x: Tensor, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    return full_like(x, 0, dtype)


@rule(aten.full.default)
def full(shape: Sequence[int], value: Tensor, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    return expand(convert(value, dtype or value.dtype), shape)


@rule(aten.scalar_tensor.default)
def scalar_tensor(value: Tensor, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    return convert(value, dtype or torch.get_default_dtype())


@rule(aten.view.default, aten._unsafe_view.default, aten.reshape.default)
def view(x: Tensor, shape: Sequence[int]) -> Tensor:
    return reshape(x, [x.numel() // -math.prod(shape) if size == -1 else size for size in shape])


@rule(aten.unsqueeze.default)
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    dim %= x.dim() + 1
    return reshape(x, [*x.shape[:dim], 1, *x.shape[dim:]])


@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(x: Tensor, dims: Sequence[int] | int | None = None) -> Tensor:
    named = range(x.dim()) if dims is None else [axis(x, d) for d in ([dims] if isinstance(dims, int) else dims)]
    return reshape(x, [size for dim, size in enumerate(x.shape) if size != 1 or dim not in named])


@rule(aten.expand.default)
def broadcast(x: Tensor, shape: Sequence[int], implicit: bool = False) -> Tensor:
    return expand(x, [x.shape[dim - len(shape)] if size == -1 else size for dim, size in enumerate(shape)])


@rule(aten.permute.default)
def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    return primitives.permute(x, [axis(x, dim) for dim in order])


@rule(aten.transpose.int, aten.t.default)
def transpose(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    swap = {axis(x, first): axis(x, second), axis(x, second): axis(x, first)}
    return primitives.permute(x, [swap.get(dim, dim) for dim in range(x.dim())])


@rule(aten.slice.Tensor)
def slice_of(x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    span = range(x.shape[dim])[start:end:step]
    return narrow(x, axis(x, dim), span.start, len(span), step)


@rule(aten.select.int)
def select(x: Tensor, dim: int, index: Any) -> Tensor:
    if isinstance(index, Value):
        return dynamic_slice(x, axis(x, dim), checked(index, x.shape[dim], from_end=True), 1).squeeze(dim)
    return narrow(x, axis(x, dim), index % x.shape[dim], 1).squeeze(dim)


@rule(aten.split_with_sizes.default)
def split(x: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    return [narrow(x, axis(x, dim), sum(sizes[:index]), size) for index, size in enumerate(sizes)]


@rule(aten.unbind.int)
def unbind(x: Tensor, dim: int) -> list[Tensor]:
    return [select(x, dim, index) for index in range(x.shape[dim])]


@rule(aten.cat.default)
def cat(parts: Sequence[Tensor], dim: int) -> Tensor:
    dtype = parts[0].dtype
    for part in parts:
        dtype = torch.promote_types(dtype, part.dtype)
    # A 1-D empty tensor may stand beside tensors of any shape.
    parts = [convert(part, dtype) for part in parts if part.shape != (0,)]
    return concatenate(parts, axis(parts[0], dim))


@rule(aten.flip.default)
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return primitives.flip(x, [axis(x, dim) for dim in dims])


@rule(aten.repeat.default)
def repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    x = with_rank(x, len(counts))
    for dim, count in enumerate(counts):
        copies = expand(x.unsqueeze(dim), [*x.shape[:dim], count, *x.shape[dim:]])
        x = reshape(copies, primitives.resized(x, dim, count * x.shape[dim]))
    return x


@rule(aten.constant_pad_nd.default)
def pad(x: Tensor, widths: Sequence[int], value: Any) -> Tensor:
    for index, (before, after) in enumerate(zip(widths[::2], widths[1::2])):
        x = primitives.pad(x, x.dim() - 1 - index, before, after, value)
    return x


def _edge_padding(mode: str) -> None:
    @rule(*(getattr(aten, f"{mode}_pad{rank}d").default for rank in (1, 2, 3)))
    def pad_from_edges(x: Tensor, widths: Sequence[int]) -> Tensor:
        for index, (before, after) in enumerate(zip(widths[::2], widths[1::2])):
            dim = x.dim() - 1 - index
            last, places = x.shape[dim] - 1, torch.arange(-before, x.shape[dim] + after)
            x = take(x, dim, last - (last - places.abs()).abs() if mode == "reflection" else places.clamp(0, last))
        return x


_edge_padding("reflection")
_edge_padding("replication")


@rule(aten.unfold.default, aten.unfold_copy.default)
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if x.dim() == 0:
        return expand(x, [size])
    dim = axis(x, dim)
    return take(x, dim, torch.arange(x.shape[dim]).unfold(0, size, step)).movedim(dim + 1, -1)


@rule(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    x = x.movedim((first, second), (-2, -1))
    places = torch.arange(x.shape[-2] * x.shape[-1]).view(x.shape[-2:]).diagonal(offset)
    return take(x.flatten(-2), x.dim() - 2, places)


@rule(aten.diagonal_scatter.default)
def replace_diagonal(x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    if source.numel() == 0:
        return x
    moved = x.movedim((first, second), (-2, -1))
    rows, columns = torch.arange(moved.shape[-2])[:, None], torch.arange(moved.shape[-1])
    spread = take(source, source.dim() - 1, torch.minimum(rows, columns).clamp(max=source.shape[-1] - 1))
    return primitives.where(columns - rows == offset, convert(spread, x.dtype), moved).movedim(
        (-2, -1), (first, second)
    )


@rule(aten.slice_scatter.default)
def replace_slice(x: Tensor, source: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    dim = axis(x, dim)
    if step == 1 and not is_constant((start, end)):
        return update_slice(x, dim, start_of(x.shape[dim], start, end, source.shape[dim]), convert(source, x.dtype))
    span = range(x.shape[dim])[start:end:step]
    if not span:
        return x
    source = expand(convert(source, x.dtype), primitives.resized(x, dim, len(span)))
    if step == 1:
        return update_slice(x, dim, torch.tensor(span.start), source)
    offsets = positions(x, dim) - span.start
    inside = (offsets >= 0) & (offsets % step == 0) & (offsets // step < len(span))
    return primitives.where(inside, take(source, dim, (offsets // step).clamp(0, len(span) - 1).flatten()), x)


@rule(aten.select_scatter.default)
def replace_selection(x: Tensor, source: Tensor, dim: int, index: Any) -> Tensor:
    place = checked(as_tensor(index), x.shape[dim], from_end=True)
    source = expand(
        convert(source, x.dtype).unsqueeze(axis(x, dim)) if source.dim() else convert(source, x.dtype),
        primitives.resized(x, axis(x, dim), 1),
    )
    return update_slice(x, axis(x, dim), place, source)
