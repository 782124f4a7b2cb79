"""Laying out products with weights as XLA's CPU kernels run them fastest."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from torch import Tensor, fx

from hal_mhlo.lowering.control import control, parameter
from hal_mhlo.lowering.preparing import is_fixed, prepared
from hal_mhlo.lowering.primitives import convert, elementwise, expand, matmul, permute, reduce, reshape, source_of
from hal_mhlo.lowering.tracing import Value, aten
from hal_mhlo.passes.rewriting import again, is_widened, live_nodes, rewrite, shape_of

_FEW_ROWS = 64
_CACHE_FILLING = 2**17


def orient_products(results: Sequence[Value]) -> list[Value]:
    """Weights are held as [out, in]. XLA packs the right operand in every call, so with few rows they go left."""
    in_loops: set[fx.Node] = set()
    for node in live_nodes(results):
        if node.target is parameter or (node.target is not control and in_loops.intersection(node.all_input_nodes)):
            in_loops.add(node)
    return rewrite(results, lambda node, args: _orient(node, args, node in in_loops))


def _orient(node: fx.Node, args: Any, in_loop: bool) -> Tensor | None:
    if node.target is not aten.mm.default or not is_fixed(args[1]):
        return None
    x, (rows, columns) = args[0], shape_of(node)
    if rows > _FEW_ROWS:
        return again(node, [x, _transposed(_transposed(args[1], prepared))], [rows, columns])
    weights = _transposed(args[1], prepared)
    if rows == 1 and is_widened(x):  # XLA has no bfloat16 product for one row, and would widen the weights first.
        return reshape(reduce(aten.sum.dim_IntList, elementwise(aten.mul.Tensor, weights, x), [1]), [1, columns])
    if in_loop and weights.numel() >= _CACHE_FILLING and columns % 2 == 0 and not is_widened(x):
        # As a stack of two, the product takes two cores, in whose caches the halves stay from step to step.
        halves = matmul(reshape(weights, [2, columns // 2, x.shape[1]]), expand(_transposed(x), [2, x.shape[1], rows]))
        return permute(reshape(halves, [columns, rows]), [1, 0])
    return permute(again(node, [weights, _transposed(x)], [columns, rows]), [1, 0])


def _transposed(x: Any, then: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
    """Widening from bfloat16 stays last, next to the product."""
    if is_widened(x):
        return convert(then(permute(source_of(x), [1, 0])), x.dtype)
    return then(permute(x, [1, 0]))
