"""Naming a node for people: its operator, and where in the user's model it comes from."""

from __future__ import annotations

from typing import Mapping

from torch import Tensor, fx

from hal._torch.eager import OpOverload
from hal.errors import Operator, UnsupportedOperatorError
from hal.frontend.frames import source_in
from hal.graph.nodes import SYMBOLIC, examples_of

_PLACES_SHOWN = 3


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
