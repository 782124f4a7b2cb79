"""Operators that address a tensor's storage. Values have no strides, so they come from the captured graph."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor, fx

from hal_mhlo.lowering.dispatch import complete
from hal_mhlo.lowering.primitives import take
from hal_mhlo.lowering.tracing import Unsupported, aten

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
