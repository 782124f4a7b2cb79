"""The backward for a loss that uses only some of the results."""

from __future__ import annotations

from typing import Collection

import torch
from torch import fx

from hal.graph.gradients.editing import descendants, filled
from hal.graph.gradients.joint import Joint
from hal.graph.nodes import (
    example_of,
    is_static_tensor,
)

aten = torch.ops.aten


def pruned(joint: Joint, used: Collection[int]) -> Joint:
    """A copy with the cotangents of these results alone. Each node has its `meta["original"]`.

    Zeros in the others' place would not do: eager gives no gradient at all to what only they reach, and never
    multiplies them by an infinity.
    """
    graph, old = fx.Graph(), joint.module.graph
    present = descendants(old, (node for place, node in joint.cotangents.items() if place in used))
    absent = descendants(old, joint.cotangents.values()) - present
    copies: dict[fx.Node, fx.Node] = {}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = filled(graph, example_of(node), 0) if is_static_tensor(node) else copied(node)
        return copies[node]

    def copied(node: fx.Node) -> fx.Node:
        new = graph.node_copy(node, copy_of)
        new.meta["original"] = node
        return new

    for node in old.nodes:
        if node.op != "output" and node not in absent:
            term = _only_term(node, absent)
            copies[node] = copies[term] if term else copied(node)
    graph.output(())
    return Joint(
        fx.GraphModule(joint.module, graph),
        {copies[node]: tensor for node, tensor in joint.constants.items()},
        [copies[node] for node in joint.primals],
        {copies[node]: draw for node, draw in joint.draws.items()},
        {place: copies[node] for place, node in joint.cotangents.items() if place in used},
        [copies[node] for node in joint.results],
        {place: copies[node] for place, node in joint.gradients.items() if node not in absent},
    )


def _only_term(node: fx.Node, absent: Collection[fx.Node]) -> fx.Node | None:
    """If the node adds two gradients, of which one is absent: the other."""
    if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return None
    terms = [term for term in node.all_input_nodes if term not in absent]
    return terms[0] if len(terms) == 1 and _layout(terms[0]) == _layout(node) else None


def _layout(node: fx.Node) -> object:
    example = example_of(node)
    return str((example.shape, example.stride(), example.dtype))  # Comparing sizes that depend on values would raise.
