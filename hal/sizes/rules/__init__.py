"""What each operator needs, so that padding in its operands cannot reach the real elements of its result."""

from __future__ import annotations

import torch
from torch import fx

from hal.sizes.padder import Rule
from hal.sizes.rules import indexing, layers, reductions, shapes
from hal.sizes.rules.elementwise import elementwise
from hal.sizes.rules.table import RULES

__all__ = ["indexing", "layers", "reductions", "rule_for", "shapes"]


def rule_for(node: fx.Node) -> Rule | None:
    """None for an operator that cannot take padding."""
    tags = getattr(node.target, "tags", ())
    if torch.Tag.nondeterministic_seeded in tags and "attention" not in str(node.target):
        return None
    name = str(getattr(node.target, "overloadpacket", "")).partition("aten.")[2]
    by_tag = Rule(elementwise, sized=True) if torch.Tag.pointwise in tags and name else None
    return RULES.get(node.target) or RULES.get(name) or by_tag
