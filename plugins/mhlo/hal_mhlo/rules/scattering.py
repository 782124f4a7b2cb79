"""Writing by index."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import convert, expand, put_rows, reshape, scalar
from hal_mhlo.lowering.tracing import Value, aten
from hal_mhlo.rules.indexing import corner, flat_places, select
from hal_mhlo.rules.promotion import widen


@rule(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    dim, mask = given[0]
    if len(given) == 1 and isinstance(mask, Value) and mask.dtype in (torch.bool, torch.uint8):
        trailing = x.dim() - dim - mask.dim()
        if math.prod(values.shape[: max(values.dim() - trailing, 0)]) == 1:
            values = reshape(convert(values, x.dtype), values.shape[max(values.dim() - trailing, 0) :])
            chosen = reshape(mask.bool(), [*mask.shape, *[1] * trailing])
            return torch.where(chosen, x + values if accumulate else values, x)

    dims, places, position = select(x, indices)
    if places.numel() == 0:
        return x
    front = list(range(len(dims)))
    moved = widen(x).movedim(dims, front)
    rest = moved.shape[len(dims) :]
    shape = [*rest[:position], *places.shape, *rest[position:]]
    rows = expand(reshape(widen(values, x.dtype), values.shape[max(values.dim() - len(shape), 0) :]), shape)
    rows = rows.movedim(list(range(position, position + places.dim())), list(range(places.dim())))
    width = math.prod(rest)
    written = put_rows(moved.reshape(-1, width), places.reshape(-1), rows.reshape(-1, width), accumulate)
    return convert(written.reshape(moved.shape).movedim(front, dims), x.dtype)


def scattered(x: Tensor, dim: int, index: Tensor, source: Any) -> tuple[Tensor, Tensor]:
    """A scatter's places in the flattened `x`, and the value for each in a working dtype."""
    spread = isinstance(source, Tensor) and source.dim() > 0
    values = corner(source, index.shape) if spread else expand(scalar(source, x.dtype), index.shape)
    return flat_places(x, dim, index).reshape(-1), widen(values, x.dtype).reshape(-1)


@rule(aten.scatter.src, aten.scatter.value)
def scatter(x: Tensor, dim: int, index: Tensor, source: Any, accumulate: bool = False) -> Tensor:
    if index.numel() == 0:
        return x
    places, values = scattered(x, dim, index, source)
    return convert(put_rows(widen(x).reshape(-1, 1), places, values.unsqueeze(1), accumulate), x.dtype).view(x.shape)


@rule(aten.scatter_add.default)
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    return scatter(x, dim, index, source, accumulate=True)
