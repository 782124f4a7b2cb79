"""One product for all the weights that multiply the same input, such as attention's query, key and value."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Sequence

from torch import Tensor, fx

from hal_mhlo.lowering.preparing import prepared
from hal_mhlo.lowering.primitives import concatenate, matmul, narrow, permute
from hal_mhlo.lowering.tracing import Value, aten, is_fixed_node
from hal_mhlo.passes.rewriting import CONVERT, live_nodes, rewrite, shape_of

_MAX_WEIGHTS, _MAX_LENT_WEIGHTS = 2**20, 2**19
"""A larger product is efficient alone; or, where joining adds a copy, gains too little."""


def join_siblings(results: Sequence[Value], lent: bool = False) -> list[Value]:
    """Each of the products becomes a slice of the joint one."""
    families: dict[Any, list[Any]] = defaultdict(list)
    most = _MAX_LENT_WEIGHTS if lent else _MAX_WEIGHTS
    for node in live_nodes(results):
        if node.target is aten.mm.default:
            x, weights = node.all_input_nodes[0], node.all_input_nodes[-1]
            # Widened weights would be held at twice their size, and lose their bfloat16 product.
            widened = any(source.target is CONVERT for source in (weights, *weights.all_input_nodes))
            if is_fixed_node(weights) and not widened and weights.meta["tensor_meta"].shape.numel() <= most:
                families[x].append(weights)

    def change(node: fx.Node, args: Any) -> Tensor | None:
        family = families.get(node.args[0], []) if node.target is aten.mm.default else []
        if len(family) < 2 or node.args[1] not in family:
            return None
        joint = prepared(concatenate([permute(args[0].tracer.value_of(weights), [1, 0]) for weights in family], 0))
        start = sum(shape_of(weights)[1] for weights in family[: family.index(node.args[1])])
        return narrow(matmul(args[0], permute(joint, [1, 0])), 1, start, shape_of(node)[1])

    return rewrite(results, change)
