"""Reading by index. Runtimes clamp an index that is out of range, so each one is guarded to raise instead."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import broadcast_shape, expand, guard, narrow, put_rows, reshape, take
from hal_mhlo.lowering.scalars import as_tensor
from hal_mhlo.lowering.tracing import Unsupported, Value, aten
from hal_mhlo.rules.promotion import axis, positions


def checked(index: Tensor, size: int, from_end: bool = False) -> Tensor:
    """An int64 index that is safe to use. With `from_end`, a negative one counts from the end."""
    index = index.long()
    message = f"an index is out of range for a dimension of size {size}"
    guard((index >= (-size if from_end else 0)) & (index < size), message, is_index=True)
    return (torch.where(index < 0, index + size, index) if from_end else index).clamp(0, size - 1)


def span(size: int, start: Any, end: Any) -> tuple[Tensor, Tensor]:
    """The start and the length of Python's `[start:end]`, either of which may be known only at run time."""
    bounds = as_tensor(0 if start is None else start), as_tensor(size if end is None else end)
    first, last = (torch.where(bound < 0, bound + size, bound).clamp(0, size) for bound in bounds)
    return first, (last - first).clamp(min=0)


def start_of(size: int, start: Any, end: Any, length: int) -> Tensor:
    """Where such a slice starts, which must have this length."""
    first, found = span(size, start, end)
    guard(found == length, f"a slice of length {length} does not fit in a dimension of size {size}", is_index=True)
    return first.clamp(max=size - length)


@rule(aten.index_select.default)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if x.dim() == 0:
        checked(index, 1)
        return x
    return take(x, axis(x, dim), checked(index.reshape(-1), x.shape[dim]))


@rule(aten.embedding.default)
def embedding(table: Tensor, index: Tensor, *training_options: Any) -> Tensor:
    return take(table, 0, checked(index, len(table)))


@rule(aten.gather.default)
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if index.numel() == 0:
        return torch.empty(index.shape, dtype=x.dtype)
    return reshape(take(x.reshape(-1), 0, flat_places(x, dim, index)), index.shape)


def flat_places(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """For gather and scatter: where in the flattened `x` each element of `index` points."""
    x, index = (tensor.reshape(1) if tensor.dim() == 0 else tensor for tensor in (x, index))
    dim = axis(x, dim)
    places = checked(index, x.shape[dim]) * math.prod(x.shape[dim + 1 :])
    for other in range(x.dim()):
        if other != dim and index.shape[other] > 1:
            places = places + positions(index, other) * math.prod(x.shape[other + 1 :])
    return places


def true_places(mask: Tensor, count: int) -> Tensor:
    """The flat places of a mask's first `count` true elements. Where it has fewer, the rest are 0."""
    flat = mask.reshape(-1)
    slots = torch.where(flat, flat.cumsum(0) - 1, count).clamp(max=count)
    lanes = torch.arange(len(flat)).unsqueeze(1)
    return put_rows(torch.zeros((), dtype=torch.int64).expand(count + 1, 1), slots, lanes, False)[:count, 0]


def corner(source: Tensor, shape: Sequence[int]) -> Tensor:
    """The leading part of `source` that has this shape."""
    source = source.reshape(1) if source.dim() == 0 else source
    for dim, size in enumerate(shape or [1]):
        source = narrow(source, dim, 0, size)
    return source


class Selection(NamedTuple):
    """Advanced indexing, as one index into the indexed dimensions merged."""

    dims: list[int]
    places: Tensor
    position: int
    """Where the index's dimensions stand in the result: in place if they are adjacent, or else first."""


def select(x: Tensor, indices: Sequence[Tensor | None]) -> Selection:
    """Resolve the indices of `x[indices]`."""
    spelt: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            spelt.append(index)
        elif isinstance(index, Value):
            raise Unsupported("a mask makes a shape depend on values")
        else:
            spelt += index.nonzero().unbind(1)
    given = {dim: index for dim, index in enumerate(spelt) if index is not None}
    shape = broadcast_shape(*(index.shape for index in given.values()))
    places = torch.zeros(shape if 0 in shape else (), dtype=torch.int64)
    for dim, index in given.items() if 0 not in shape else ():
        places = places * x.shape[dim] + checked(index, x.shape[dim], from_end=True)
    dims = list(given)
    return Selection(dims, expand(places, shape), dims[0] if dims[-1] - dims[0] < len(dims) else 0)


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    dims, places, position = select(x, indices)
    gathered = x.movedim(dims, list(range(position, position + len(dims))))
    return take(gathered.flatten(position, position + len(dims) - 1), position, places)
