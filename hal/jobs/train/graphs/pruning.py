"""The backward for a loss that uses only some of the results."""

from __future__ import annotations

from dataclasses import replace
from typing import Collection

import torch
from torch import fx

from hal.errors import InputError
from hal.graph.editing import apply, descendants, filled
from hal.graph.nodes import example_of, is_static_tensor
from hal.jobs.train.graphs.joint import Joint
from hal.jobs.train.graphs.marks import Write

aten = torch.ops.aten


def pruned(joint: Joint, used: Collection[int], complete: Collection[int] = ()) -> Joint:
    """A copy of the joint graph that takes grad_outputs only for the `used` results.

    Passing zeros for the other results would differ from eager, which gives no gradient at all to a primal that only
    they reach, and never multiplies their zeros by an infinity. The grad_output of a `complete` result is its total
    gradient, to which nothing is added.
    """
    graph, old = fx.Graph(), joint.module.graph
    present = descendants(old, (node for index, node in joint.grad_outputs.items() if index in used))
    absent = descendants(old, joint.grad_outputs.values()) - present
    copies: dict[fx.Node, fx.Node] = {}

    def copy_of(node: fx.Node) -> fx.Node:
        """Where an operator needs an absent gradient, it gets zeros."""
        if node not in copies:
            is_tensor = is_static_tensor(node)
            copies[node] = filled(graph, example_of(node), 0) if is_tensor else graph.node_copy(node, copy_of)
        return copies[node]

    def total_gradient(node: fx.Node, index: int) -> fx.Node:
        if index in complete:
            return apply(graph, lambda x: x.to(example_of(node).dtype), copies[joint.grad_outputs[index]])  # type: ignore[no-any-return]
        (operand,) = node.all_input_nodes
        return copies[operand] if _layout(operand) == _layout(node) else graph.node_copy(node, copy_of)

    intermediates = {node: index for index, node in joint.intermediates.items() if node not in absent}
    for node in old.nodes:
        if node in intermediates:
            copies[node] = total_gradient(node, intermediates[node])
        elif node.op != "output" and node not in absent:
            term = _only_term(node, absent)
            copies[node] = copies[term] if term else graph.node_copy(node, copy_of)
    writes = {
        index: Write(copies[write.current], copy_of(write.new), ())
        for index, write in joint.writes.items()
        if _happens(write, absent)
    }
    graph.output(())
    return replace(
        joint,
        module=fx.GraphModule(joint.module, graph),
        constants={copies[node]: tensor for node, tensor in joint.constants.items()},
        primals=[copies[node] for node in joint.primals],
        draws={copies[node]: draw for node, draw in joint.draws.items()},
        grad_outputs={index: copies[node] for index, node in joint.grad_outputs.items() if index in used},
        results=[copies[node] for node in joint.results],
        gradients={index: copies[node] for index, node in joint.gradients.items() if node not in absent},
        intermediates={index: copies[node] for node, index in intermediates.items()},
        writes=writes,
        copies=copies,
    )


def _happens(write: Write, absent: Collection[fx.Node]) -> bool:
    """Whether the write happens. Eager runs a custom backward, or a hook, only if a gradient reaches it."""
    reached = [any(gradient not in absent for gradient in gradients) for gradients in write.triggers]
    if any(reached) and not all(reached):
        message = "several custom backwards write to one buffer, and this loss reaches only some of them"
        raise InputError(message, code="not-supported", help="give each of them a buffer of its own")
    return any(reached)


def _only_term(node: fx.Node, absent: Collection[fx.Node]) -> fx.Node | None:
    """If the node adds an absent gradient to a present gradient, the present term."""
    if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return None
    terms = [term for term in node.all_input_nodes if term not in absent]
    return terms[0] if len(terms) == 1 and _layout(terms[0]) == _layout(node) else None


def _layout(node: fx.Node) -> object:
    example = example_of(node)
    return str((example.shape, example.stride(), example.dtype))  # Comparing sizes that depend on values would raise.
