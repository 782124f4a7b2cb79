"""Computing only the part of a tensor that is used, such as the first token in a classifier's last layer."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, NamedTuple, Sequence

from torch import Tensor, fx

from hal_mhlo.lowering.primitives import expand, narrow, permute, reshape
from hal_mhlo.lowering.tracing import Value, aten, is_fixed_node
from hal_mhlo.passes.rewriting import REDUCTIONS, again, is_pointwise, kept_dims, live_nodes, rewrite, shape_of


class Window(NamedTuple):
    """The arguments of `narrow`."""

    dim: int
    start: int
    length: int
    step: int = 1


def push_slices_back(results: Sequence[Value]) -> list[Value]:
    """A node whose users all take the same window computes that window alone."""
    wanted: dict[Any, set[Window | None]] = defaultdict(set, {result.node: {None} for result in results})
    narrowed: dict[Any, tuple[Window, list[Window | None]]] = {}
    for node in reversed(live_nodes(results)):
        window = next(iter(wanted[node])) if len(wanted[node]) == 1 and not is_fixed_node(node) else None
        windows = window and _operand_windows(node, window)
        if window and windows:
            narrowed[node] = window, windows
        elif node.target is aten.slice.Tensor:
            windows = [_window_of(node)]
        for operand, own in zip(node.args, windows) if windows else ((each, None) for each in node.all_input_nodes):
            wanted[operand].add(own)

    def change(node: fx.Node, args: Any) -> Tensor | None:
        if node not in narrowed:
            return args[0] if node.target is aten.slice.Tensor and node.args[0] in narrowed else None
        window, windows = narrowed[node]
        shape = shape_of(node)
        shape[window.dim] = window.length
        operands = [
            value if own is None or operand in narrowed else narrow(value, *own)
            for operand, value, own in zip(node.args, args, windows)
        ]
        if node.target in (aten.reshape.default, aten.broadcast_to.default):
            return (reshape if node.target is aten.reshape.default else expand)(operands[0], shape)
        if node.target is aten.permute.default:
            return permute(operands[0], args[1])
        return again(node, [*operands, *args[len(operands) :]], shape)

    return rewrite(results, change) if narrowed else list(results)


def _window_of(node: Any) -> Window:
    _, dim, start, _, step = node.args
    length = shape_of(node)[dim]
    return Window(dim, start, length, step if length > 1 else 1)


def _operand_windows(node: Any, window: Window) -> list[Window | None] | None:
    """What the node needs of each leading argument, where None is all of it; or None if it cannot be narrowed."""
    dim, op = window.dim, node.target
    if is_pointwise(node):
        return [window if isinstance(argument, fx.Node) else None for argument in node.args]
    if op is aten.permute.default or op in REDUCTIONS:
        return [window._replace(dim=(kept_dims(node) if op in REDUCTIONS else node.args[1])[dim])]
    if op is aten.broadcast_to.default:
        source = shape_of(node.args[0])
        own = dim - len(shape_of(node)) + len(source)
        return [None if own < 0 or source[own] == 1 else window._replace(dim=own)]
    if op in (aten.mm.default, aten.bmm.default):
        rows = len(shape_of(node)) - 2
        return [window if dim <= rows else None, window if dim != rows else None]
    if op is aten.reshape.default:
        found = _reshaped(window, shape_of(node), shape_of(node.args[0]))
        return found and [found]
    return None


def _reshaped(window: Window, shape: list[int], source: list[int]) -> Window | None:
    """The same elements in the source's shape, if they are a window there."""
    dim, start, length, step = window
    outer, size, inner = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    if step > 1:  # Every so many rows of a merged dimension are one row of its inner part.
        if size != length * step:
            return None
        outer, size, length = outer * length, step, 1
    for index, own in enumerate(source):
        times, rest = divmod(own, size)
        if not rest and math.prod(source[:index]) == outer:
            return Window(index, start * times, length * times)
        if not rest and length == 1 and math.prod(source[index + 1 :]) == inner:
            return Window(index, start, times, size)
    return None
