"""Questions about a captured graph's nodes, and naming them for people.

Each node has an *example*: a fake value with its result's shape and dtype.
"""

from __future__ import annotations

import operator
from typing import Any, Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor, fx, nn

from hal._torch.eager import OpOverload, named_arguments, tree_flatten
from hal.errors import Operator, UnsupportedOperatorError
from hal.frontend.frames import source_in

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_RANDOM_LIKE = {"rand_like", "randn_like", "randint_like", "uniform", "normal_functional", "random"}
_RANDOM_LIKE |= {"exponential", "cauchy", "geometric", "log_normal"}
_DROPOUT_SWITCHES = ("dropout_p", "dropout", "train", "training")
_PLACES_SHOWN = 3


def graph_modules(module: nn.Module) -> list[fx.GraphModule]:
    """The module's graph, and the graphs of its branches and loop bodies."""
    return [each for each in module.modules() if isinstance(each, fx.GraphModule)]


def example_of(node: fx.Node) -> Any:
    """The node's example, or None if it has no result."""
    return node.meta.get("val")


def examples_of(node: fx.Node) -> list[Any]:
    """An example for each of the node's results."""
    return [leaf for leaf in tree_flatten(example_of(node))[0] if leaf is not None]


def is_static(example: object) -> bool:
    """Whether the example is a dense tensor of a fixed shape."""
    if not isinstance(example, Tensor) or example.layout != torch.strided:
        return False
    return all(isinstance(size, int) for size in example.shape)


def is_static_tensor(node: fx.Node) -> bool:
    """Whether the node's result is one dense tensor of a fixed shape."""
    return is_static(example_of(node))


def is_number(node: fx.Node) -> bool:
    """Whether the node gives a number that follows from the inputs' sizes."""
    return isinstance(example_of(node), (bool, int, float))


def is_view(node: fx.Node) -> bool:
    """Whether the node's result shares its operand's memory."""
    return bool(getattr(node.target, "is_view", False))


def has_tag(node: fx.Node, tag: torch.Tag) -> bool:
    """Whether the node calls a torch operator that has this tag."""
    return tag in getattr(node.target, "tags", ())


def is_pointwise(node: fx.Node) -> bool:
    """Whether each element of the result follows from that element of the operands alone, with no random numbers."""
    return has_tag(node, torch.Tag.pointwise) and not has_tag(node, torch.Tag.nondeterministic_seeded)


def is_random(node: fx.Node) -> bool:
    """Whether the node draws random numbers."""
    return node.op == "call_function" and draws_numbers(node.target, node.args, dict(node.kwargs))


def draws_numbers(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call of an operator uses PyTorch's random generator. Dropout that is switched off does not."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    named = named_arguments(op, args, kwargs)
    return all(named.get(switch, True) not in (False, 0.0) for switch in _DROPOUT_SWITCHES)


def draws_like(op: Any) -> bool:
    """Whether a random operator reads only the shape, the strides and the dtype of its first operand."""
    return op.overloadpacket.__name__ in _RANDOM_LIKE or op is torch.ops.aten.bernoulli.p


def adds_zero(node: fx.Node) -> bool:
    """Whether the node is `x + 0`."""
    return node.target is torch.ops.aten.add.Tensor and type(node.args[1]) is int and node.args[1] == 0


def takes_default_dtype(node: fx.Node) -> bool:
    """Whether the node makes floats without taking any, so that their dtype may follow torch's default."""
    values = map(example_of, (node, *node.all_input_nodes))
    made, *taken = (isinstance(value, Tensor) and value.is_floating_point() for value in values)
    return node.op == "call_function" and made and not any(taken)


def is_statistic(node: Any, unchanged: Collection[fx.Node] = ()) -> bool:
    """Whether a buffer's new value is a running statistic of a batch norm or an observer, or is one of `unchanged`.

    Those operators declare a write even where they make none.
    """
    while node.target in (operator.getitem, torch.ops.aten._to_copy.default):
        node = node.args[0]
    origin = f"{node.target} {node.meta.get('original_aten')}"
    return node in unchanged or "batch_norm" in origin or "moving_avg_obs" in origin


def computing(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """The nodes that are operators on tensors, rather than bookkeeping."""
    calls = (node for node in nodes if node.op == "call_function" and node.target is not operator.getitem)
    return [node for node in calls if any(isinstance(example, Tensor) for example in examples_of(node))]


def describe(node: fx.Node, reason: str = "") -> Operator:
    """The node's operator, module path and source line."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    # The flat module holds the user's as "model".
    module = paths[-1].partition(".")[2] if paths else ""
    name = str(node.target) if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", node.name)
    if name.startswith("auto_functionalized"):  # Export's wrapper around an operator that writes.
        name = str(node.args[0])
    module, source = node.meta.get("place") or (module, source_in(node.meta.get("stack_trace") or ""))
    return Operator(name, node.name, module, source, reason)


def unsupported(backend: str, reasons: Mapping[fx.Node, str]) -> UnsupportedOperatorError:
    """The error for nodes that a backend cannot compile. `reasons` has each node's reason, which may be empty."""
    operators = {node: describe(node, reason) for node, reason in reasons.items()}
    # A node that merely takes a shape which depends on values is not at fault, and listing it would bury the causes.
    causes = [use for node, use in operators.items() if not any(map(_depends_on_values, node.all_input_nodes))]
    causes = causes or list(operators.values())
    notes = []
    for name in dict.fromkeys(use.name for use in causes):
        by_line: dict[str, list[Operator]] = {}
        for use in (use for use in causes if use.name == name):
            by_line.setdefault(use.source or use.module, []).append(use)
        lines = list(by_line.values())
        notes += [f"{uses[0]}" + f" ({len(uses)} times)" * (len(uses) > 1) for uses in lines[:_PLACES_SHOWN]]
        notes += [f"{name} in {len(lines) - _PLACES_SHOWN} more places"] * (len(lines) > _PLACES_SHOWN)
    if len(causes) < len(operators):
        notes.append(f"{len(operators) - len(causes)} later operators take those results, whose sizes depend on values")
    return UnsupportedOperatorError(
        f"the {backend} backend cannot compile {', '.join(dict.fromkeys(use.name for use in causes))}",
        operators=operators.values(),
        notes=notes,
        help="set fallback=True (--fallback) to run them in PyTorch, or rewrite those lines",
    )


def _depends_on_values(node: fx.Node) -> bool:
    sizes = [size for leaf in examples_of(node) for size in (leaf.shape if isinstance(leaf, Tensor) else [leaf])]
    return any(isinstance(size, SYMBOLIC) for size in sizes)
