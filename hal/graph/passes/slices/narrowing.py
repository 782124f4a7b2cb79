"""Moving slices towards a graph's inputs, so that the nodes before them compute less."""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any, Collection, Mapping

import torch
from torch import Tensor, fx

from hal._torch.eager import tree_map
from hal._torch.tracing import size_hint
from hal.graph.editing import add_call
from hal.graph.passes.slices.windows import PRODUCTS, VIEWS, Window, aten, has_known_sizes, operand_windows, shape_of

Narrowings = Mapping[fx.Node, Any]
"""For each node that is to compute only a window: that window, and the windows of its operands."""


def push_slices_back(graph: fx.Graph) -> None:
    """Make a node compute only the window that all its users take, where that saves part of a matrix product."""
    nodes = list(graph.nodes)
    if any("as_strided" in str(node.target) for node in nodes):
        return
    slices = {node: window for node in nodes if (window := _window_of(node))}
    narrowed = _find_narrowings(nodes, slices)
    after_product: set[fx.Node] = set()
    for node in nodes:
        if node in narrowed and (node.target in PRODUCTS or after_product.intersection(node.all_input_nodes)):
            after_product.add(node)
    slices = {node: window for node, window in slices.items() if node.args[0] in after_product}
    _narrow(_find_narrowings(nodes, slices), slices)


def _window_of(node: Any) -> Window | None:
    """The window that a slice takes, if it is the same at every size and the operand is in row-major order."""
    if node.target not in (aten.select.int, aten.slice.Tensor) or node.kwargs or len(node.all_input_nodes) > 1:
        return None
    if not has_known_sizes(node):
        return None
    source = node.args[0].meta["val"]
    defaults: list[Any] = [None, 0, None, None, 1]
    _, dim, start, _, step = list(node.args) + defaults[len(node.args) :]
    size, length = source.shape[dim], 1 if node.target is aten.select.int else shape_of(node)[dim]
    strides = [size_hint(stride) for extent, stride in zip(source.shape, source.stride()) if size_hint(extent) > 1]
    if step != 1 or not isinstance(length, int) or strides != sorted(strides, reverse=True):
        return None
    if isinstance(size, int):
        return Window(dim % source.dim(), range(size)[start:][0], length, size) if length < size else None
    return Window(dim % source.dim(), start or 0, 1, size) if length == 1 and start in (None, 0, -1) else None


def _find_narrowings(nodes: list[fx.Node], slices: Mapping[fx.Node, Window]) -> Narrowings:
    """Find the nodes of which all users need one and the same window. `slices` has the window of each slice."""
    # For each node, the distinct windows that its users need. None stands for the whole result.
    wanted: dict[Any, dict[Any, Window | None]] = defaultdict(dict)
    narrowed = {}
    for node in reversed(nodes):
        window, *others = wanted[node].values() or [None]
        needs = _operand_needs(node, window) if window and not others else None
        if needs:
            narrowed[node] = window, needs
        pairs = list(zip(node.args, needs or [slices.get(node)]))
        whole: list[Any] = []
        without_window = [arg for arg, need in pairs if need is None]
        fx.node.map_arg((without_window, node.args[len(pairs) :], node.kwargs), whole.append)
        for operand, need in (*((each, None) for each in whole), *(pair for pair in pairs if pair[1])):
            wanted[operand][need and need.key()] = need
    return narrowed


def _operand_needs(node: fx.Node, window: Window) -> Any:
    """The windows of a node's operands; None if it must compute its whole result.

    A window in a merged dimension, or in a tuple, cannot be sliced out: so that operand must be narrowed too.
    """
    needs = operand_windows(node, window) if node.op == "call_function" and has_known_sizes(node) else None
    for operand, need in zip(node.args, needs or ()):
        if not need or not isinstance(operand, fx.Node):
            continue
        if node.target is operator.getitem or not need.is_whole_dim(operand):
            is_only_use = len(operand.users) == 1 and node.args.count(operand) == 1
            if not (is_only_use and _operand_needs(operand, need)):
                return None
    return needs


def _narrow(narrowed: Narrowings, slices: Collection[Any]) -> None:
    """Make each node compute only its window, and each slice take all of its narrowed operand."""
    merged = {node for node, (window, _) in narrowed.items() if not window.is_whole_dim(node)}
    for node, (window, needs) in reversed(list(narrowed.items())):
        args: list[Any] = list(node.args)
        for index, need in enumerate(needs):
            if need and args[index] not in narrowed:
                args[index] = _add_slice(node, args[index], need)
        if node.target in (*VIEWS, aten.expand.default):
            known = [size if given == -1 and node in merged else given for size, given in zip(shape_of(node), args[1])]
            args[1] = [*known[: window.dim], -1 if node in merged else window.length, *known[window.dim + 1 :]]
            args[0] = _add_contiguous(node, args[0]) if node.target in VIEWS else args[0]
        node.args = tuple(args)
        node.meta["val"] = tree_map(lambda value: _narrowed_example(value, window), node.meta["val"])  # noqa: B023
    for node in (each for each in slices if each.args[0] in narrowed and each not in narrowed):
        dense, dim = _add_contiguous(node, node.args[0]), narrowed[node.args[0]][0].dim
        node.args = (dense, dim, 0)
        node.meta["val"] = node.meta["val"].new_empty(shape_of(node))


def _narrowed_example(value: Tensor, window: Window) -> Tensor:
    shape = list(value.shape)
    shape[window.dim] = shape[window.dim] // window.size * window.length
    return value.new_empty([size if isinstance(size, int) else size.node.maybe_as_int() or size for size in shape])


def _add_slice(user: fx.Node, x: fx.Node, window: Window) -> fx.Node:
    dim, start, length, *_ = window
    if length > 1:
        return _add_before(user, aten.slice.Tensor, x, dim, start, start + length)
    return _add_before(user, aten.unsqueeze.default, _add_before(user, aten.select.int, x, dim, start), dim)


def _add_contiguous(user: fx.Node, x: fx.Node) -> fx.Node:
    """A copy that any view can be taken of."""
    return _add_before(user, aten.clone.default, x, memory_format=torch.contiguous_format)


def _add_before(user: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    with user.graph.inserting_before(user):
        node = add_call(user.graph, op, *args, **kwargs)
    node.meta = {**user.meta, **node.meta}
    return node
