"""Operators that address a tensor's storage. Values have no strides, so they come from the captured graph."""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor, fx

from hal_mhlo.lowering.dispatch import complete, rule
from hal_mhlo.lowering.primitives import take
from hal_mhlo.lowering.tracing import Unsupported, aten
from hal_mhlo.rules.captured import node_of

OPERATORS = frozenset({aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default})


def lower(node: fx.Node, values: Mapping[fx.Node, Any]) -> Tensor:
    """Lower one of `OPERATORS` to indexing into the storage."""
    (operand, *rest), _ = complete(node.target, node.args, dict(node.kwargs))
    *source, shape, strides, offset = rest
    base = _base(operand)
    layout, seen = base.meta["val"], operand.meta["val"]
    order = sorted(range(layout.dim()), key=lambda dim: -layout.stride(dim))
    if not layout.permute(order).is_contiguous() or layout.storage_offset() or layout.dtype != seen.dtype:
        raise Unsupported("the storage behind its operand is not dense")
    storage = values[base].permute(order).reshape(-1)
    every = torch.arange(len(storage))
    places = every.as_strided(shape, strides, seen.storage_offset() if offset is None else offset)
    if source:
        storage = storage.index_put((places,), values[source[0]])
        places = every.as_strided(seen.shape, seen.stride(), seen.storage_offset())
    return take(storage, 0, places)


def _base(node: Any) -> fx.Node:
    while node.op == "call_function":
        maker = node if hasattr(node.target, "_schema") else node.args[0]  # An item of a list of views.
        if not getattr(getattr(maker, "target", None), "is_view", False):
            break
        node = maker.args[0]
    base: fx.Node = node
    return base


@rule(aten.resize.default)
def resize(x: Tensor, shape: Sequence[int], *, memory_format: torch.memory_format | None) -> Tensor:
    """Resizing keeps the start of the storage."""
    node: Any = node_of(aten.resize.default)
    if node is None or not (node.args[0].meta["val"].is_contiguous() and node.meta["val"].is_contiguous()):
        raise Unsupported("on a tensor that is not contiguous")
    count = math.prod(shape)  # What eager leaves uninitialized is zero here.
    return torch.nn.functional.pad(x.reshape(-1), (0, count - x.numel())).view(tuple(shape))
