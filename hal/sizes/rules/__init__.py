"""What each operator needs, so that padding in its operands cannot reach the real elements of its result."""

from __future__ import annotations

from torch import fx

from hal.graph.nodes import is_pointwise
from hal.sizes.padder import RULES, Rule
from hal.sizes.rules import layers, reductions, shapes
from hal.sizes.rules.elementwise import elementwise

__all__ = ["layers", "reductions", "rule_for", "shapes"]  # Importing a module registers its rules.


def rule_for(node: fx.Node) -> Rule | None:
    """The node's rule, or None if its operator cannot take padding."""
    name = str(getattr(node.target, "overloadpacket", "")).partition("aten.")[2]
    is_elementwise = name and is_pointwise(node)
    return RULES.get(node.target) or RULES.get(name) or (Rule(elementwise, sized=True) if is_elementwise else None)
