"""Moving slices towards a graph's inputs, so that the nodes before them compute less.

A *window* is the part of a tensor that is used. `_operand_windows` knows which windows each operator needs.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from typing import Any, Collection, Mapping, NamedTuple, Optional, Sequence

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hal._torch.eager import SOFTMAXES, tree_map
from hal._torch.tracing import size_hint
from hal.graph.editing import add_call
from hal.graph.nodes import is_pointwise

aten = torch.ops.aten

_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.linear.default)
_ELEMENTWISE = (aten._to_copy.default, aten.alias.default, aten.full_like.default, aten.expand.default)
_REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.any.dim)


class Window(NamedTuple):
    """`length` positions from `start`, out of `size`. After a reshape, `size` may be only a factor of `dim`'s size."""

    dim: int
    start: int
    length: int
    size: Any
    inner: Any = 1
    """The factor of the dimension that comes after `size`."""

    def is_whole_dim(self, node: fx.Node) -> bool:
        """Whether the window is an ordinary slice of the node's result."""
        return statically_known_true(_shape_of(node)[self.dim] == self.size)

    def key(self) -> str:
        """Equal for equal windows. Comparing the symbolic sizes themselves would add guards."""
        return repr(self)


Needs = Optional[Sequence[Optional[Window]]]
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
        if node in narrowed and (node.target in _PRODUCTS or after_product.intersection(node.all_input_nodes)):
            after_product.add(node)
    slices = {node: window for node, window in slices.items() if node.args[0] in after_product}
    _narrow(_find_narrowings(nodes, slices), slices)


def _window_of(node: Any) -> Window | None:
    """The window that a slice takes, if it is the same at every size and the operand is in row-major order."""
    if node.target not in (aten.select.int, aten.slice.Tensor) or node.kwargs or len(node.all_input_nodes) > 1:
        return None
    if not _has_known_sizes(node):
        return None
    source = node.args[0].meta["val"]
    defaults: list[Any] = [None, 0, None, None, 1]
    _, dim, start, _, step = list(node.args) + defaults[len(node.args) :]
    size, length = source.shape[dim], 1 if node.target is aten.select.int else _shape_of(node)[dim]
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
    needs = _operand_windows(node, window) if node.op == "call_function" and _has_known_sizes(node) else None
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
        if node.target in (*_VIEWS, aten.expand.default):
            known = [size if given == -1 and node in merged else given for size, given in zip(_shape_of(node), args[1])]
            args[1] = [*known[: window.dim], -1 if node in merged else window.length, *known[window.dim + 1 :]]
            args[0] = _add_contiguous(node, args[0]) if node.target in _VIEWS else args[0]
        node.args = tuple(args)
        node.meta["val"] = tree_map(lambda value: _narrowed_example(value, window), node.meta["val"])  # noqa: B023
    for node in (each for each in slices if each.args[0] in narrowed and each not in narrowed):
        dense, dim = _add_contiguous(node, node.args[0]), narrowed[node.args[0]][0].dim
        node.args = (dense, dim, 0)
        node.meta["val"] = node.meta["val"].new_empty(_shape_of(node))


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


def _shape_of(node: Any) -> Sequence[Any]:
    """The shape of a node's result, or of the first of its results."""
    value = node.meta.get("val")
    return getattr(value[0] if isinstance(value, (tuple, list)) else value, "shape", ())


def _has_known_sizes(node: fx.Node) -> bool:
    """Whether no size of its result or its operands is 0, or depends on values."""
    sizes = (size for each in (node, *node.all_input_nodes) for size in _shape_of(each))
    return all(size if isinstance(size, int) else size.node.hint for size in sizes)


def _operand_windows(node: Any, window: Window) -> Needs:
    """The window that is needed of each leading argument, or None for all of it.

    The result is None if the node cannot compute this window alone.
    """
    op, args, dim, rank = node.target, node.args, window.dim, len(_shape_of(node))
    if any(isinstance(value, fx.Node) for value in node.kwargs.values()):
        return None
    if op in _ELEMENTWISE or is_pointwise(node):
        is_expressible = op is not aten.expand.default or window.is_whole_dim(node)
        return [_broadcast(each, window, rank) for each in args] if is_expressible else None
    if op in _VIEWS:
        found = _reshaped(window, _shape_of(node), _shape_of(args[0]))
        has_one_unknown = all(isinstance(size, int) for size, given in zip(_shape_of(node), args[1]) if given == -1)
        return [found] if found and (window.is_whole_dim(node) or has_one_unknown or args[1][dim] == -1) else None
    if op is aten.permute.default:
        return [window._replace(dim=args[1][dim] % rank)]
    if op is aten.slice.Tensor:
        return [window] if len(args) > 1 and args[1] % rank != dim else None
    if op is operator.getitem:
        return [window] if args[1] == 0 and args[0].target is aten.native_layer_norm.default else None
    if op is aten.native_layer_norm.default:
        return [window] if dim < rank - len(args[1]) else None
    if op in SOFTMAXES:
        return [window] if dim != args[1] % rank else None
    if op in _REDUCTIONS and len(args) > 1 and args[1] not in (None, []):
        source = len(_shape_of(args[0]))
        reduced = [each % source for each in (args[1] if isinstance(args[1], (list, tuple)) else args[1:2])]
        source_dim = dim if source == rank else [each for each in range(source) if each not in reduced][dim]
        return None if source_dim in reduced else [window._replace(dim=source_dim)]
    if op is aten.scaled_dot_product_attention.default:
        is_plain = not any(args[4:]) and not any(node.kwargs.get(name) for name in ("dropout_p", "is_causal"))
        masks = [_broadcast(mask, window, rank) for mask in args[3:4]]
        return [_broadcast(args[0], window, rank), None, None, *masks] if is_plain and dim == rank - 2 else None
    return _product_windows(node, window) if op in _PRODUCTS else None


def _product_windows(node: Any, window: Window) -> Needs:
    rank = len(_shape_of(node))
    takes_columns = window.dim == rank - 1
    if node.target is aten.linear.default:
        if len(_shape_of(node.args[1])) != 2:
            return None
        biases = [_broadcast(bias, window, rank) for bias in node.args[2:]]
        return [None, window._replace(dim=0), *biases] if takes_columns else [window, None, *biases]
    pair = [None if takes_columns else window, None if window.dim == rank - 2 else window]
    return [_broadcast(node.args[0], window, rank), *pair] if node.target is aten.addmm.default else pair


def _broadcast(operand: Any, window: Window, rank: int) -> Window | None:
    if not isinstance(operand, fx.Node) or not isinstance(operand.meta.get("val"), Tensor):
        return None
    dim = window.dim - rank + len(_shape_of(operand))
    return None if dim < 0 or statically_known_true(_shape_of(operand)[dim] == 1) else window._replace(dim=dim)


def _reshaped(window: Window, shape: Sequence[Any], source: Sequence[Any]) -> Window | None:
    """The same elements in the source's shape, if they lie within one of its dimensions."""
    step = window.inner * math.prod(shape[window.dim + 1 :])
    for dim, size in enumerate(source):
        inner = math.prod(source[dim + 1 :])
        if statically_known_true(step % inner == 0) and statically_known_true(size * inner % (step * window.size) == 0):
            return window._replace(dim=dim, inner=step // inner)
    return None
