"""A model as a pure function from flat tensors to flat tensors."""

from __future__ import annotations

import operator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from hal.errors import CompileError
from hal.model.calls import Form
from hal.model.shadow import Slot, slots
from hal.model.tree import Builder, Flattener, Node, contents, paths


class Structure(NamedTuple):
    """A call's result, and the new contents of each input container that it changed, by number."""

    result: Node
    edits: tuple[tuple[int, Node], ...]

    def tensor_names(self, form: Form) -> list[str]:
        """A name for each tensor that `invoke` returns."""
        leaves = list(paths(self.result, "output"))
        leaves += [leaf for _, node in self.edits for leaf in paths(node, f"the {node.cls.__name__} argument")]
        return [name for name, node in leaves if node.kind == "tensor"] + [f"self.{n}" for n in form.state]


@dataclass(frozen=True)
class Outcome:
    """What a call gives, and how that maps to flat results: the `picked` tensors, then the `mutated` inputs."""

    structure: Structure
    picked: tuple[int, ...]
    """Which of `invoke`'s tensors are computed: not an input passed through, nor a repeat."""
    mutated: tuple[int, ...]
    sources: tuple[int, ...]
    """For each of `invoke`'s tensors, its place among the flat inputs followed by the flat results."""
    names: tuple[str, ...]
    dtypes: tuple[torch.dtype, ...]
    devices: tuple[torch.device, ...]
    reads_storage: bool = False


class FlatModule(nn.Module):
    """Runs `model` for one call form. With a `precision`, it converts on the way in and back on the way out."""

    def __init__(self, model: nn.Module, form: Form, outcome: Outcome, precision: torch.dtype | None) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self._form = form
        self._outcome = outcome
        self._precision = precision

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The flat results, in the model's own dtypes."""
        results = self.compute(inputs)
        if self._precision is None:
            return results
        return tuple(result.to(dtype) for result, dtype in zip(results, self._outcome.dtypes))

    def compute(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The flat results, in the precision that they were computed in."""
        outcome = self._outcome
        tensors = [in_precision(tensor, self._precision) for tensor in inputs]
        for index in outcome.mutated:
            tensors[index] = tensors[index].clone()
        structure, leaves = invoke(self.model, self._form, tensors)
        if structure != outcome.structure and not _alike(structure, outcome.structure):
            raise CompileError(
                "the structure of the model's result, or a Python value in it, depends on tensor values",
                code="data-dependent",
                help="return tensors, not numbers or lists read from them with .item() or .tolist()",
            )
        return (*(leaves[index] for index in outcome.picked), *(tensors[index] for index in outcome.mutated))


def _alike(first: Any, second: Any) -> bool:
    """Equal but for dtypes, which a result such as a cache may record, and which follow the precision."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_alike, first, second))
    return bool(first == second) or (isinstance(first, torch.dtype) and isinstance(second, torch.dtype))


def in_precision(tensor: Tensor, precision: torch.dtype | None) -> Tensor:
    """A floating-point tensor converted to `precision`; any other as it is."""
    convert = precision is not None and tensor.is_floating_point() and tensor.dtype != precision
    return tensor.to(precision) if convert else tensor


def invoke(model: nn.Module, form: Form, tensors: Sequence[Tensor]) -> tuple[Structure, list[Tensor]]:
    """Call the model. Returns the structure, and its tensors followed by the model's state afterwards."""
    builder = Builder([tensors[position] for position in form.positions])
    values = {name: builder.build(node) for name, node in zip(form.names, form.arguments)}
    before = [contents(container) for container in builder.containers]
    with _state_as_attributes(model, form.state, list(builder.tensors)) as state:
        result = model(
            *[value for name, value in values.items() if name not in form.keywords],
            **{name: value for name, value in values.items() if name in form.keywords},
        )
        state_after = [vars(slot.module).get(slot.key) for slot in state]
    flattener = Flattener(builder.containers)
    node = flattener.visit(result)
    edits = []
    for number, (container, (keys, old)) in enumerate(zip(builder.containers, before)):
        new_keys, new = contents(container)
        if new_keys != keys or any(map(operator.is_not, old, new)):
            edits.append((number, flattener.visit_contents(container)))
    for name, tensor in zip(form.state, state_after):
        if not isinstance(tensor, Tensor):
            raise python_state_error([name])
        flattener.tensors.append(tensor)
    return Structure(node, tuple(edits)), flattener.tensors


def python_state_error(names: Sequence[str]) -> CompileError:
    """The error for a model that remembers something outside its tensors."""
    return CompileError(
        f"forward keeps state in Python attributes, which a compiled model cannot follow: {', '.join(names)}",
        code="python-state",
        help="keep the state in a tensor made in __init__ (register_buffer), or pass it in and return it",
    )


@contextmanager
def _state_as_attributes(model: nn.Module, names: Sequence[str], tensors: list[Tensor]) -> Iterator[list[Slot]]:
    """As plain attributes, the tensors are not the tracer's to manage, and may be assigned to freely."""
    every = slots(model) if names else {}
    state = [every[name] for name in names]
    saved: list[tuple[dict[str, Any], dict[str, Any]]] = [(slot.holder, dict(slot.holder)) for slot in state]
    for slot, tensor in zip(state, tensors):
        del slot.holder[slot.key]
        vars(slot.module)[slot.key] = tensor
    try:
        yield state
    finally:
        for slot in state:
            vars(slot.module).pop(slot.key, None)
        for holder, content in saved:
            holder.clear()
            holder.update(content)
