"""Tensors with one size that depends on values, as `x[mask]` has. They are computed at the largest size possible.

Only the operators in this package take one, since any other might let the padding into its result.
"""

from __future__ import annotations

from typing import Any, Sequence

from torch.utils._pytree import tree_leaves

from hal_mhlo.lowering.dispatch import complete
from hal_mhlo.lowering.tracing import Unsupported, aten, is_constant
from hal_mhlo.rules.bounded import across, selecting  # noqa: F401
from hal_mhlo.rules.bounded.along import by_position
from hal_mhlo.rules.bounded.tensors import RULES, among, open_dims


def is_needed(op: Any, args: Sequence[Any], kwargs: dict[str, Any], expected: Any) -> bool:
    """Whether a call takes or gives such a tensor, or might: a slice's length may follow from its bounds."""
    sliced_by_value = op is aten.slice.Tensor and not is_constant(args[1:])
    return sliced_by_value or bool(among((args, kwargs))) or any(map(open_dims, tree_leaves(expected)))


def lower(op: Any, args: Sequence[Any], kwargs: dict[str, Any], expected: Any) -> Any:
    """Lower a call for which `is_needed` holds."""
    result = NotImplemented
    if hasattr(op, "_schema") and all(len(open_dims(like)) < 2 for like in tree_leaves(expected)):
        positional, keywords = complete(op, args, kwargs)
        if op in RULES:
            result = RULES[op](expected, *positional, **keywords)
        if result is NotImplemented and among(args):
            result = by_position(op, positional, keywords, expected)
    if result is NotImplemented:
        raise Unsupported("on a size that depends on values" if among(args) else "its shape depends on values")
    return result
