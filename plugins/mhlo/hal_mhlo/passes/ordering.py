"""Keeping XLA from regrouping arithmetic.

XLA rewrites (x * a) * b as x * (a * b), (x / y) / z as x / (y * z), sqrt(x * x) as |x| and the like, with no option
against it. Those overflow, underflow and cancel where eager does not, and the other way round.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor, fx

from hal_mhlo.lowering.tracing import Value, aten, operator_name
from hal_mhlo.passes.rewriting import reapply, rewrite, shape_of

_ALWAYS = {"div": {"div", "sqrt", "pow"}, "sqrt": {"mul"}, "pow": {"pow"}}
"""For each operator, the operators among its operands that XLA merges with it."""
_WITH_NUMBERS = {"add": {"add", "sub"}, "sub": {"add", "sub"}, "mul": {"mul", "div"}, "div": {"mul"}}
"""As `_ALWAYS`, for where both operators also have a scalar operand."""


def keep_order(results: Sequence[Value]) -> list[Value]:
    """Put a selection that changes no value between two operators that XLA would merge."""

    def change(node: fx.Node, args: Any) -> Tensor | None:
        merged = [isinstance(operand, fx.Node) and _would_merge(node, operand) for operand in node.args]
        if not any(merged) or not args[0].is_floating_point():
            return None
        hidden = [torch.where(x.isnan(), math.nan, x) if hides else x for x, hides in zip(args, merged)]
        return reapply(node, hidden, shape_of(node))

    return rewrite(results, change)


def _would_merge(outer: fx.Node, inner: fx.Node) -> bool:
    name, inner_name = operator_name(outer), operator_name(inner)
    if inner_name in _WITH_NUMBERS.get(name, ()):
        return _takes_a_number(outer) and _takes_a_number(inner)
    return inner_name in _ALWAYS.get(name, ())


def _takes_a_number(node: fx.Node) -> bool:
    sources = (each.args[0] if each.target is aten.broadcast_to.default else each for each in node.all_input_nodes)
    return any(math.prod(shape_of(source)) == 1 for source in sources)
