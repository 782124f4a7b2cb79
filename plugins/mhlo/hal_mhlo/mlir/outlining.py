"""Cutting the flat graph into functions: `main`, and one for each body of a loop or a branch."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from torch import fx

from hal_mhlo.lowering.control import control, parameter, regions_around
from hal_mhlo.lowering.tracing import aten

# Each body repeats these, since a compiler folds them into their users but would store them to pass them in.
FREE = (aten.lift_fresh_copy.default, aten.broadcast_to.default, aten.reshape.default, aten.permute.default)


class Function(NamedTuple):
    """The nodes that compute `results` from `arguments`, in order."""

    arguments: list[fx.Node]
    nodes: list[fx.Node]
    results: list[fx.Node]


class Control(NamedTuple):
    """Each of the `bodies` takes the parameters, and then the values from outside that are `captured`."""

    kind: str
    operands: list[fx.Node]
    captured: list[fx.Node]
    bodies: list[Function]


def outline(graph: fx.Graph) -> tuple[Function, dict[fx.Node, Control]]:
    """`main`, and what each `control` node runs."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    inside = regions_around(graph.nodes)
    controls: dict[fx.Node, Control] = {}

    def gather(results: Sequence[fx.Node], region: int | None) -> tuple[list[fx.Node], set[fx.Node]]:
        """The region's own nodes that these results need, and what those need from outside."""
        own, needed, pending = set(), set(), list(results)
        while pending:
            node = pending.pop()
            is_own = region is None or region in inside[node] or node.target in FREE
            if node.op == "placeholder" or node.target is parameter or not is_own:
                needed.add(node)
            elif node not in own:
                own.add(node)
                inner = controls.get(node)
                pending += inner.operands + inner.captured if inner else node.all_input_nodes
        return sorted(own, key=order.__getitem__), needed

    for node in graph.nodes:
        if node.target is control:
            kind, region, operands, parameters, bodies = node.args
            parts = [gather(results, region) for results in bodies]
            captured = sorted(set().union(*(needed for _, needed in parts)) - set(parameters), key=order.__getitem__)
            functions = [Function([*parameters, *captured], own, list(body)) for (own, _), body in zip(parts, bodies)]
            controls[node] = Control(kind, list(operands), captured, functions)
    results: Any = graph.output_node().args[0]
    arguments = [node for node in graph.nodes if node.op == "placeholder"]
    return Function(arguments, gather(results, None)[0], list(results)), controls
