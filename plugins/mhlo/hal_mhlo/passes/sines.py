"""Keeping XLA's CPU code from computing a sine again in each of its users, such as each layer's rotary embedding."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from torch import Tensor, fx

from hal_mhlo.lowering.primitives import elementwise, sine_barrier
from hal_mhlo.lowering.tracing import Value, aten
from hal_mhlo.passes.rewriting import live_users, rewrite

_LOOKED_AHEAD = 6
"""So many views, casts and scales may lie between a sine and the place where it is shared."""


def compute_sines_once(results: Sequence[Value]) -> list[Value]:
    """XLA takes sines and cosines for cheap, so a shared one gets a barrier."""
    users = live_users(results)

    def change(node: fx.Node, args: Any) -> Tensor | None:
        if node.target not in (aten.sin.default, aten.cos.default) or not _is_shared(node, users):
            return None
        return sine_barrier(elementwise(node.target, args[0]))

    return rewrite(results, change)


def _is_shared(node: Any, users: Mapping[fx.Node, set[Any]]) -> bool:
    for _ in range(_LOOKED_AHEAD):
        if len(users[node]) > 1 or node.target is aten.broadcast_to.default:
            return True
        (node,) = users[node]
        if node is None:
            break
    return False
