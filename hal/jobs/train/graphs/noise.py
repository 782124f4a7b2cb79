"""Turning a graph's random numbers into arguments, so that any backend has dropout, with eager's own masks."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor, fx

from hal.frontend.tensors import memory_order
from hal.graph.editing import add_argument, apply, in_memory_order, permuted
from hal.graph.nodes import draws_like, example_of, is_random, is_static_tensor

aten = torch.ops.aten

Draw = Callable[[], Tensor]
"""Draws the numbers for one argument from PyTorch's generator, as a contiguous tensor."""


def hoist_draws(graph: fx.Graph) -> dict[fx.Node, Draw]:
    """Replace random operators by arguments, and return the arguments in order, each with its `Draw`.

    An operator stays if the graph computes its distribution.
    """
    draws: dict[fx.Node, Draw] = {}

    def add_draw(draw: Draw, like: Tensor) -> fx.Node:
        argument, order, dtype = add_argument(graph, "noise", in_memory_order(like)), memory_order(like), like.dtype
        draws[argument] = lambda: draw().to(dtype).permute(order).contiguous()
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
        like = torch.empty_like(example_of(x))
        draw = functools.partial(_dropout_mask, _allocator(like), like.device, probability)
        kept = add_draw(draw, torch.empty_like(like, dtype=torch.bool))
        scale = 1 / (1 - probability) if probability < 1 else 0.0
        results = apply(graph, lambda x, kept: x * kept * scale, x, kept), kept
        return {user: results[user.args[1]] for user in node.users}
    if not is_static_tensor(node):
        return {}
    if op in (aten.bernoulli.default, aten.bernoulli.Tensor):
        uniform = torch.empty_like(like, dtype=torch.promote_types(example_of(node.args[-1]).dtype, torch.float32))
        empty = _allocator(uniform)
        noise = add_draw(lambda: torch.rand_like(empty()), uniform)
        return {node: apply(graph, lambda noise, p: (noise < p).to(like.dtype), noise, node.args[-1])}
    if draws_like(op) and node.all_input_nodes == [node.args[0]]:
        empty, dtype, args, kwargs = _allocator(like), example_of(node.args[0]).dtype, node.args[1:], node.kwargs
        return {node: add_draw(lambda: op(empty(dtype=dtype), *args, **kwargs), like)}
    return {} if node.all_input_nodes else {node: add_draw(functools.partial(op, *node.args, **node.kwargs), like)}


def _allocator(like: Tensor) -> Callable[..., Tensor]:
    """Makes empty tensors to draw into. Numbers fill memory in order, so the strides decide where each lands."""
    return functools.partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=like.device)


def _dropout_mask(empty: Callable[..., Tensor], device: torch.device, probability: float) -> Any:
    if probability == 1:  # Eager draws nothing.
        return empty(dtype=torch.bool).fill_(False)
    if device.type == "cpu":  # The same numbers, without the arithmetic.
        return empty(dtype=torch.bool).bernoulli_(1 - probability)
    return aten.native_dropout(empty(), probability, True)[1]
