"""Writing by index."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import (
    convert,
    dynamic_slice,
    expand,
    guard,
    pad,
    put_rows,
    reshape,
    scalar,
    take,
    update_slice,
)
from hal_mhlo.lowering.tracing import Tracer, Value, aten
from hal_mhlo.rules.indexing import corner, flat_places, select, true_places
from hal_mhlo.rules.promotion import axis, widen
from hal_mhlo.rules.scans import scan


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
        count = values.shape[values.dim() - trailing - 1]
        guard(mask.bool().sum() == count, f"a mask does not select {count} elements, as its values need")
        flat = x.flatten(dim, dim + mask.dim() - 1)
        return index_put(flat, [None] * dim + [true_places(mask.bool(), count)], values, accumulate).view(x.shape)

    dims, places, position = select(x, indices)
    if places.numel() == 0:
        return x
    # The indexed dimensions are merged where they stand, so a large tensor is not transposed to update a part.
    together = list(range(position, position + len(dims)))
    moved = x.movedim(dims, together)
    before, after = moved.shape[:position], moved.shape[position + len(dims) :]
    shape = [*before, *places.shape, *after]
    part = expand(reshape(convert(values, x.dtype), values.shape[max(values.dim() - len(shape), 0) :]), shape)
    if places.numel() == 1:  # Nothing else is reshaped, or XLA would no longer write in place.
        merged, start = moved.reshape(*before, -1, *after), places.reshape(())
        part = part.reshape(*before, 1, *after)
        part = dynamic_slice(merged, position, start, 1) + part if accumulate else part
        written = update_slice(merged, position, start, part)
    else:
        merged = moved.reshape(math.prod(before), -1, math.prod(after))
        part = part.reshape(len(merged), places.numel(), merged.shape[2])
        rows = torch.arange(len(merged)).unsqueeze(1) * merged.shape[1] + places.reshape(-1)
        # Widening would copy a whole KV cache twice.
        target = Tracer.current().target
        if accumulate or not (x.is_floating_point() and (target.is_xla_accelerator or target.kernels)):
            merged, part = widen(merged), widen(part)
        written = put_rows(merged.flatten(0, 1), rows.reshape(-1), part.flatten(0, 1), accumulate)
    return convert(written, x.dtype).reshape(moved.shape).movedim(together, dims)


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


@rule(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Any, reduce: str, *, include_self: bool = True
) -> Tensor:
    if index.numel() == 0:
        return x
    places, values = scattered(x, dim, index, source)
    flat = widen(x).reshape(-1)
    counts = torch.zeros(len(flat), dtype=torch.int64).scatter_add(0, places, torch.ones_like(places))
    if reduce in ("sum", "mean"):
        result = (flat if include_self else torch.where(counts > 0, 0, flat)).scatter_add(0, places, values)
        if reduce == "mean":
            mode = None if x.is_floating_point() else "floor"
            result = torch.div(result, (counts + int(include_self)).clamp(min=1), rounding_mode=mode)
    else:
        combine = {"prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}[reduce]
        reduced = _reduce_by_place(places, values, len(flat), combine)
        result = torch.where(counts > 0, combine(flat, reduced) if include_self else reduced, flat)
    return convert(result, x.dtype).view(x.shape)


@rule(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_with(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    return scatter_reduce(x, dim, index, source, {"add": "sum", "multiply": "prod"}[reduce])


@rule(aten.index_reduce.default)
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool) -> Tensor:
    if source.dim():
        index = index.view([-1] + [1] * (source.dim() - axis(source, dim) - 1)).expand(source.shape)
    return scatter_reduce(x, dim, index.reshape(source.shape), source, reduce, include_self=include_self)


def _reduce_by_place(places: Tensor, values: Tensor, size: int, combine: Callable[..., Tensor]) -> Tensor:
    """Runtimes scatter only by writing or adding: so sort by place, scan each run, and write the runs' ends."""
    places, order = places.sort(stable=True)

    def within_run(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
        return [later[0], torch.where(earlier[0] == later[0], combine(earlier[1], later[1]), later[1])]

    running = scan([places, take(values, 0, order)], 0, within_run)[1]
    ends = torch.where(places != pad(places, 0, -1, 1, -1), places, size)
    return put_rows(torch.zeros(size + 1, 1, dtype=values.dtype), ends, running.unsqueeze(1), False)[:size, 0]


@rule(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    guard(mask.sum() <= source.numel(), "masked_scatter has fewer values than its mask selects")
    if source.numel() == 0:
        return x
    places = (mask.reshape(-1).cumsum(0) - 1).clamp(0, source.numel() - 1)
    return torch.where(mask, take(source.reshape(-1), 0, places).view(x.shape), x)


@rule(aten.put.default)
def put_flat(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return index_put(x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate).view(x.shape)


@rule(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    scale_gradient: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    include_last_offset: bool,
    padding: int,
) -> tuple[Tensor | None, ...]:
    """The three further results are for the backward pass only."""
    bags, width = len(offsets) - include_last_offset, table.shape[1]
    result = torch.zeros(bags + 1, width, dtype=widen(table).dtype)
    if index.numel():
        guard((offsets[:1] == 0) & (offsets <= len(index)), "the offsets must start at 0, and stay inside the input")
        rows = widen(torch.embedding(table, index))
        rows = rows if weights is None else rows * widen(weights).unsqueeze(1)
        bag = torch.searchsorted(offsets.long(), torch.arange(len(index)), right=True) - 1
        bag, how = torch.where(index == padding, bags, bag), ("sum", "mean", "amax")[mode]
        if how == "amax":  # Eager replaces a bag's first row only by what is greater, so it passes over a later NaN.
            places = torch.arange(len(index))
            firsts = scatter_reduce(
                torch.zeros(bags + 1, dtype=torch.int64), 0, bag, places, "amin", include_self=False
            )
            rows = torch.where(rows.isnan() & (take(firsts, 0, bag) != places).unsqueeze(1), -math.inf, rows)
        result = scatter_reduce(result, 0, bag.unsqueeze(1).expand(-1, width), rows, how, include_self=False)
    return convert(result[:bags], table.dtype), None, None, None


@rule(aten.nonzero_static.default)
def first_nonzeros(x: Tensor, *, size: int, fill_value: int) -> Tensor:
    if x.dim() == 0:
        return torch.empty(size, 0, dtype=torch.int64)
    found, real = true_places(x != 0, size).unsqueeze(1), torch.arange(size).unsqueeze(1) < (x != 0).sum()
    strides = torch.tensor([math.prod(x.shape[dim + 1 :]) for dim in range(x.dim())])
    return torch.where(real, found // strides % torch.tensor(x.shape), fill_value)
