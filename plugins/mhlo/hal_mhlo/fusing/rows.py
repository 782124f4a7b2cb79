"""Reductions along rows with the pointwise operators around them: any norm or softmax, however it is spelt."""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

from torch import Tensor, fx

from hal_mhlo.fusing.calls import MOST_NODES, KernelCall, formula_operator, is_float32, replace_groups
from hal_mhlo.kernels.specs import REDUCING, Rows
from hal_mhlo.lowering.control import regions_around
from hal_mhlo.lowering.primitives import expand, reshape
from hal_mhlo.lowering.tracing import Tracer, Value, aten, is_fixed_node, operator_name
from hal_mhlo.passes.rewriting import live_nodes, live_users, shape_of

LEAST_ELEMENTS = 2**15
"""With fewer elements than this, compiling a kernel is not worth its time."""
_LENGTHS = range(16, 2**16 + 1)
"""A longer row would need a more accurate sum."""


def fuse_rows(results: Sequence[Value]) -> list[Value]:
    """Each group whose inner results nothing else needs becomes a kernel."""
    nodes, users = live_nodes(results), live_users(results)
    order, regions = {node: index for index, node in enumerate(nodes)}, regions_around(nodes)
    least = 0 if Tracer.current().kernels else LEAST_ELEMENTS
    groups: dict[fx.Node, list[fx.Node]] = {}
    taken: set[fx.Node] = set()
    for last in reversed(nodes):
        if last in taken or not formula_operator(last) or not is_float32(last) or is_fixed_node(last):
            continue
        shape = shape_of(last)
        if not shape or shape[-1] not in _LENGTHS or math.prod(shape) < least:
            continue
        group, waiting = [last], set(last.all_input_nodes)
        while waiting and len(group) < MOST_NODES:
            waiting.remove(node := max(waiting, key=order.__getitem__))
            if users[node].issubset(group) and regions[node] == regions[last] and _keeps_rows(node, shape):
                group.append(node)
                waiting.update(node.all_input_nodes)
        if any(operator_name(node) in REDUCING for node in group):
            groups[last] = group[::-1]
            taken.update(group)
    return replace_groups(results, groups, _fused)


def _keeps_rows(node: Any, shape: Sequence[int]) -> bool:
    """Whether each row of its result, or its one number for that row, comes from the same row of its operands."""
    if is_fixed_node(node) or not node.all_input_nodes:
        return False
    rows, own, source = math.prod(shape[:-1]), shape_of(node), shape_of(node.all_input_nodes[0])
    if node.target is aten.reshape.default:
        return math.prod(own) == rows or own[-1] == source[-1] == shape[-1]
    if node.target is aten.broadcast_to.default:
        return source == [*own[:-1], 1] and math.prod(source) == rows and own[-1] == shape[-1]
    if operator_name(node) in REDUCING:
        is_of_rows = math.prod(own) == rows and source[-1] == shape[-1]
        return is_of_rows and is_float32(node) and node.args[1] == [len(source) - 1]
    return formula_operator(node) is not None


def _fused(group: Sequence[fx.Node], arguments: Mapping[fx.Node, Any]) -> Tensor:
    call, shape, steps = KernelCall(), shape_of(group[-1]), dict[Any, int]()
    rows = math.prod(shape[:-1])

    def load(x: Tensor) -> int:
        return call.load(expand(reshape(x, [1, rows, x.numel() // rows]), [1, rows, shape[-1]]))

    for node in group:
        pairs = [(old, new) for old, new in zip(node.args, arguments[node]) if isinstance(old, fx.Node)]
        operands = [steps[old] if old in steps else load(new) for old, new in pairs]
        is_view = node.target in (aten.reshape.default, aten.broadcast_to.default)
        steps[node] = operands[0] if is_view else call.step(operator_name(node), *operands)
    return call.emit(Rows((1, rows, shape[-1]), call.formula), shape)
