"""Attention as one kernel."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from hal_mhlo.fusing.calls import KernelCall, has_plain_rows, is_selection
from hal_mhlo.kernels.specs import Attention, View
from hal_mhlo.lowering.primitives import emit, update_slice
from hal_mhlo.lowering.tracing import Tracer, Value, aten
from hal_mhlo.passes.layouts import REARRANGEMENTS, Layout
from hal_mhlo.passes.rewriting import CONVERT, rewrite

LEAST_WORK = 2**18
"""With less work than this, compiling a kernel is not worth its time."""
_WIDEST_HEAD = 256
"""A block of results must fit on a thread's stack."""


def suits_kernel(query: Tensor, key: Tensor, value: Tensor, batch: Sequence[int]) -> bool:
    """Whether the kernel takes these operands, which are in their working dtype, and is worth compiling."""
    work = math.prod(batch) * query.shape[-2] * key.shape[-2] * key.shape[-1]
    is_narrow = min(key.shape[-1], value.shape[-1]) > 0 and max(key.shape[-1], value.shape[-1]) <= _WIDEST_HEAD
    is_computed = any(isinstance(x, Value) for x in (query, key, value))
    return (
        bool(Tracer.current().target.kernels)
        and query.dtype == torch.float32
        and is_narrow
        and is_computed
        and work >= LEAST_WORK
    )


def is_cache(keys: Tensor) -> bool:
    """Whether the keys are a KV cache: a tensor into which this call's own keys were written."""
    node: Any = keys.node if isinstance(keys, Value) else None
    while node is not None and (node.target in (*REARRANGEMENTS, CONVERT) or is_selection(node)):
        node = node.args[0]
    return node is not None and node.target in (update_slice, aten.index_put.default)


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, batch: Sequence[int], scale: float, is_causal: bool
) -> Tensor:
    """A node that `fuse_attention` replaces, once the passes before it have settled how its operands lie."""
    shape = [*batch, query.shape[-2], value.shape[-1]]
    return emit(attend, (query, key, value, mask, list(batch), scale, is_causal), shape, query.dtype)


def fuse_attention(results: Sequence[Value]) -> list[Value]:
    """Each `attend` becomes a kernel."""
    return rewrite(results, lambda node, args: _fused(args[:3], *args[3:]) if node.target is attend else None)


def _fused(
    operands: Sequence[Tensor], mask: Tensor | None, batch: Sequence[int], scale: float, is_causal: bool
) -> Tensor:
    """The kernel's result has each token's heads side by side in memory, as the next product wants them."""
    call, (rows, keys, columns) = KernelCall(), (operands[0].shape[-2], *operands[2].shape[-2:])

    def stacked(x: Tensor, *shape: int) -> Tensor:
        return x.expand(*batch, *shape).reshape(-1, *shape)

    is_cached = is_cache(operands[1])
    query = call.view(stacked(operands[0], *operands[0].shape[-2:]), _is_row_major)
    key, value = (call.view(stacked(x, *x.shape[-2:]), _is_row_major, is_cached) for x in operands[1:])
    masking = None if mask is None else call.view(stacked(mask, rows, keys), has_plain_rows)
    shape = [math.prod(batch[:-1]), rows, math.prod(batch[-1:]), columns]
    outer, own_rows, heads, own_columns = Layout.dense(shape).dims
    result = call.result_view(Layout((outer + heads, own_rows, own_columns)))
    spec = Attention(query, key, value, result, masking, scale, is_causal, is_cached)
    return call.emit(spec, shape).transpose(1, 2).reshape(*batch, rows, columns)


def _is_row_major(view: View) -> bool:
    return view.stride(1) is not None and view.stride(2) == 1
