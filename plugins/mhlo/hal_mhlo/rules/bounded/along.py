"""Operators that are elementwise along the data-dependent dimension, and so may compute on the padding too."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from hal_mhlo.lowering.tracing import Tracer
from hal_mhlo.rules.bounded.tensors import Bounded, among, open_dims
from hal_mhlo.rules.promotion import axes

SAFE_DIVISOR, SAFE_INDEX = 1, 0
"""Values for the padding, which must pass the operator's checks."""

_UNTAGGED_POINTWISE = {"floor_divide", "fill", "copy", "where", "hardswish", "gelu", "_prelu_kernel"}
_MIX_NOTHING = {"alias", "_to_copy", "detach", "full_like", "zeros_like", "embedding"}
_MIX_NOTHING |= {"permute", "t", "transpose", "unsqueeze", "cumsum"}  # A running sum meets the padding last.
_MIX_NAMED_DIMS = (
    {"all", "amax", "amin", "any", "argmax", "argmin", "linalg_vector_norm", "max", "mean", "min", "prod", "sum"}
    | {"_softmax", "_log_softmax", "sort", "topk", "var", "var_mean"}
    | {"cat", "gather", "index_select", "select", "slice", "split_with_sizes", "unbind"}
)


def by_position(op: Any, args: list[Any], kwargs: dict[str, Any], expected: Any) -> Any:
    """The operator on the padded tensors, if it is one of these."""
    name = op.overloadpacket.__name__ if op.namespace == "aten" else ""
    if torch.Tag.pointwise in op.tags or name in _UNTAGGED_POINTWISE:
        if open_dims(expected):
            return on_padded(op, args, kwargs, expected, SAFE_DIVISOR)
        args = tree_map_only(Bounded, lambda x: x.exactly(expected.shape[x.dim - x.padded.dim()]), args)
        return Tracer.current().apply(op, args, kwargs)  # Another operand has a fixed size there.
    # The other arguments must be ordinary tensors, as a layer's weights are.
    subjects = among({"embedding": args[1:2], "gather": args}.get(name, args[0]))
    if len(subjects) != len(among((args, kwargs))):
        return NotImplemented
    named = dict(zip((argument.name for argument in op._schema.arguments), args))
    if any(x.dim in _mixed_dims(name, x.padded, named) for x in subjects):
        return NotImplemented
    return on_padded(op, args, kwargs, expected, SAFE_INDEX)


def _mixed_dims(name: str, x: Tensor, arguments: dict[str, Any]) -> Iterable[int]:
    """The dimensions that the operator mixes: all dimensions, for an operator that is not known here."""
    if name in _MIX_NOTHING:
        return []
    if name in _MIX_NAMED_DIMS:
        return axes(x, arguments.get("dim"))
    if name in ("linear", "mm"):
        return [x.dim() - 1]
    if name == "native_layer_norm":
        return range(x.dim() - len(arguments["normalized_shape"]), x.dim())
    return range(x.dim())


def on_padded(op: Any, args: Sequence[Any], kwargs: dict[str, Any], expected: Any, filler: int) -> Any:
    """Each result has the size that the operands share."""
    operands, likes = among((args, kwargs)), tree_leaves(expected)
    if not all(map(open_dims, likes)):
        return NotImplemented
    first, bound = operands[0], min(operand.bound for operand in operands)
    args, kwargs = tree_map_only(Bounded, lambda x: x.fitted(first.size, bound).filled(filler), (args, kwargs))
    results = tree_leaves(Tracer.current().apply(op, args, kwargs))
    bounded = [replace(first, padded=result, dim=open_dims(like)[0]) for result, like in zip(results, likes)]
    return bounded[0] if isinstance(expected, Tensor) else bounded
