"""Making a graph's random numbers its arguments. Then any backend has dropout, and with eager's own masks."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, fx

from hal.frontend.tensors import memory_order
from hal.graph.draws import draws_like, draws_numbers
from hal.graph.editing import add_argument, apply, in_memory_order, permuted
from hal.graph.nodes import (
    example_of,
    is_static_tensor,
)

aten = torch.ops.aten

Draw = Callable[[], Tensor]
"""Makes one contiguous argument, from PyTorch's generator."""


class _Blank(NamedTuple):
    """An empty tensor to draw into. Numbers fill memory in order, so where each one lands depends on the strides."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def make(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


def hoist_draws(graph: fx.Graph) -> dict[fx.Node, Draw]:
    """Replace random operators by arguments, and return those in order. One whose distribution is computed stays."""
    draws: dict[fx.Node, Draw] = {}

    def drawn(function: Callable[[], Tensor], like: Tensor) -> fx.Node:
        argument, order = add_argument(graph, "noise", in_memory_order(like)), memory_order(like)
        draws[argument] = functools.partial(_in_order, function, order, like.dtype)
        return permuted(graph, argument, order, back=True)

    for node in filter(is_random, list(graph.nodes)):
        with graph.inserting_before(node):
            replacements = _replacements(node, drawn)
        for old, new in replacements.items():
            old.replace_all_uses_with(new)
            graph.erase_node(old)
        if replacements and node not in replacements:
            graph.erase_node(node)
    return draws


def is_random(node: fx.Node) -> bool:
    """Whether it draws numbers."""
    return node.op == "call_function" and draws_numbers(node.target, node.args, dict(node.kwargs))


def _replacements(node: Any, drawn: Callable[[Draw, Tensor], fx.Node]) -> dict[fx.Node, fx.Node]:
    op, graph, like = node.target, node.graph, example_of(node)
    if not all(map(is_static_tensor, node.all_input_nodes)):
        return {}
    if op is aten.native_dropout.default:
        x, chance = node.args[:2]
        kept = drawn(
            functools.partial(_mask, _blank(torch.empty_like(example_of(x))), chance),
            torch.empty_like(example_of(x), dtype=torch.bool),
        )
        scale = 1 / (1 - chance) if chance < 1 else 0.0
        results = apply(graph, lambda x, kept: x * kept * scale, x, kept), kept
        return {user: results[user.args[1]] for user in node.users}
    if not is_static_tensor(node):
        return {}
    if op in (aten.bernoulli.default, aten.bernoulli.Tensor):
        uniform = torch.empty_like(like, dtype=torch.promote_types(example_of(node.args[-1]).dtype, torch.float32))
        noise = drawn(functools.partial(_like, torch.rand_like, _blank(uniform), (), {}), uniform)
        return {node: apply(graph, lambda noise, chance: (noise < chance).to(like.dtype), noise, node.args[-1])}
    if draws_like(op) and node.all_input_nodes == [node.args[0]]:
        blank = _blank(like)._replace(dtype=example_of(node.args[0]).dtype)
        return {node: drawn(functools.partial(_like, op, blank, node.args[1:], node.kwargs), like)}
    return {} if node.all_input_nodes else {node: drawn(functools.partial(op, *node.args, **node.kwargs), like)}


def _blank(like: Tensor) -> _Blank:
    return _Blank(tuple(like.shape), like.stride(), like.dtype, like.device)


def _like(op: Any, blank: _Blank, args: Any, kwargs: Any) -> Any:
    return op(blank.make(), *args, **kwargs)


def _mask(blank: _Blank, chance: float) -> Any:
    if chance == 1:  # Eager draws nothing.
        return blank._replace(dtype=torch.bool).make().fill_(False)
    if blank.device.type == "cpu":  # The same numbers, without the arithmetic.
        return blank._replace(dtype=torch.bool).make().bernoulli_(1 - chance)
    return aten.native_dropout(blank.make(), chance, True)[1]


def _in_order(draw: Draw, order: list[int], dtype: torch.dtype) -> Tensor:
    return draw().to(dtype).permute(order).contiguous()
