"""Moving slices towards a graph's inputs, so that the nodes before them compute less."""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any, Collection, Mapping

import torch
from torch import Tensor, fx

from hal._torch.eager import tree_map
from hal._torch.tracing import size_hint
from hal.graph.passes.slices.windows import PRODUCTS, VIEWS, Window, aten, has_known_sizes, operand_windows, shape_of

Plan = Mapping[fx.Node, Any]
"""For each node that is to compute only a window: that window, and those of its operands."""


def push_slices_back(graph: fx.Graph) -> None:
    """A node whose users all take the same window computes that alone, where this spares part of a product."""
    nodes = list(graph.nodes)
    if any("as_strided" in str(node.target) for node in nodes):
        return
    cuts = {node: window for node in nodes if (window := _window_of(node))}
    plan = _planned(nodes, cuts)
    sparing: set[fx.Node] = set()
    for node in nodes:
        if node in plan and (node.target in PRODUCTS or sparing.intersection(node.all_input_nodes)):
            sparing.add(node)
    cuts = {node: window for node, window in cuts.items() if node.args[0] in sparing}
    _narrow(_planned(nodes, cuts), cuts)


def _window_of(node: Any) -> Window | None:
    """The window that a slice takes, if it lies alike at every size and the operand is in row-major order."""
    if node.target not in (aten.select.int, aten.slice.Tensor) or node.kwargs or len(node.all_input_nodes) > 1:
        return None
    if not has_known_sizes(node):
        return None
    source = node.args[0].meta["val"]
    defaults: list[Any] = [None, 0, None, None, 1]
    _, dim, start, _, step = list(node.args) + defaults[len(node.args) :]
    size, length = source.shape[dim], 1 if node.target is aten.select.int else shape_of(node)[dim]
    strides = [size_hint(stride) for own, stride in zip(source.shape, source.stride()) if size_hint(own) > 1]
    if step != 1 or not isinstance(length, int) or strides != sorted(strides, reverse=True):
        return None
    if isinstance(size, int):
        return Window(dim % source.dim(), range(size)[start:][0], length, size) if length < size else None
    return Window(dim % source.dim(), start or 0, 1, size) if length == 1 and start in (None, 0, -1) else None


def _planned(nodes: list[fx.Node], cuts: Mapping[fx.Node, Window]) -> Plan:
    """Find the nodes of which all users need one and the same window. `cuts` has the window of each slice."""
    wanted: dict[Any, dict[Any, Window | None]] = defaultdict(dict)
    plan = {}
    for node in reversed(nodes):
        window, *others = wanted[node].values() or [None]
        needs = _needs(node, window) if window and not others else None
        if needs:
            plan[node] = window, needs
        pairs = list(zip(node.args, needs or [cuts.get(node)]))
        whole: list[Any] = []
        fx.node.map_arg(
            ([arg for arg, own in pairs if own is None], node.args[len(pairs) :], node.kwargs), whole.append
        )
        for operand, own in (*((each, None) for each in whole), *(pair for pair in pairs if pair[1])):
            wanted[operand][own and own.key()] = own
    return plan


def _needs(node: fx.Node, window: Window) -> Any:
    """The windows of a node's operands; None if it must compute its whole result.

    A window in a merged dimension, or in a tuple, cannot be sliced out: so that operand must be narrowed too.
    """
    needs = operand_windows(node, window) if node.op == "call_function" and has_known_sizes(node) else None
    for operand, own in zip(node.args, needs or ()):
        if own and isinstance(operand, fx.Node) and (node.target is operator.getitem or not own.is_whole_dim(operand)):
            is_alone = len(operand.users) == 1 and node.args.count(operand) == 1
            if not (is_alone and _needs(operand, own)):
                return None
    return needs


def _narrow(plan: Plan, cuts: Collection[Any]) -> None:
    """Edit the graph as the plan says."""
    merged = {node for node, (window, _) in plan.items() if not window.is_whole_dim(node)}
    for node, (window, needs) in reversed(list(plan.items())):
        args: list[Any] = list(node.args)
        for place, own in enumerate(needs):
            args[place] = _cut(node, args[place], own) if own and args[place] not in plan else args[place]
        if node.target in (*VIEWS, aten.expand.default):
            known = [own if given == -1 and node in merged else given for own, given in zip(shape_of(node), args[1])]
            args[1] = [*known[: window.dim], -1 if node in merged else window.length, *known[window.dim + 1 :]]
            args[0] = _dense(node, args[0]) if node.target in VIEWS else args[0]
        node.args = tuple(args)
        node.meta["val"] = tree_map(lambda value: _narrowed(value, window), node.meta["val"])  # noqa: B023
    for node in (each for each in cuts if each.args[0] in plan and each not in plan):
        dense, dim = _dense(node, node.args[0]), plan[node.args[0]][0].dim
        node.args = (dense, dim, 0)
        node.meta["val"] = node.meta["val"].new_empty(shape_of(node))


def _narrowed(value: Tensor, window: Window) -> Tensor:
    shape = list(value.shape)
    shape[window.dim] = shape[window.dim] // window.size * window.length
    return value.new_empty([size if isinstance(size, int) else size.node.maybe_as_int() or size for size in shape])


def _cut(user: fx.Node, x: fx.Node, window: Window) -> fx.Node:
    dim, start, length, *_ = window
    if length > 1:
        return _added(user, aten.slice.Tensor, x, dim, start, start + length)
    return _added(user, aten.unsqueeze.default, _added(user, aten.select.int, x, dim, start), dim)


def _dense(user: fx.Node, x: fx.Node) -> fx.Node:
    """A copy that any view can be taken of."""
    return _added(user, aten.clone.default, x, memory_format=torch.contiguous_format)


def _added(user: fx.Node, op: Any, x: fx.Node, *args: Any, **kwargs: Any) -> fx.Node:
    with user.graph.inserting_before(user):
        node = user.graph.call_function(op, (x, *args), kwargs)
    node.meta = {**user.meta, "val": op(x.meta["val"], *args, **kwargs)}
    return node
