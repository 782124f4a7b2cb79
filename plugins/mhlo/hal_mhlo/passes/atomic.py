"""Keeping the old carried state when a check fails, although XLA updates the state in place."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from torch import Tensor, fx

from hal_mhlo.lowering.primitives import barrier, reduce, where
from hal_mhlo.lowering.tracing import Value, aten
from hal_mhlo.passes.rewriting import live_users, reapply, rewrite, shape_of


def update_atomically(results: Sequence[Value], before: Mapping[fx.Node, Value], flags: Value | None) -> list[Value]:
    """Keep the old state unless all `flags` are set. `before` has the old value for each node that is a new one.

    A new value that others use goes through a barrier. XLA would otherwise compute Adam's moments again for the
    weight, and for that copy all three first.
    """
    passed, users = None if flags is None else reduce(aten.amin.default, flags, [0]) > 0, live_users(results)

    def change(node: fx.Node, args: Any) -> Tensor | None:
        if node not in before:
            return None
        value: Tensor = reapply(node, args, shape_of(node))
        value = value if passed is None or before[node].node not in users else where(passed, value, before[node])
        return barrier(value) if len(users[node]) > 1 and results[0].tracer.target.runtime == "xla" else value

    return rewrite(results, change)
