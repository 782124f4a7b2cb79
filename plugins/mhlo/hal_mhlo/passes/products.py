"""Laying out the products that are left to XLA, as its CPU code runs them fastest."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from torch import Tensor, fx

from hal_mhlo.lowering.preparing import is_fixed, prepared
from hal_mhlo.lowering.primitives import convert, elementwise, permute, reduce, reshape, source_of
from hal_mhlo.lowering.tracing import Value, aten
from hal_mhlo.passes.rewriting import is_widened, reapply, rewrite, shape_of

_FEW_ROWS = 64


def orient_products(results: Sequence[Value]) -> list[Value]:
    """XLA packs a product's right operand in every call. So with few rows, the weights become the left operand."""
    return rewrite(results, _orient)


def _orient(node: fx.Node, args: Any) -> Tensor | None:
    if node.target is not aten.mm.default or not is_fixed(args[1]):
        return None
    x, (rows, columns) = args[0], shape_of(node)
    if rows > _FEW_ROWS:
        return reapply(node, [x, _transposed(_transposed(args[1], prepared))], [rows, columns])
    weights = _transposed(args[1], prepared)
    if rows == 1 and is_widened(x):  # XLA has no bfloat16 product for one row, and would widen the weights first.
        return reshape(reduce(aten.sum.dim_IntList, elementwise(aten.mul.Tensor, weights, x), [1]), [1, columns])
    return permute(reapply(node, [weights, _transposed(x)], [columns, rows]), [1, 0])


def _transposed(x: Any, then: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
    """Widening from bfloat16 stays last, next to the product."""
    if is_widened(x):
        return convert(then(permute(source_of(x), [1, 0])), x.dtype)
    return then(permute(x, [1, 0]))
