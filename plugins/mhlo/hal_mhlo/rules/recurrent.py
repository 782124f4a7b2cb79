"""Recurrent layers, as loops over time. What depends on the input alone is one product, ahead of the loop."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from hal_mhlo.lowering.control import scan
from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import convert
from hal_mhlo.lowering.tracing import aten
from hal_mhlo.rules.promotion import widen

Cell = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]
"""From the products with the input and with the hidden state, and the state, to the next state: the hidden first."""


def _lstm(given: Tensor, recurrent: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    input_gate, forget_gate, candidate, output_gate = (given + recurrent).chunk(4, 1)
    memory = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return [output_gate.sigmoid() * memory.tanh(), memory]


def _gru(given: Tensor, recurrent: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    size = 2 * state[0].shape[1]
    reset, update = (given[:, :size] + recurrent[:, :size]).sigmoid().chunk(2, 1)
    candidate = (given[:, size:] + reset * recurrent[:, size:]).tanh()
    return [candidate + update * (state[0] - candidate)]


def _run(cell: Cell, x: Tensor, state: list[Tensor], weights: Sequence[Tensor], biased: bool, reverse: bool) -> Any:
    """One direction of one layer: its last state, and its outputs."""
    from_input, from_hidden, *rest = weights
    biases, projections = (rest[:2], rest[2:]) if biased else ([None, None], rest)

    def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        hidden, *others = cell(items[0], linear(state[0], from_hidden, biases[1]), state)
        hidden = linear(hidden, *projections) if projections else hidden
        return [hidden, *others], [hidden]

    outputs = torch.zeros((), dtype=x.dtype).expand(len(x), *state[0].shape)
    final, (outputs,) = scan(step, state, [linear(x, from_input, biases[0])], [outputs], reverse)
    return final, outputs


def _register(op: Any, cell: Cell) -> None:
    @rule(op)
    def layers(
        x: Tensor,
        initial: Tensor | Sequence[Tensor],
        weights: Sequence[Tensor],
        biased: bool,
        depth: int,
        dropout: float,
        training: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Tensor, ...]:
        states = [initial] if isinstance(initial, Tensor) else initial
        sequence, finals, directions = widen(x.transpose(0, int(batch_first))), [], 1 + bidirectional
        share = len(weights) // (depth * directions)
        for layer in range(depth):
            outputs: list[Tensor] = []
            for index in range(layer * directions, (layer + 1) * directions):
                own, start = weights[index * share :][:share], [widen(state[index]) for state in states]
                final, output = _run(cell, sequence, start, [*map(widen, own)], biased, reverse=bool(outputs))
                finals.append(final)
                outputs.append(output)
            sequence = torch.cat(outputs, 2)
        results = (sequence.transpose(0, int(batch_first)), *map(torch.stack, zip(*finals)))
        return tuple(convert(result, x.dtype) for result in results)


_register(aten.lstm.input, _lstm)
_register(aten.gru.input, _gru)
_register(aten.rnn_tanh.input, lambda given, recurrent, state: [(given + recurrent).tanh()])
_register(aten.rnn_relu.input, lambda given, recurrent, state: [(given + recurrent).relu()])
