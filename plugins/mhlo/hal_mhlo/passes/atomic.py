"""Carried state that a failed check leaves as it was, though XLA updates it in place."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from torch import Tensor, fx

from hal_mhlo.lowering.primitives import reduce, stored, where
from hal_mhlo.lowering.tracing import Value, aten
from hal_mhlo.passes.rewriting import again, live_users, rewrite, shape_of


def update_atomically(results: Sequence[Value], before: Mapping[fx.Node, Value], flags: Value | None) -> list[Value]:
    """`before` has the argument for each next value. What follows from such a value reads it from memory.

    XLA would otherwise compute Adam's moments again for the weight, and for that copy all three first.
    """
    passed, users = None if flags is None else reduce(aten.amin.default, flags, [0]) > 0, live_users(results)

    def change(node: fx.Node, args: Any) -> Tensor | None:
        if node not in before:
            return None
        value: Tensor = again(node, args, shape_of(node))
        value = value if passed is None or before[node].node not in users else where(passed, value, before[node])
        return stored(value) if len(users[node]) > 1 and results[0].tracer.target.runtime == "xla" else value

    return rewrite(results, change)
