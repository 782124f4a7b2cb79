"""How one signature's flat tensors relate to the model's own arguments and results."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor

from hal.model.calls import Call, Form
from hal.model.flat import Outcome
from hal.model.shadow import Slot
from hal.model.tree import Builder

Cut = Tuple[int, int, int, int]
"""A place among the flat inputs and results, its dimension, its bucket table, and its size less the padded length."""


class Layout(NamedTuple):
    """All that the core knows of a variant, apart from its executable."""

    form: Form
    outcome: Outcome
    inputs: Sequence[Tensor]
    loss: int = 0
    cuts: tuple[Cut, ...] = ()


def conclude(
    layout: Layout, call: Call, results: list[Tensor], state: Mapping[str, Slot], lengths: Sequence[int] = ()
) -> Any:
    """Apply a call's side effects, and return what the model would. `lengths` are those before padding."""
    outcome = layout.outcome
    if outcome.mutated:
        with torch.no_grad():
            for index, result in zip(outcome.mutated, results[len(outcome.picked) :]):
                _write(call.tensors[index], result)
    pool = call.tensors + results
    for place, dim, group, extra in layout.cuts if lengths else ():
        pool[place] = pool[place].narrow(dim, 0, max(lengths[group] + extra, 0)).contiguous()
    builder = Builder([pool[source] for source in outcome.sources], call.containers)
    value = builder.build(outcome.structure.result)
    for number, node in outcome.structure.edits:
        builder.fill(call.containers[number], node)
    for slot, tensor in zip(state.values(), builder.tensors):
        if tensor is not slot.tensor:
            slot.holder[slot.key] = tensor.clone()
    return value


def _write(tensor: Tensor, value: Tensor) -> None:
    if tensor.shape != value.shape:
        tensor.resize_(value.shape)
    tensor.copy_(value)
