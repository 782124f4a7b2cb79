"""A model as a pure function from flat tensors to flat tensors."""

from __future__ import annotations

import operator
from contextlib import contextmanager, nullcontext
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor, nn

from hal.errors import OR_FALL_BACK, CompileError
from hal.model.calls import CallSpec
from hal.model.entries import entered
from hal.model.int8 import Int8Weight, as_floats
from hal.model.isolation import is_isolated
from hal.model.results import ResultSpec
from hal.model.shadow import Slot, slots
from hal.model.tree import Flattener, Node, contents


class FlatModule(nn.Module):
    """Runs `model` for one signature. With a `precision`, it converts on the way in and back on the way out."""

    def __init__(self, model: nn.Module, call: CallSpec, results: ResultSpec, precision: torch.dtype | None) -> None:
        super().__init__()
        self.model = entered(model, call.entry)
        self.training = model.training
        self._call = call
        self.results = results
        self._precision = precision

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The flat results, in the model's own dtypes."""
        results = self.compute(inputs)
        if self._precision is None:
            return results
        return tuple(result.to(dtype) for result, dtype in zip(results, self.results.dtypes))

    def compute(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The flat results, in the precision that they were computed in."""
        spec = self.results
        tensors = [in_precision(tensor, self._precision) for tensor in inputs]
        tensors = self._call.with_strides([t.clone() if i in spec.mutated else t for i, t in enumerate(tensors)])
        result, edits, leaves = invoke(self.model, self._call, tensors)
        if (result, edits) != (spec.result, spec.edits) and not _alike((result, edits), (spec.result, spec.edits)):
            raise CompileError(
                "the structure of the model's result, or a Python value in it, depends on tensor values or sizes",
                code="data-dependent",
                help=f"return tensors, and call .item() or .tolist() on them afterwards; {OR_FALL_BACK}",
            )
        return (*(as_floats(leaves[index]) for index in spec.picked), *(tensors[index] for index in spec.mutated))


def _alike(first: Any, second: Any) -> bool:
    """Equal but for dtypes, which a result such as a cache may record, and which follow the precision."""
    if isinstance(first, Node) and first.cls is torch.SymInt:  # Asking fixes the size, so that the number stays right.
        return bool(second.cls is int and first.children[0].value == second.detail)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_alike, first, second))
    return bool(first == second) or (isinstance(first, torch.dtype) and isinstance(second, torch.dtype))


def in_precision(tensor: Tensor, precision: torch.dtype | None) -> Tensor:
    """A floating-point tensor converted to `precision`; any other as it is."""
    convert = precision is not None and tensor.is_floating_point() and tensor.dtype != precision
    if convert and precision and isinstance(tensor, Int8Weight):
        return Int8Weight(tensor.integers, tensor.scale, precision)
    return tensor.to(precision) if convert else tensor


def invoke(
    model: nn.Module, spec: CallSpec, tensors: Sequence[Tensor]
) -> tuple[Node, tuple[tuple[int, Node], ...], list[Tensor]]:
    """Call the model. Returns the result, the edits and the leaves, as `ResultSpec` defines them."""
    args, kwargs, builder = spec.unflatten(tensors)
    before = [contents(container) for container in builder.containers]
    with _state_as_attributes(model, spec.state, list(builder.tensors)) as state, spec.context.applied(is_isolated()):
        with nullcontext() if spec.tracked is None else torch.enable_grad():  # The model may ask which it is.
            result = entered(model, spec.entry)(*args, **kwargs)
        state_after = [vars(slot.module).get(slot.key) for slot in state]
    flattener = Flattener(builder.containers)
    node = flattener.visit(result)
    edits = []
    for number, (container, (keys, old)) in enumerate(zip(builder.containers, before)):
        new_keys, new = contents(container)
        if new_keys != keys or any(map(operator.is_not, old, new)):
            edits.append((number, flattener.visit_contents(container)))
    for name, tensor in zip(spec.state, state_after):
        if not isinstance(tensor, Tensor):
            raise python_state_error([name])
        flattener.tensors.append(tensor)
    return node, tuple(edits), flattener.tensors


def python_state_error(names: Sequence[str]) -> CompileError:
    """The error for a model that remembers something outside its tensors."""
    return CompileError(
        f"forward keeps state in Python attributes, which a compiled model cannot follow: {', '.join(names)}",
        code="python-state",
        help="keep the state in a tensor made in __init__ (register_buffer), or pass it in and return it;"
        f" {OR_FALL_BACK}",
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
