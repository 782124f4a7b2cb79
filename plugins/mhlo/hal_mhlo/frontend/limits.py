"""What a graph of primitives requires of a machine: dtypes, and the size of the largest buffer."""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple

from torch import fx

from hal_mhlo.devices.machine import Machine
from hal_mhlo.lowering.tracing import aten, dtype_name


class Demand(NamedTuple):
    """The dtype and the size of one tensor."""

    dtype: str
    bytes: int

    def unmet(self, machine: Machine) -> str | None:
        """Why the machine cannot hold the tensor, if it cannot."""
        if self.dtype in machine.lacks:
            return f"it needs {self.dtype}, which {machine.name} lacks"
        if machine.largest_buffer is not None and self.bytes > machine.largest_buffer:
            limit = f"{machine.largest_buffer / 2**20:,.0f} MiB"
            return f"it needs a tensor of {self.bytes / 2**20:,.1f} MiB, and {machine.name} binds at most {limit}"
        return None


def demands(graph: fx.Graph) -> list[Demand]:
    """The largest tensor of each dtype."""
    return [Demand(*pair) for pair in dict(sorted(demand for _, demand in _each(graph))).items()]


def refusals(graph: fx.Graph, machine: Machine) -> dict[fx.Node | None, str]:
    """Why the machine cannot run each captured node. The key None is for a tensor that no operator computes."""
    if not machine.lacks and machine.largest_buffer is None:
        return {}
    unmet = {node: why for node, demand in _each(graph) if (why := demand.unmet(machine))}
    return {place: why for node, why in unmet.items() for place in _places(node)}


def _each(graph: fx.Graph) -> Iterator[tuple[fx.Node, Demand]]:
    for node in graph.nodes:
        if (meta := node.meta.get("tensor_meta")) and node.users:
            stored = 1 if node.target is aten.broadcast_to.default and _is_inner(node) else math.prod(meta.shape)
            yield node, Demand(dtype_name(meta.dtype), stored * meta.dtype.itemsize)


def _is_inner(node: fx.Node) -> bool:
    return all(user.op != "output" for user in node.users)


def _places(node: fx.Node) -> set[fx.Node | None]:
    """The captured nodes that make or take a tensor. An argument, or a node that a pass made, has none of its own."""
    found, pending = {node.meta.get("place")} - {None}, list(node.users)
    seen = set(pending)
    while pending:
        user = pending.pop()
        if user.meta.get("place"):
            found.add(user.meta["place"])
        else:
            pending += user.users.keys() - seen
            seen.update(user.users)
    return found or {None}
