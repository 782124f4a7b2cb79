"""A joint graph as two programs: a forward that also returns what is saved, and a backward that takes it."""

from __future__ import annotations

import operator
from typing import Collection, NamedTuple, Sequence

import torch
from torch import fx

from hal.graph.gradients.editing import add_argument, ancestors, descendants, in_memory_order, permuted
from hal.graph.gradients.joint import Joint
from hal.graph.gradients.noise import is_random
from hal.graph.gradients.programs import as_graph, assertions
from hal.graph.gradients.pruning import pruned
from hal.graph.graph import Graph
from hal.graph.nodes import (
    example_of,
    has_tag,
    is_static_tensor,
    is_view,
)
from hal.model.tensors import memory_order


class Backward(NamedTuple):
    """It takes some of the saved tensors, and then the cotangents that it was made for."""

    graph: Graph
    saved: Sequence[int]
    gradients: dict[int, int]
    """For a primal's place, that of its gradient among the results. Two may have the same."""


class Split:
    """The forward takes the `primals` and then the draws. It gives the results, and then the intermediate values.

    What is saved are its arguments at the places `kept`, and then those values.
    """

    def __init__(self, joint: Joint) -> None:
        self.joint = joint
        graph = joint.module.graph
        forward = ancestors([*joint.results, *assertions(joint, forward_only=True)])
        needed, saved = _needed(joint, forward)
        self.primals = [place for place, node in enumerate(joint.primals) if node in forward or node in needed]
        self._arguments = [*(joint.primals[place] for place in self.primals), *joint.draws]
        self.kept = [place for place, node in enumerate(self._arguments) if node in needed]
        self.values = [node for node in graph.nodes if node in saved]

    def forward(self, names: Sequence[str]) -> Graph:
        """The forward's graph. `names` are those of all primals."""
        joint, copies = _copy(self.joint, ())
        graph = joint.module.graph
        with graph.inserting_before(graph.output_node()):
            values = [permuted(graph, copies[node], memory_order(example_of(node))) for node in self.values]
        labels = [*(names[place] for place in self.primals), *["noise"] * len(joint.draws)]
        arguments = [copies[node] for node in self._arguments]
        return as_graph(joint, arguments, labels, [*joint.results, *values], assertions(joint))

    def backward(self, used: Collection[int]) -> Backward:
        """The backward for a loss that uses the results at these places. It takes their cotangents in that order."""
        joint, copies = _copy(self.joint, used)
        graph, saved = joint.module.graph, [copies[self._arguments[place]] for place in self.kept]
        replaced = {}
        for node in (copies[node] for node in self.values):
            with graph.inserting_before(node):
                saved.append(add_argument(graph, "saved", in_memory_order(example_of(node))))
                replaced[node] = permuted(graph, saved[-1], memory_order(example_of(node)), back=True)
            node.replace_all_uses_with(replaced[node])
        gradients = {
            place: replaced.get(joint.gradients[place], joint.gradients[place])
            for place in joint.in_order_of_gradients()
        }
        results = list(dict.fromkeys(gradients.values()))
        needed = ancestors(results)
        taken = [place for place, node in enumerate(saved) if node in needed]
        arguments = [*(saved[place] for place in taken), *joint.cotangents.values()]
        labels = [*["saved"] * len(taken), *["cotangent"] * len(joint.cotangents)]
        places = {node: place for place, node in enumerate(results)}
        return Backward(
            as_graph(joint, arguments, labels, results, ()),
            taken,
            {place: places[node] for place, node in gradients.items()},
        )


def _copy(joint: Joint, used: Collection[int]) -> tuple[Joint, dict[fx.Node, fx.Node]]:
    copy = pruned(joint, used)
    return copy, {node.meta.get("original", node): node for node in copy.module.graph.nodes}


def _needed(joint: Joint, forward: set[fx.Node]) -> tuple[set[fx.Node], set[fx.Node]]:
    """All nodes that the backward needs, and those of them that are saved.

    These are recomputed, and not saved: views, constants, what has no fixed shape, and a pointwise result whose
    operands the backward has anyway.
    """
    graph = joint.module.graph
    varying = descendants(graph, [*joint.primals, *joint.draws, *filter(is_random, graph.nodes)])
    computed = [node for node in varying if node.op == "call_function" and _operator_of(node) in forward]
    saveable = {node for node in computed if is_static_tensor(node) and not is_view(_operator_of(node))}
    needed = ancestors(joint.gradients.values(), stop=saveable.__contains__)
    at_hand = set(needed)
    for node in (node for node in graph.nodes if node in forward):
        is_cheap = node not in saveable or has_tag(node, torch.Tag.pointwise)
        if is_cheap and node.op == "call_function" and not is_random(node) and at_hand.issuperset(node.all_input_nodes):
            at_hand.add(node)
            saveable.discard(node)
    needed = ancestors(joint.gradients.values(), stop=saveable.__contains__)
    return needed, needed & saveable


def _operator_of(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0] if node.target is operator.getitem else node
