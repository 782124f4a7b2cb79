"""Keeping IREE from updating in place what is still needed.

It writes over an argument if a reshape comes between, and reads a tensor in the very kernel that updates it.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, Sequence

import torch
from torch import Tensor

from hal_mhlo.lowering import control
from hal_mhlo.lowering.primitives import narrow, reshape, update_slice, where
from hal_mhlo.lowering.tracing import Value, aten
from hal_mhlo.passes.rewriting import live_nodes, reapply, rewrite, shape_of

_UPDATES = (update_slice, aten.index_put.default)
_OWNED = (*_UPDATES, control.parameter, control.result)
_CONSTANTS = (aten.broadcast_to.default, aten.lift_fresh_copy.default)


def copy_before_updates(results: Sequence[Value]) -> list[Value]:
    """What is updated, or handed to a loop or a branch, is a copy that nothing else reads."""
    readers = Counter(result.node for result in results)
    for node in live_nodes(results):
        listed = node.args[3] if node.target is control.control else ()
        readers.update(operand for operand in node.all_input_nodes if operand not in listed)  # type: ignore[operator]

    def own(node: Any, x: Value) -> Tensor:
        source = node.args[0] if node.target is aten.reshape.default else node
        is_own = source.target in _OWNED and readers[node] == readers[source] == 1
        return x if is_own or source.target in _CONSTANTS else _copy(x)

    def change(node: Any, args: Any) -> Tensor | None:
        if node.target in _UPDATES:
            return reapply(node, [own(node.args[0], args[0]), *args[1:]], shape_of(node))
        if node.target is control.control:
            return reapply(node, [*args[:2], [*map(own, node.args[2], args[2])], *args[3:]], [])
        return None

    return rewrite(results, change)


def _copy(x: Value) -> Tensor:
    """A selection by an argument, which no compiler can see to be always true."""
    always = reshape(narrow(x.tracer.lift(torch.tensor([True, False])), 0, 0, 1), [])
    return where(always, x, torch.zeros((), dtype=x.dtype))
