"""Questions about a captured graph's nodes. Each has an *example*: a fake value with its result's shape and dtype."""

from __future__ import annotations

import operator
from typing import Any, Collection, Iterable

import torch
from torch import Tensor, fx, nn

from hal._torch.eager import tree_flatten

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def graph_modules(module: nn.Module) -> list[fx.GraphModule]:
    """The module, and those of its branches and loop bodies."""
    return [each for each in module.modules() if isinstance(each, fx.GraphModule)]


def example_of(node: fx.Node) -> Any:
    """None if the node has no result."""
    return node.meta.get("val")


def examples_of(node: fx.Node) -> list[Any]:
    """One for each of the node's results."""
    return [leaf for leaf in tree_flatten(example_of(node))[0] if leaf is not None]


def is_static(example: object) -> bool:
    """Whether it is a dense tensor of a fixed shape."""
    if not isinstance(example, Tensor) or example.layout != torch.strided:
        return False
    return all(isinstance(size, int) for size in example.shape)


def is_static_tensor(node: fx.Node) -> bool:
    """Whether the node's result is one dense tensor of a fixed shape."""
    return is_static(example_of(node))


def is_view(node: fx.Node) -> bool:
    """Whether the node's result shares its operand's memory."""
    return bool(getattr(node.target, "is_view", False))


def has_tag(node: fx.Node, tag: torch.Tag) -> bool:
    """False for a node that is not one of torch's operators."""
    return tag in getattr(node.target, "tags", ())


def is_pointwise(node: fx.Node) -> bool:
    """Whether each element of the result follows from that element of the operands alone, with no random numbers."""
    return has_tag(node, torch.Tag.pointwise) and not has_tag(node, torch.Tag.nondeterministic_seeded)


def adds_zero(node: fx.Node) -> bool:
    """Whether it is `x + 0`."""
    return node.target is torch.ops.aten.add.Tensor and type(node.args[1]) is int and node.args[1] == 0


def takes_default_dtype(node: fx.Node) -> bool:
    """Whether the node makes floats from no floats, so that their type may follow torch's default."""
    values = map(example_of, (node, *node.all_input_nodes))
    made, *taken = (isinstance(value, Tensor) and value.is_floating_point() for value in values)
    return node.op == "call_function" and made and not any(taken)


def is_statistic(node: Any, unchanged: Collection[fx.Node] = ()) -> bool:
    """Whether it is a new statistic of a batch norm or an observer, which declare writes that they may not make."""
    while node.target in (operator.getitem, torch.ops.aten._to_copy.default):
        node = node.args[0]
    origin = f"{node.target} {node.meta.get('original_aten')}"
    return node in unchanged or "batch_norm" in origin or "moving_avg_obs" in origin


def computing(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """The nodes that are operators on tensors, rather than bookkeeping."""
    calls = (node for node in nodes if node.op == "call_function" and node.target is not operator.getitem)
    return [node for node in calls if any(isinstance(example, Tensor) for example in examples_of(node))]
