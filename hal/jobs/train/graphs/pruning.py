"""The backward for a loss that uses only some of the results."""

from __future__ import annotations

from dataclasses import replace
from typing import Collection

import torch
from torch import fx

from hal.errors import InputError
from hal.graph.editing import apply, descendants, filled
from hal.graph.nodes import (
    example_of,
    is_static_tensor,
)
from hal.jobs.train.graphs.joint import Joint
from hal.jobs.train.graphs.marks import Write

aten = torch.ops.aten


def pruned(joint: Joint, used: Collection[int], complete: Collection[int] = ()) -> Joint:
    """A copy with the grad_outputs of these results alone. Each node has its `meta["original"]`.

    Zeros in the others' place would not do: eager gives no gradient at all to what only they reach, and never
    multiplies them by an infinity. The grad_output of a `complete` result is its whole gradient.
    """
    graph, old = fx.Graph(), joint.module.graph
    present = descendants(old, (node for place, node in joint.grad_outputs.items() if place in used))
    absent = descendants(old, joint.grad_outputs.values()) - present
    copies: dict[fx.Node, fx.Node] = {}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = filled(graph, example_of(node), 0) if is_static_tensor(node) else copied(node)
        return copies[node]

    def copied(node: fx.Node) -> fx.Node:
        new = graph.node_copy(node, copy_of)
        new.meta["original"] = node
        return new

    def whole_gradient(node: fx.Node, place: int) -> fx.Node:
        if place in complete:
            return apply(graph, lambda x: x.to(example_of(node).dtype), copies[joint.grad_outputs[place]])  # type: ignore[no-any-return]
        (operand,) = node.all_input_nodes
        return copies[operand] if _layout(operand) == _layout(node) else copied(node)

    intermediates = {node: place for place, node in joint.intermediates.items() if node not in absent}
    for node in old.nodes:
        if node in intermediates:
            copies[node] = whole_gradient(node, intermediates[node])
        elif node.op != "output" and node not in absent:
            term = _only_term(node, absent)
            copies[node] = copies[term] if term else copied(node)
    writes = {
        place: Write(copies[write.current], copy_of(write.new), ())
        for place, write in joint.writes.items()
        if _happens(write, absent)
    }
    graph.output(())
    return replace(
        joint,
        module=fx.GraphModule(joint.module, graph),
        constants={copies[node]: tensor for node, tensor in joint.constants.items()},
        primals=[copies[node] for node in joint.primals],
        draws={copies[node]: draw for node, draw in joint.draws.items()},
        grad_outputs={place: copies[node] for place, node in joint.grad_outputs.items() if place in used},
        results=[copies[node] for node in joint.results],
        gradients={place: copies[node] for place, node in joint.gradients.items() if node not in absent},
        intermediates={place: copies[node] for node, place in intermediates.items()},
        writes=writes,
    )


def _happens(write: Write, absent: Collection[fx.Node]) -> bool:
    """Eager runs a custom backward, or a hook, only if a gradient reaches it."""
    reached = [any(gradient not in absent for gradient in gradients) for gradients in write.triggers]
    if any(reached) and not all(reached):
        message = "several custom backwards write to one buffer, and this loss reaches only some of them"
        raise InputError(message, code="not-supported", help="give each of them a buffer of its own")
    return any(reached)


def _only_term(node: fx.Node, absent: Collection[fx.Node]) -> fx.Node | None:
    """If the node adds two gradients, of which one is absent: the other."""
    if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return None
    terms = [term for term in node.all_input_nodes if term not in absent]
    return terms[0] if len(terms) == 1 and _layout(terms[0]) == _layout(node) else None


def _layout(node: fx.Node) -> object:
    example = example_of(node)
    return str((example.shape, example.stride(), example.dtype))  # Comparing sizes that depend on values would raise.
