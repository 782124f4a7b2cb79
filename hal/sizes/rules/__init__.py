"""What each operator needs, so that padding in its operands cannot reach the real elements of its result."""

from __future__ import annotations

import torch
from torch import fx

from hal.sizes.padder import Rule
from hal.sizes.rules import indexing, layers, reductions, shapes
from hal.sizes.rules.elementwise import elementwise
from hal.sizes.rules.table import RULES

__all__ = ["indexing", "layers", "reductions", "rule_for", "shapes"]  # Importing a module enters its rules.


def rule_for(node: fx.Node) -> Rule | None:
    """None for an operator that cannot take padding."""
    tags = getattr(node.target, "tags", ())
    name = str(getattr(node.target, "overloadpacket", "")).partition("aten.")[2]
    is_elementwise = name and torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return RULES.get(node.target) or RULES.get(name) or (Rule(elementwise, sized=True) if is_elementwise else None)
