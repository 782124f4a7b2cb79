"""Telling the user where in their model a graph node comes from."""

from __future__ import annotations

from collections import Counter
from typing import Mapping

from torch import fx

from hal.errors import Operator, UnsupportedOperatorError
from hal.model.frames import source_in

_PLACES_SHOWN = 3


def describe(node: fx.Node, reason: str = "") -> Operator:
    """The node's operator, module path and source line."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    # The flat module holds the user's as "model".
    module = paths[-1].partition(".")[2] if paths else ""
    name = str(node.target) if hasattr(node.target, "_schema") else getattr(node.target, "__name__", node.name)
    module, source = node.meta.get("place") or (module, source_in(node.meta.get("stack_trace") or ""))
    return Operator(name, node.name, module, source, reason)


def unsupported(backend: str, reasons: Mapping[fx.Node, str]) -> UnsupportedOperatorError:
    """The error that lists all of these nodes. A reason may be empty."""
    operators = [describe(node, reason) for node, reason in reasons.items()]
    uses = Counter(operator.name for operator in operators)
    notes = []
    for name, count in uses.items():
        notes += [str(operator) for operator in operators if operator.name == name][:_PLACES_SHOWN]
        if count > _PLACES_SHOWN:
            notes.append(f"{name} in {count - _PLACES_SHOWN} more places")
    return UnsupportedOperatorError(
        f"the {backend} backend cannot compile {', '.join(uses)}",
        operators=operators,
        notes=notes,
        help="set fallback=True (--fallback) to run them in PyTorch, or rewrite those lines",
    )
