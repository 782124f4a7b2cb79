"""The operators that stand for a repeated layer while a model is traced, and their replacement by copies of it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from hal.graph.nodes import graph_modules

_LIBRARY = torch.library.Library("hal", "FRAGMENT")
_LIBRARY.define("mark(Tensor after) -> Tensor")
_LIBRARY.define(
    "repeat(Tensor end, Tensor[] given, Tensor[] results, Tensor[] instead, str template, str layer) -> Tensor[]"
)

mark = torch.ops.hal.mark.default
"""Two marks enclose a template's nodes. The second mark takes the first as its argument."""
repeat = torch.ops.hal.repeat.default
"""The `results` of the template that has this `end`, with other tensors `instead` of those that it was `given`."""


def _like_results(end: Tensor, given: Any, results: list[Tensor], *rest: Any) -> list[Tensor]:
    return [result.new_empty_strided(result.shape, result.stride()) for result in results]


torch.library.register_fake(mark, lambda after: after.new_empty(0, dtype=torch.bool), lib=_LIBRARY)
torch.library.register_fake(repeat, _like_results, lib=_LIBRARY)


class Diverged(Exception):
    """A layer cannot be a copy of its template, so every layer must be traced."""


def unroll(module: fx.GraphModule) -> None:
    """Replace each `repeat` by a copy of its template's nodes, and remove the marks."""
    graph = module.graph
    for node in sorted(graph.find_nodes(op="call_function", target=repeat)):
        _copy_template(graph, node)
    for node in sorted(graph.find_nodes(op="call_function", target=mark), reverse=True):
        graph.erase_node(node)
    if any(node.target in (mark, repeat) for part in graph_modules(module) for node in part.graph.nodes):
        raise Diverged("a repeated layer is inside a branch or a loop")


def _copy_template(graph: fx.Graph, site: fx.Node) -> None:
    arguments: Any = site.args
    end, given, results, instead, template, layer = arguments
    copies = dict(zip(given, instead))
    if list(map(copies.get, given)) != list(instead):
        raise Diverged(f"{layer} takes two tensors where {template} takes one")

    def copy_of(node: fx.Node) -> fx.Node:
        """The node's copy; or the node itself for a constant or a size, which all layers share."""
        if node not in copies and node.op == "call_function" and isinstance(node.meta.get("val"), Tensor):
            raise Diverged(f"{template} uses a tensor that was not seen")
        found: fx.Node = copies.get(node, node)
        return found

    node = end.args[0].next
    with graph.inserting_before(site):
        while node is not end:
            if node.meta.get("unbacked_bindings"):
                raise Diverged(f"{template} has sizes that depend on values")
            if node not in copies:
                copies[node] = graph.node_copy(node, copy_of)
                copies[node].meta["nn_module_stack"] = _moved(node.meta.get("nn_module_stack", {}), template, layer)
            node = node.next
    for user in list(site.users):
        user.replace_all_uses_with(copy_of(results[user.args[1]]))
        graph.erase_node(user)
    graph.erase_node(site)


def _moved(stack: dict[str, tuple[str, Any]], old: str, new: str) -> dict[str, tuple[str, Any]]:
    """A node's module stack, with the paths under the template `old` moved under the layer `new`."""

    def moved(path: str) -> str:
        return new + path[len(old) :] if f"{path}.".startswith(f"{old}.") else path

    return {key: (moved(path), cls) for key, (path, cls) in stack.items()}
