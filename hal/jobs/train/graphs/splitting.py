"""A joint graph as two programs: a forward that also returns what is saved, and a backward that takes it."""

from __future__ import annotations

import operator
from functools import cached_property
from typing import NamedTuple, Sequence

import torch
from torch import fx

from hal.frontend.tensors import memory_order
from hal.graph.editing import add_argument, ancestors, descendants, in_memory_order, permuted
from hal.graph.graph import Graph
from hal.graph.nodes import (
    example_of,
    has_tag,
    is_static_tensor,
    is_view,
)
from hal.jobs.train.graphs.joint import Joint, as_graph, assertions
from hal.jobs.train.graphs.noise import is_random
from hal.jobs.train.graphs.pruning import pruned


class Wanted(NamedTuple):
    """Which backward to run."""

    used: tuple[int, ...]
    """The places of the results that have a grad_output."""
    complete: tuple[int, ...] = ()
    """Those of them whose grad_output already includes the gradient from later results."""
    of_intermediates: bool = False
    """Whether it gives the gradients of the other intermediate results, and not those of the primals."""


class Backward(NamedTuple):
    """It takes some of the saved tensors, the grad_outputs that it was made for, and the current values of all
    the primals that the joint graph writes.
    """

    graph: Graph
    saved: Sequence[int]
    gradients: dict[int, int]
    """For the place of a primal or an intermediate, that of its gradient among the results. Two may have the same."""
    writes: dict[int, int]
    """For a primal's place, that of its new value among the results."""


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

    @cached_property
    def reached(self) -> dict[int, set[int]]:
        """For each result that has a gradient, the primals that its gradient reaches. Both are given by place."""
        joint, found = self.joint, {}
        for result, grad_output in joint.grad_outputs.items():
            nodes = descendants(joint.module.graph, [grad_output])
            found[result] = {place for place, gradient in joint.gradients.items() if gradient in nodes}
        return found

    def forward(self, names: Sequence[str]) -> Graph:
        """The forward's graph. `names` are those of all primals."""
        joint, copies = _copy(self.joint, Wanted(()))
        graph = joint.module.graph
        with graph.inserting_before(graph.output_node()):
            values = [permuted(graph, copies[node], memory_order(example_of(node))) for node in self.values]
        labels = [*(names[place] for place in self.primals), *["noise"] * len(joint.draws)]
        arguments = [copies[node] for node in self._arguments]
        return as_graph(joint, arguments, labels, [*joint.results, *values], assertions(joint))

    def backward(self, wanted: Wanted) -> Backward:
        """The backward's graph, which takes the grad_outputs in the order of their places."""
        joint, copies = _copy(self.joint, wanted)
        graph, saved = joint.module.graph, [copies[self._arguments[place]] for place in self.kept]
        replaced = {}
        for node in (copies[node] for node in self.values):
            with graph.inserting_before(node):
                saved.append(add_argument(graph, "saved", in_memory_order(example_of(node))))
                replaced[node] = permuted(graph, saved[-1], memory_order(example_of(node)), back=True)
            node.replace_all_uses_with(replaced[node])
        if wanted.of_intermediates:
            gradients = {place: node for place, node in joint.intermediates.items() if place not in wanted.used}
        else:
            gradients = {place: joint.gradients[place] for place in joint.in_order_of_gradients()}
        writes = {} if wanted.of_intermediates else joint.writes
        gradients = {place: replaced.get(node, node) for place, node in gradients.items()}
        written = {place: replaced.get(write.new, write.new) for place, write in writes.items()}
        results = list(dict.fromkeys([*gradients.values(), *written.values()]))
        needed = ancestors(results)
        taken = [place for place, node in enumerate(saved) if node in needed]
        current = [copies[write.current] for write in self.joint.writes.values()]
        arguments = [*(saved[place] for place in taken), *joint.grad_outputs.values(), *current]
        labels = [*["saved"] * len(taken), *["grad_output"] * len(joint.grad_outputs), *["current"] * len(current)]
        places = {node: place for place, node in enumerate(results)}
        return Backward(
            as_graph(joint, arguments, labels, results, ()),
            taken,
            {place: places[node] for place, node in gradients.items()},
            {place: places[node] for place, node in written.items()},
        )


def _copy(joint: Joint, wanted: Wanted) -> tuple[Joint, dict[fx.Node, fx.Node]]:
    copy = pruned(joint, wanted.used, wanted.complete)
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
    needed = ancestors(joint.outputs_of_backward(), stop=saveable.__contains__)
    at_hand = set(needed)
    for node in (node for node in graph.nodes if node in forward):
        is_cheap = node not in saveable or has_tag(node, torch.Tag.pointwise)
        if is_cheap and node.op == "call_function" and not is_random(node) and at_hand.issuperset(node.all_input_nodes):
            at_hand.add(node)
            saveable.discard(node)
    needed = ancestors(joint.outputs_of_backward(), stop=saveable.__contains__)
    return needed, needed & saveable


def _operator_of(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0] if node.target is operator.getitem else node
