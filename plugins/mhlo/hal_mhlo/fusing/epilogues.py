"""The pointwise operators that follow a kernel, in its formula: a bias, an activation, a residual."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from torch import Tensor, fx

from hal_mhlo.fusing.calls import MOST_NODES, KernelCall, formula_operator, is_float32, replace_groups
from hal_mhlo.kernels.specs import UNCHANGED
from hal_mhlo.lowering.control import regions_around
from hal_mhlo.lowering.primitives import kernel, permute, reshape
from hal_mhlo.lowering.tracing import Tracer, Value, aten
from hal_mhlo.passes.layouts import Layout
from hal_mhlo.passes.rewriting import live_nodes, live_users, shape_of

Group = dict[fx.Node, Layout]
"""A kernel and then the nodes that follow it, each with its place in the kernel's result."""


def fuse_epilogues(results: Sequence[Value]) -> list[Value]:
    """Each kernel takes in the longest run of pointwise operators after it, whose inner results nothing else needs."""
    nodes, users = live_nodes(results), live_users(results)
    order, regions = {node: index for index, node in enumerate(nodes)}, regions_around(nodes)
    groups: dict[fx.Node, Group] = {}
    free = set(nodes)
    for head in (node for node in nodes if node.target is kernel and getattr(_spec(node), "formula", 0) == UNCHANGED):
        group = trial = {head: Layout.dense(shape_of(head))}
        while len(trial) < MOST_NODES:
            waiting = {user for member in trial for user in users[member] if user not in trial}
            node: Any = min(waiting, key=lambda each: order.get(each, len(order)))
            layout = _layout_in(trial, node) if node in free and regions[node] == regions[head] else None
            if layout is None:
                break
            trial = {**trial, node: layout}
            if waiting == {node} and formula_operator(node) and is_float32(node):
                group = trial
        free -= group.keys()
        if len(group) > 1:
            groups[list(group)[-1]] = group
    return replace_groups(results, groups, _fused)


def _spec(node: Any) -> Any:
    return node.args[0].meta["spec"]


def _layout_in(group: Group, node: fx.Node) -> Layout | None:
    layouts = {group[operand] for operand in node.all_input_nodes if operand in group}
    if node.target in (aten.reshape.default, aten.permute.default):
        return layouts.pop().after(node)
    return layouts.pop() if formula_operator(node) and len(layouts) == 1 else None


def _fused(group: Group, arguments: Mapping[fx.Node, Any]) -> Tensor:
    head, *followers = group
    call, shape, last = KernelCall(arguments[head][1:]), shape_of(head), followers[-1]
    Tracer.current().place = head.meta["place"]
    steps = {head: call.step("own")}
    for node in followers:
        operands = [
            steps[old] if old in group else call.load(_in_kernel_order(new, group[node], shape))
            for old, new in zip(node.args, arguments[node])
            if isinstance(old, fx.Node)
        ]
        steps[node] = call.step(name, *operands) if (name := formula_operator(node)) else operands[0]
    sizes, order = _axes_of(group[last])
    result = reshape(call.emit(_spec(head)._replace(formula=call.formula), shape), [sizes[axis] for axis in order])
    return reshape(permute(result, [order.index(axis) for axis in range(len(order))]), shape_of(last))


def _in_kernel_order(x: Tensor, layout: Layout, shape: Sequence[int]) -> Tensor:
    sizes, order = _axes_of(layout)
    return reshape(permute(reshape(x, sizes), order), shape)


def _axes_of(layout: Layout) -> tuple[list[int], list[int]]:
    """The sizes of a layout's axes, and their order in memory."""
    axes = layout.axes
    return [axis.size for axis in axes], sorted(range(len(axes)), key=lambda index: -axes[index].stride)
