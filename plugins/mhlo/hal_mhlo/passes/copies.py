"""Keeping IREE from updating the program's arguments in place, as it does where a reshape comes between."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, fx

from hal_mhlo.lowering import control
from hal_mhlo.lowering.primitives import narrow, overwrite, reshape, source_of, where
from hal_mhlo.lowering.tracing import Value, aten
from hal_mhlo.passes.rewriting import again, rewrite, shape_of

_UPDATES = (overwrite, aten.index_put.default)
_OWNED = (*_UPDATES, control.parameter, control.result, aten.broadcast_to.default, aten.lift_fresh_copy.default)


def copy_before_updates(results: Sequence[Value]) -> list[Value]:
    """What is updated, or handed to a loop or a branch, is the program's own copy."""
    return rewrite(results, _change)


def _change(node: fx.Node, args: Any) -> Tensor | None:
    if node.target in _UPDATES:
        return again(node, [_owned(args[0]), *args[1:]], shape_of(node))
    if node.target is control.control:
        return again(node, [*args[:2], [*map(_owned, args[2])], *args[3:]], [])
    return None


def _owned(x: Value) -> Tensor:
    """The copy is a selection by an argument, which no compiler can see to be always true."""
    source = source_of(x) if x.node.target is aten.reshape.default else x
    if source.node.target in _OWNED:
        return x
    always = reshape(narrow(x.tracer.lift(torch.tensor([True, False])), 0, 0, 1), [])
    return where(always, x, torch.zeros((), dtype=x.dtype))
