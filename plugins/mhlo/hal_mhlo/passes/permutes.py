"""Moving permutes towards the results, where they meet their inverses. Convolutions then stay channels-last."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor, fx

from hal_mhlo.lowering.primitives import concatenate, expand, permute, source_of, with_rank
from hal_mhlo.lowering.tracing import Value, aten
from hal_mhlo.passes.rewriting import CONVERT, REDUCTIONS, is_pointwise, kept_dims, reapply, rewrite, shape_of


def sink_permutes(results: Sequence[Value]) -> list[Value]:
    """An operator on operands that are permuted alike works on their sources, and its result is permuted."""
    return rewrite(results, _sink)


def _sink(node: fx.Node, args: Any) -> Tensor | None:
    if node.target is aten.permute.default:
        return None if args[0].node.target is aten.permute.default and _follows_convolution(args[0]) else permute(*args)
    if node.target not in (*REDUCTIONS, aten.slice.Tensor, aten.cat.default) and not is_pointwise(node):
        return None
    if node.target is CONVERT and any(user.target is aten.mm.default for user in node.users):
        return None  # A widening must stay next to its product, which absorbs it.
    operands = args[0] if node.target is aten.cat.default else [arg for arg in args if isinstance(arg, Value)]
    permutes: list[Any] = [x.node for x in operands if x.node.target is aten.permute.default]
    orders = {tuple(each.args[1]) for each in permutes}
    if len(orders) != 1 or any(
        x.node.target not in (aten.permute.default, aten.broadcast_to.default) for x in operands
    ):
        return None
    (order,) = orders
    back = [order.index(dim) for dim in range(len(order))]
    if node.target in REDUCTIONS:
        kept = [order[dim] for dim in kept_dims(node)]
        source = source_of(args[0])
        reduced = [source, sorted(order[dim] for dim in args[1]), *args[2:]]
        result = reapply(node, reduced, [source.shape[dim] for dim in sorted(kept)])
        return permute(result, [sorted(kept).index(dim) for dim in kept])
    if is_pointwise(node):
        moved = [_unpermuted(arg, back) if isinstance(arg, Value) else arg for arg in args]
    elif node.target is aten.slice.Tensor:
        moved = [source_of(args[0]), order[args[1]], *args[2:]]
    else:
        return permute(concatenate([_unpermuted(x, back) for x in operands], order[args[1]]), order)
    return permute(reapply(node, moved, [shape_of(node)[dim] for dim in back]), order)


def _unpermuted(x: Value, back: list[int]) -> Tensor:
    source = source_of(x)
    if x.node.target is aten.permute.default:
        return source
    return expand(permute(with_rank(source, x.dim()), back), [x.shape[dim] for dim in back])


def _follows_convolution(x: Value) -> bool:
    """XLA computes a convolution channels-last, so it cancels this permute itself."""
    return source_of(x).node.target is aten.convolution.default
