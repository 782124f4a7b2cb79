"""Turning a graph's random numbers into arguments, so that any backend has dropout, with eager's own masks."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, fx

from hal.frontend.tensors import memory_order
from hal.graph.editing import add_argument, apply, in_memory_order, permuted
from hal.graph.nodes import draws_like, example_of, is_random, is_static_tensor

aten = torch.ops.aten

Draw = Callable[[], Tensor]
"""Draws the numbers for one argument from PyTorch's generator, as a contiguous tensor."""


class _Layout(NamedTuple):
    """The layout of a tensor to draw into. Numbers fill memory in order, so the strides decide where each lands."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


def hoist_draws(graph: fx.Graph) -> dict[fx.Node, Draw]:
    """Replace random operators by arguments, and return the arguments in order, each with its `Draw`.

    An operator stays if the graph computes its distribution.
    """
    draws: dict[fx.Node, Draw] = {}

    def add_draw(function: Callable[[], Tensor], like: Tensor) -> fx.Node:
        argument, order = add_argument(graph, "noise", in_memory_order(like)), memory_order(like)
        draws[argument] = functools.partial(_draw_contiguous, function, order, like.dtype)
        return permuted(graph, argument, order, back=True)

    for node in filter(is_random, list(graph.nodes)):
        with graph.inserting_before(node):
            replacements = _replacements(node, add_draw)
        for old, new in replacements.items():
            old.replace_all_uses_with(new)
            graph.erase_node(old)
        if replacements and node not in replacements:
            graph.erase_node(node)
    return draws


def _replacements(node: Any, add_draw: Callable[[Draw, Tensor], fx.Node]) -> dict[fx.Node, fx.Node]:
    """The new node for each result of a random operator; empty if the operator must stay."""
    op, graph, like = node.target, node.graph, example_of(node)
    if not all(map(is_static_tensor, node.all_input_nodes)):
        return {}
    if op is aten.native_dropout.default:
        x, probability = node.args[:2]
        kept = add_draw(
            functools.partial(_dropout_mask, _layout_of(torch.empty_like(example_of(x))), probability),
            torch.empty_like(example_of(x), dtype=torch.bool),
        )
        scale = 1 / (1 - probability) if probability < 1 else 0.0
        results = apply(graph, lambda x, kept: x * kept * scale, x, kept), kept
        return {user: results[user.args[1]] for user in node.users}
    if not is_static_tensor(node):
        return {}
    if op in (aten.bernoulli.default, aten.bernoulli.Tensor):
        uniform = torch.empty_like(like, dtype=torch.promote_types(example_of(node.args[-1]).dtype, torch.float32))
        noise = add_draw(functools.partial(_draw_like, torch.rand_like, _layout_of(uniform), (), {}), uniform)
        return {node: apply(graph, lambda noise, p: (noise < p).to(like.dtype), noise, node.args[-1])}
    if draws_like(op) and node.all_input_nodes == [node.args[0]]:
        layout = _layout_of(like)._replace(dtype=example_of(node.args[0]).dtype)
        return {node: add_draw(functools.partial(_draw_like, op, layout, node.args[1:], node.kwargs), like)}
    return {} if node.all_input_nodes else {node: add_draw(functools.partial(op, *node.args, **node.kwargs), like)}


def _layout_of(like: Tensor) -> _Layout:
    return _Layout(tuple(like.shape), like.stride(), like.dtype, like.device)


def _draw_like(op: Any, layout: _Layout, args: Any, kwargs: Any) -> Any:
    return op(layout.empty(), *args, **kwargs)


def _dropout_mask(layout: _Layout, probability: float) -> Any:
    if probability == 1:  # Eager draws nothing.
        return layout._replace(dtype=torch.bool).empty().fill_(False)
    if layout.device.type == "cpu":  # The same numbers, without the arithmetic.
        return layout._replace(dtype=torch.bool).empty().bernoulli_(1 - probability)
    return aten.native_dropout(layout.empty(), probability, True)[1]


def _draw_contiguous(draw: Draw, order: list[int], dtype: torch.dtype) -> Tensor:
    return draw().to(dtype).permute(order).contiguous()
