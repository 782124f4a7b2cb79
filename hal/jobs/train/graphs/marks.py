"""What a joint graph does not show by itself: the gradients of intermediate results, and the backward's writes.

While the model is traced, an operator that computes nothing *marks* each such value. `take_marks` removes the marks.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any, Callable, Collection, Mapping, NamedTuple, Sequence

import graphlib
import torch
from torch import Tensor, fx
from torch.autograd.function import BackwardCFunction

from hal._torch.autograd import after_backward
from hal.errors import CompileError
from hal.frontend.tensors import laid_out, strides_of
from hal.graph.editing import add_argument, ancestors, apply, descendants
from hal.graph.nodes import example_of, is_view

_LIBRARY = torch.library.Library("hal", "FRAGMENT")
_LIBRARY.define("mark_for_backward(Tensor[] values, str kind, int index) -> Tensor")
torch.library.register_fake(
    "hal::mark_for_backward", lambda values, *_: values[0].new_empty(values[0].shape), lib=_LIBRARY
)
_MARK = torch.ops.hal.mark_for_backward.default
fx.node.has_side_effect(_MARK)  # So that dead code elimination keeps it.

_GRADIENT, _BEFORE, _AFTER, _CUSTOM = "gradient", "before backward", "after backward", "custom code"


class ResultInfo(NamedTuple):
    """Where a result that requires a gradient stands in eager's autograd graph."""

    sources: tuple[int, ...]
    """The indices of the results that this result is computed from, with no other result in between."""
    retains_grad: bool
    is_hooked: bool
    """Whether forward has registered a hook on the result."""


class Write(NamedTuple):
    """A primal that a custom backward or a tensor hook writes to."""

    current: fx.Node
    """An argument: the primal's value when the backward begins, which may be newer than the forward's."""
    new: fx.Node
    triggers: Sequence[Sequence[fx.Node]]
    """For each custom backward or hook that takes part in the write, the gradients that it gets."""


class Marks:
    """Adds the marks during one trace of a model."""

    def __init__(self) -> None:
        self.results: dict[int, ResultInfo] = {}
        self._hooked: list[Tensor] = []

    def register_hook(self, tensor: Tensor, hook: Callable[[Tensor], Any]) -> Any:
        """Replaces `Tensor.register_hook`, to mark where the hook runs."""

        def marked(gradient: Tensor) -> Any:
            _mark_custom_code([gradient])
            return hook(gradient)

        self._hooked.append(tensor)
        return tensor.register_hook(marked)

    def after_forward(self, results: Sequence[Tensor], primals: Callable[[], Mapping[int, Tensor]]) -> None:
        """Register the hooks that mark the backward. `primals()` gives the model's current tensors, by index."""
        indices = {(each.grad_fn, each.output_nr): index for index, each in enumerate(results) if each.grad_fn}
        for index, result in enumerate(results):
            if result.requires_grad:
                sources = _walk_back([result], indices)[0]
                self.results[index] = ResultInfo(sources, result.retains_grad, any(result is x for x in self._hooked))
        order = graphlib.TopologicalSorter({index: info.sources for index, info in self.results.items()}).static_order()
        self.results = {index: self.results[index] for index in order}
        for index in {source for info in self.results.values() for source in info.sources}:
            results[index].register_hook(functools.partial(_mark_gradient, index))
        nodes = custom_nodes(results)
        for node in nodes:
            node.register_prehook(_mark_custom_code)
        if nodes or self._hooked:
            _mark_each(primals, _BEFORE)
            at_end = functools.partial(after_backward, functools.partial(_mark_each, primals, _AFTER))
            once = functools.cache(at_end)
            for index in self.results:
                results[index].register_hook(lambda gradient: once())


def custom_nodes(results: Sequence[Tensor]) -> list[Any]:
    """The autograd nodes behind these results that run the backward of a `torch.autograd.Function`."""
    return [node for node in _walk_back(results, {})[1] if isinstance(node, BackwardCFunction)]


def _walk_back(results: Sequence[Tensor], indices: Mapping[Any, int]) -> tuple[tuple[int, ...], set[Any]]:
    """Walk the autograd graph back from `results`, stopping at other results, whose edges are the keys of `indices`.

    Returns the indices of the results that it stops at, and the autograd nodes that it passes.
    """
    pending: list[Any] = [result.grad_fn for result in results if result.grad_fn]
    sources, seen = set[int](), set(pending)
    while pending:
        for edge in pending.pop().next_functions:
            if edge in indices:
                sources.add(indices[edge])
            elif edge[0] is not None and edge[0] not in seen:
                seen.add(edge[0])
                pending.append(edge[0])
    return tuple(sorted(sources)), seen


def _mark_gradient(index: int, gradient: Tensor | None) -> Any:
    return None if gradient is None else _MARK([gradient], _GRADIENT, index)


def _mark_custom_code(gradients: Sequence[Tensor | None]) -> None:
    if given := [gradient for gradient in gradients if gradient is not None]:
        _MARK(given, _CUSTOM, 0)


def _mark_each(tensors: Callable[[], Mapping[int, Tensor]], kind: str) -> None:
    with torch.no_grad():
        for index, tensor in tensors().items():
            _MARK([tensor], kind, index)


def take_marks(
    graph: fx.Graph, primals: Sequence[fx.Node], names: Sequence[str]
) -> tuple[dict[int, fx.Node], dict[int, Write]]:
    """Remove the marks. Returns the gradient of each intermediate result, and the write to each primal, by index."""
    marks: dict[str, dict[int, Any]] = defaultdict(dict)
    backward: dict[fx.Node, Any] = {}  # For each node of the backward, the mark of the last custom code before it.
    custom = None
    for node in graph.nodes:
        if node.target is _MARK:
            marks[node.args[1]][node.args[2]] = node
            custom = node if node.args[1] == _CUSTOM else custom
        if custom is not None:
            backward[node] = custom
    writes = {}
    for index, after in marks[_AFTER].items():
        (old,), (new,) = marks[_BEFORE][index].args[0], after.args[0]
        if new is old:
            continue
        if (example_of(new).shape, example_of(new).dtype) != (example_of(old).shape, example_of(old).dtype):
            message = f"the backward changes the shape or dtype of {names[index]}"
            raise CompileError(message, code="python-state", help="write into the tensor instead, as with copy_")
        current = _read_from_argument(graph, old, primals[index], backward)
        steps = (descendants(graph, [current]) & ancestors([new])) | {new}
        triggers = [mark.args[0] for mark in {backward[step] for step in steps if step in backward}]
        writes[index] = Write(current, new, triggers)
    for node in marks[_GRADIENT].values():
        node.target, node.args = torch.ops.aten.clone.default, (node.args[0][0],)
        node.kwargs = {"memory_format": torch.contiguous_format}
    for node in graph.find_nodes(op="call_function", target=_MARK):
        graph.erase_node(node)
    return marks[_GRADIENT], writes


def _read_from_argument(graph: fx.Graph, old: fx.Node, primal: fx.Node, backward: Collection[fx.Node]) -> fx.Node:
    """Have the backward read a new argument in the place of `old`, and of the views that the forward took of it."""
    like = example_of(old)
    with graph.inserting_before(old.next):
        argument = add_argument(graph, "current", example_of(primal).new_empty(like.shape))
        fresh = {old: apply(graph, lambda x: laid_out(x.to(like.dtype), strides_of(like)), argument)}
    for node in list(graph.nodes):
        stale = [operand for operand in node.all_input_nodes if operand in fresh]
        if node in backward:
            for operand in stale:
                node.replace_input_with(operand, fresh[operand])
        elif stale and is_view(node):
            with graph.inserting_before(node):
                fresh[node] = graph.node_copy(node, lambda operand: fresh.get(operand, operand))
    return argument
