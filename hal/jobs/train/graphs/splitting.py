"""A joint graph as two programs: a forward that also returns the saved tensors, and a backward that takes them."""

from __future__ import annotations

import operator
from functools import cached_property
from typing import NamedTuple, Sequence

import torch
from torch import fx

from hal.frontend.tensors import memory_order
from hal.graph.editing import add_argument, ancestors, descendants, in_memory_order, permuted
from hal.graph.graph import Graph
from hal.graph.nodes import example_of, has_tag, is_random, is_static_tensor, is_view
from hal.jobs.train.graphs.joint import Joint, as_graph, assertions
from hal.jobs.train.graphs.pruning import pruned


class Wanted(NamedTuple):
    """Which backward to run."""

    used: tuple[int, ...]
    """The indices of the results that have a grad_output."""
    complete: tuple[int, ...] = ()
    """The used results whose grad_output already includes the gradient from later results."""
    of_intermediates: bool = False
    """Whether to compute the gradients of the unused intermediate results, instead of the primals' gradients."""


class Backward(NamedTuple):
    """The graph takes the `saved` tensors, the grad_outputs, and the current value of each written primal."""

    graph: Graph
    saved: Sequence[int]
    """The indices of the saved tensors that this backward needs."""
    gradients: dict[int, int]
    """From the index of a primal or an intermediate result to that of its gradient among the graph's results."""
    writes: dict[int, int]
    """From the index of a written primal to that of its new value among the graph's results."""


class Split:
    """Divides a joint graph between the forward and the backward.

    The forward takes the primals at the indices `primals`, and then the random draws. It gives the model's results,
    and then the activations in `values`. The saved tensors are its arguments at the indices `kept`, and then `values`.
    """

    def __init__(self, joint: Joint) -> None:
        self.joint = joint
        graph = joint.module.graph
        forward = ancestors([*joint.results, *assertions(joint, forward_only=True)])
        needed, saved = _needed_by_backward(joint, forward)
        self.primals = [index for index, node in enumerate(joint.primals) if node in forward or node in needed]
        self._arguments = [*(joint.primals[index] for index in self.primals), *joint.draws]
        self.kept = [index for index, node in enumerate(self._arguments) if node in needed]
        self.values = [node for node in graph.nodes if node in saved]

    @cached_property
    def reached(self) -> dict[int, set[int]]:
        """For each result that has a gradient, the primals that its gradient reaches. Both are given by index."""
        joint, found = self.joint, {}
        for result, grad_output in joint.grad_outputs.items():
            nodes = descendants(joint.module.graph, [grad_output])
            found[result] = {index for index, gradient in joint.gradients.items() if gradient in nodes}
        return found

    def forward(self, names: Sequence[str]) -> Graph:
        """The forward's graph. `names` has the name of every primal."""
        joint = pruned(self.joint, used=())
        graph, copies = joint.module.graph, joint.copies
        with graph.inserting_before(graph.output_node()):
            values = [permuted(graph, copies[node], memory_order(example_of(node))) for node in self.values]
        labels = [*(names[index] for index in self.primals), *["noise"] * len(joint.draws)]
        arguments = [copies[node] for node in self._arguments]
        return as_graph(joint, arguments, labels, [*joint.results, *values], assertions(joint))

    def backward(self, wanted: Wanted) -> Backward:
        """The backward's graph, which takes the grad_outputs in the order of their indices."""
        joint = pruned(self.joint, wanted.used, wanted.complete)
        graph, copies = joint.module.graph, joint.copies
        saved = [copies[self._arguments[index]] for index in self.kept]
        replaced = {}
        for node in (copies[node] for node in self.values):
            with graph.inserting_before(node):
                saved.append(add_argument(graph, "saved", in_memory_order(example_of(node))))
                replaced[node] = permuted(graph, saved[-1], memory_order(example_of(node)), back=True)
            node.replace_all_uses_with(replaced[node])
        if wanted.of_intermediates:
            gradients = {index: node for index, node in joint.intermediates.items() if index not in wanted.used}
        else:
            gradients = {index: joint.gradients[index] for index in joint.in_order_of_gradients()}
        writes = {} if wanted.of_intermediates else joint.writes
        gradients = {index: replaced.get(node, node) for index, node in gradients.items()}
        written = {index: replaced.get(write.new, write.new) for index, write in writes.items()}
        results = list(dict.fromkeys([*gradients.values(), *written.values()]))
        needed = ancestors(results)
        taken = [index for index, node in enumerate(saved) if node in needed]
        current = [copies[write.current] for write in self.joint.writes.values()]
        arguments = [*(saved[index] for index in taken), *joint.grad_outputs.values(), *current]
        labels = [*["saved"] * len(taken), *["grad_output"] * len(joint.grad_outputs), *["current"] * len(current)]
        indices = {node: index for index, node in enumerate(results)}
        return Backward(
            as_graph(joint, arguments, labels, results, ()),
            taken,
            {index: indices[node] for index, node in gradients.items()},
            {index: indices[node] for index, node in written.items()},
        )


def _needed_by_backward(joint: Joint, forward: set[fx.Node]) -> tuple[set[fx.Node], set[fx.Node]]:
    """All nodes that any backward needs, and the subset that the forward saves.

    The backward recomputes the rest: views, constants, values with no fixed shape, and pointwise results whose
    operands it has anyway.
    """
    graph = joint.module.graph
    outputs = [*joint.gradients.values(), *joint.intermediates.values(), *(each.new for each in joint.writes.values())]
    varying = descendants(graph, [*joint.primals, *joint.draws, *filter(is_random, graph.nodes)])
    computed = [node for node in varying if node.op == "call_function" and _operator_of(node) in forward]
    saveable = {node for node in computed if is_static_tensor(node) and not is_view(_operator_of(node))}
    available = ancestors(outputs, stop=saveable.__contains__)
    for node in (node for node in graph.nodes if node in forward and node.op == "call_function"):
        is_cheap = node not in saveable or has_tag(node, torch.Tag.pointwise)
        if is_cheap and not is_random(node) and available.issuperset(node.all_input_nodes):
            available.add(node)
            saveable.discard(node)
    needed = ancestors(outputs, stop=saveable.__contains__)
    return needed, needed & saveable


def _operator_of(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0] if node.target is operator.getitem else node
