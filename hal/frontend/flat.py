"""A model as a pure function from flat tensors to flat tensors."""

from __future__ import annotations

import operator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from hal._torch.eager import buffers_of
from hal._torch.tracing import is_tracing
from hal.errors import OR_FALL_BACK, CompileError
from hal.frontend.calls import CallSpec
from hal.frontend.effects import Write, python_state_error, recording
from hal.frontend.entries import entered, original_of
from hal.frontend.int8 import Int8Weight, as_floats
from hal.frontend.isolation import is_isolated
from hal.frontend.results import ResultSpec
from hal.frontend.shadow import restore_attributes, slots
from hal.frontend.tensors import agree, view_of
from hal.frontend.tree import Flattener, Node, contents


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
        # A tracer takes `state.data = ...` as a write in place.
        state = self._call.positions[::-1][: len(self._call.state)] if is_tracing() else ()
        written = {*spec.mutated, *state}
        tensors = self._call.with_strides([t.clone() if i in written else t for i, t in enumerate(tensors)])
        if spec.draws_in_python and is_tracing():
            raise python_random_error()
        outcome = invoke(self.model, self._call, tensors)
        leaves, found, expected = outcome.leaves, outcome[:3], (spec.result, spec.edits, spec.writes)
        is_checkable = self._precision is None and not is_tracing()
        same_structure = found == expected or _alike(found, expected)
        if not same_structure or (is_checkable and not _same_repeats(spec, tensors, leaves)):
            raise CompileError(
                "the structure of the model's result, or a Python value in it or that it stores, depends on tensor"
                " values or sizes",
                code="data-dependent",
                help=f"return tensors, and call .item() or .tolist() on them afterwards; {OR_FALL_BACK}",
            )
        return (*(as_floats(leaves[index]) for index in spec.picked), *(tensors[index] for index in spec.mutated))


def python_random_error() -> CompileError:
    """The error for a backend that would fix Python's random numbers at their first values."""
    return CompileError(
        "forward depends on Python's or NumPy's random numbers, which a compiled model cannot draw",
        code="python-state",
        help=f"draw them with torch.rand; {OR_FALL_BACK}",
    )


def _same_repeats(spec: ResultSpec, inputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> bool:
    """Whether each leaf that repeated an input or an earlier leaf still does. The program does not compute repeats."""
    if len(spec.picked) == len(leaves):
        return True
    places = [*inputs, *(leaves[index] for index in spec.picked)]
    return all(leaf is places[at] or agree([leaf], [places[at]], 0.0) for leaf, at in zip(leaves, spec.sources))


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


class Outcome(NamedTuple):
    """What a run of the model gave. `ResultSpec` defines the first three."""

    result: Node
    edits: tuple[tuple[int, Node], ...]
    writes: tuple[Write, ...]
    leaves: list[Tensor]
    written: range
    """The leaves that are in the `writes`."""
    containers: Sequence[Any]
    """The containers in the arguments and the result, to which the `writes` may refer."""

    @property
    def written_tensors(self) -> list[Tensor]:
        """The tensors in the `writes`."""
        return self.leaves[self.written.start : self.written.stop]

    @property
    def own_leaves(self) -> list[Tensor]:
        """All other leaves."""
        return [*self.leaves[: self.written.start], *self.leaves[self.written.stop :]]


def invoke(model: nn.Module, spec: CallSpec, tensors: Sequence[Tensor]) -> Outcome:
    """Call a copy of the model, and undo its effects."""
    args, kwargs, builder = spec.unflatten(tensors)
    before = [contents(container) for container in builder.containers]
    flattener = Flattener(builder.containers)
    with ExitStack() as stack:
        if spec.state or spec.effects or is_tracing():
            stack.enter_context(_with_plain_attributes(model))
        state = stack.enter_context(_with_state(model, spec.state, list(builder.tensors)))
        describe_writes = stack.enter_context(recording(original_of(model), spec.effects))
        with spec.context.applied(is_isolated()), nullcontext() if spec.tracked is None else torch.enable_grad():
            result = entered(model, spec.entry)(*args, **kwargs)
        node = flattener.visit(result)
        edits = []
        for number, (container, (keys, old)) in enumerate(zip(builder.containers, before)):
            new_keys, new = contents(container)
            if new_keys != keys or any(map(operator.is_not, old, new)):
                edits.append((number, flattener.visit_contents(container)))
        first_written = len(flattener.tensors)
        writes = describe_writes(flattener)
        written = range(first_written, len(flattener.tensors))
        leaves = [*flattener.tensors, *state()]
    return Outcome(node, tuple(edits), writes, leaves, written, flattener.containers)


@contextmanager
def _with_plain_attributes(model: nn.Module) -> Iterator[None]:
    restored = restore_attributes(model)
    tensors = [slot.tensor for slot in restored]
    try:
        yield
    finally:
        for (module, attributes, name), tensor in zip(restored, tensors):
            attributes.pop(name, None)
            buffers_of(module)[name] = tensor


@contextmanager
def _with_state(model: nn.Module, names: Sequence[str], tensors: list[Tensor]) -> Iterator[Callable[[], list[Tensor]]]:
    """Put the tensors into the model's own tables, where `parameters()` and `buffers()` find them.

    It gives a function that reads the state after the run.
    """
    every = slots(model) if names else {}
    state = [(name, every[name], every[name].tensor) for name in names]
    parameters: dict[int, Tensor] = {}
    for (_, slot, own), tensor in zip(state, tensors):
        if isinstance(own, nn.Parameter) and not tensor.requires_grad:
            tensor = parameters.setdefault(id(tensor), nn.Parameter(tensor, own.requires_grad))
        slot.holder[slot.key] = tensor
    given = {id(parameters[id(tensor)]): tensor for tensor in tensors if id(tensor) in parameters}

    def read() -> list[Tensor]:
        if lost := [name for name, slot, _ in state if not isinstance(slot.tensor, Tensor)]:
            raise python_state_error(lost)
        found = [slot.tensor for _, slot, _ in state]
        # `parameter.data = ...` points the parameter at other memory, and leaves the given tensor alone.
        return [given[id(t)] if id(t) in given and _is_same(t, given[id(t)]) else t for t in found]

    try:
        yield read
    finally:
        for _, slot, own in state:
            slot.holder[slot.key] = own


def _is_same(parameter: Tensor, tensor: Tensor) -> bool:
    return is_tracing() or view_of(parameter) == view_of(tensor)
