"""What the captured graph tells a rule beyond its arguments."""

from __future__ import annotations

from typing import Any

from torch import fx

from hal_mhlo.lowering.tracing import Tracer


def node_of(*operators: Any) -> fx.Node | None:
    """The call that is being lowered; None unless the graph itself makes it, to one of these operators."""
    place = Tracer.current().place
    return place if place is not None and place.target in operators else None


def may_use(op: Any, *positions: int) -> bool:
    """Whether the graph may use any of these results of the call that is being lowered."""
    node = node_of(op)
    return node is None or any(user.args[1] in positions and user.users for user in node.users)
