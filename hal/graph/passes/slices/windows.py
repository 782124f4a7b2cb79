"""For each operator, which part of its operands one part of its result needs. Such a part is a *window*."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple, Optional, Sequence

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hal._torch.eager import SOFTMAXES
from hal.graph.nodes import is_pointwise

aten = torch.ops.aten

VIEWS = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.linear.default)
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
        return statically_known_true(shape_of(node)[self.dim] == self.size)

    def key(self) -> str:
        """Equal for equal windows. Comparing the symbolic sizes themselves would add guards."""
        return repr(self)


Needs = Optional[Sequence[Optional[Window]]]


def shape_of(node: Any) -> Sequence[Any]:
    """The shape of a node's result, or of the first of its results."""
    value = node.meta.get("val")
    return getattr(value[0] if isinstance(value, (tuple, list)) else value, "shape", ())


def has_known_sizes(node: fx.Node) -> bool:
    """Whether no size of its result or its operands is 0, or depends on values."""
    sizes = (size for each in (node, *node.all_input_nodes) for size in shape_of(each))
    return all(size if isinstance(size, int) else size.node.hint for size in sizes)


def operand_windows(node: Any, window: Window) -> Needs:
    """The window that is needed of each leading argument, or None for all of it.

    The result is None if the node cannot compute this window alone.
    """
    op, args, dim, rank = node.target, node.args, window.dim, len(shape_of(node))
    if any(isinstance(value, fx.Node) for value in node.kwargs.values()):
        return None
    if op in _ELEMENTWISE or is_pointwise(node):
        is_expressible = op is not aten.expand.default or window.is_whole_dim(node)
        return [_broadcast(each, window, rank) for each in args] if is_expressible else None
    if op in VIEWS:
        found = _reshaped(window, shape_of(node), shape_of(args[0]))
        has_one_unknown = all(isinstance(size, int) for size, given in zip(shape_of(node), args[1]) if given == -1)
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
        source = len(shape_of(args[0]))
        reduced = [each % source for each in (args[1] if isinstance(args[1], (list, tuple)) else args[1:2])]
        source_dim = dim if source == rank else [each for each in range(source) if each not in reduced][dim]
        return None if source_dim in reduced else [window._replace(dim=source_dim)]
    if op is aten.scaled_dot_product_attention.default:
        is_plain = not any(args[4:]) and not any(node.kwargs.get(name) for name in ("dropout_p", "is_causal"))
        masks = [_broadcast(mask, window, rank) for mask in args[3:4]]
        return [_broadcast(args[0], window, rank), None, None, *masks] if is_plain and dim == rank - 2 else None
    return _product_windows(node, window) if op in PRODUCTS else None


def _product_windows(node: Any, window: Window) -> Needs:
    rank = len(shape_of(node))
    takes_columns = window.dim == rank - 1
    if node.target is aten.linear.default:
        if len(shape_of(node.args[1])) != 2:
            return None
        biases = [_broadcast(bias, window, rank) for bias in node.args[2:]]
        return [None, window._replace(dim=0), *biases] if takes_columns else [window, None, *biases]
    pair = [None if takes_columns else window, None if window.dim == rank - 2 else window]
    return [_broadcast(node.args[0], window, rank), *pair] if node.target is aten.addmm.default else pair


def _broadcast(operand: Any, window: Window, rank: int) -> Window | None:
    if not isinstance(operand, fx.Node) or not isinstance(operand.meta.get("val"), Tensor):
        return None
    dim = window.dim - rank + len(shape_of(operand))
    return None if dim < 0 or statically_known_true(shape_of(operand)[dim] == 1) else window._replace(dim=dim)


def _reshaped(window: Window, shape: Sequence[Any], source: Sequence[Any]) -> Window | None:
    """The same elements in the source's shape, if they lie within one of its dimensions."""
    step = window.inner * math.prod(shape[window.dim + 1 :])
    for dim, size in enumerate(source):
        inner = math.prod(source[dim + 1 :])
        if statically_known_true(step % inner == 0) and statically_known_true(size * inner % (step * window.size) == 0):
            return window._replace(dim=dim, inner=step // inner)
    return None
