"""One call of a model: its flat tensors, and the signature that picks a compiled variant."""

from __future__ import annotations

import inspect
from typing import Any, Collection, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from hal.errors import InputError, suggest
from hal.model.shadow import Slot
from hal.model.tree import Builder, Flattener, Node, paths

_NO_DEFAULT = inspect.Parameter.empty


class Form(NamedTuple):
    """How to turn flat tensors back into a call."""

    names: tuple[str, ...]
    arguments: tuple[Node, ...]
    keywords: frozenset[str]
    state: tuple[str, ...]
    """Names of the model's tensors that forward changes. They follow the arguments' tensors."""
    positions: tuple[int, ...]
    """For each of those tensors, its place in the flat list, where one that is repeated may stand once."""

    def leaves(self) -> list[tuple[str, Node]]:
        """The arguments' tensors and constants, by name."""
        return [leaf for name, node in zip(self.names, self.arguments) for leaf in paths(node, name)]

    def tensor_names(self) -> tuple[str, ...]:
        """A name for each flat tensor."""
        every = [name for name, node in self.leaves() if node.kind == "tensor"]
        every += [f"self.{name}" for name in self.state]
        first: dict[int, str] = {}
        for position, name in zip(self.positions, every):
            first.setdefault(position, name)
        return tuple(first.values())


class Call(NamedTuple):
    """A call, taken apart."""

    signature: Any
    form: Form
    tensors: list[Tensor]
    containers: list[Any]

    def describe(self) -> dict[str, str]:
        """The signature for people: each tensor's spec and each constant's value, by name."""
        specs = dict(zip(self.form.tensor_names(), map(spec_of, self.tensors)))
        for name, node in self.form.leaves():
            if node.kind != "tensor":
                specs[name] = f"{node.detail if node.kind == 'plain' else node.children[0].value!r:.60}"
        return specs


class _Binding(NamedTuple):
    names: tuple[str, ...]
    order: tuple[int, ...]
    defaults: tuple[Any, ...]
    keywords: frozenset[str]


class Binder:
    """Takes calls apart, so that position or keyword, and the keywords' order, make no difference."""

    def __init__(self, model: nn.Module) -> None:
        self._model_name = type(model).__name__
        self._bindings: dict[tuple[Any, ...], _Binding] = {}
        try:
            self.signature = inspect.signature(model.forward)
        except (TypeError, ValueError):
            self.signature = inspect.signature(lambda *args, **kwargs: None)

    def names(self, count: int) -> list[str]:
        """Names for the first `count` positional arguments."""
        parameters = self.signature.parameters.values()
        named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
        return (named + [f"{rest}[{index}]" for index in range(count)])[:count]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], state: Mapping[str, Slot], mutating: bool) -> Call:
        """Take a call apart. A repeated tensor counts as separate inputs, unless the model is `mutating`."""
        shape = (len(args), *kwargs)
        binding = self._bindings.get(shape) or self._bindings.setdefault(shape, self._plan(args, kwargs))
        values = (*args, *kwargs.values())
        flattener = Flattener()
        nodes, significant = [], []
        for name, index, default in zip(binding.names, binding.order, binding.defaults):
            node = flattener.visit(values[index])
            nodes.append(node)
            if values[index] is not default:
                significant.append((name, node))
        tensors = flattener.tensors + [slot.tensor for slot in state.values()]
        try:
            kinds = tuple([(tensor.shape, tensor.dtype, tensor.device, tensor.layout) for tensor in tensors])
        except RuntimeError as error:
            raise InputError("hal cannot pass nested tensors", help="pad them to one shape") from error
        positions = tuple(range(len(tensors)))
        if mutating:
            tensors, positions = _merge_repeats(tensors)
        form = Form(binding.names, tuple(nodes), binding.keywords, tuple(state), positions)
        return Call((tuple(significant), kinds, positions), form, tensors, flattener.containers)

    def order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[int, ...]:
        """For each argument as `bind` lists them, its place among the positional values and then the keywords'."""
        return self._plan(args, kwargs).order

    def _plan(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Binding:
        parameters = self.signature.parameters
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError as error:
            unknown = [name for name in kwargs if name not in parameters]
            if unknown and not any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
                problem, hint = f"it has no argument {unknown[0]!r}", suggest(unknown[0], parameters)
            else:
                problem, hint = str(error), f"its arguments are: {', '.join(parameters) or 'none'}"
            raise InputError(
                f"the inputs do not fit {self._model_name}.forward: {problem}", help=hint, stage="inputs"
            ) from error
        given = [*self.names(len(args)), *kwargs]
        rank = {name: index for index, name in enumerate(parameters)}
        by_keyword = sorted(range(len(args), len(given)), key=lambda index: rank.get(given[index], len(rank)))
        order = (*range(len(args)), *by_keyword)
        names = tuple(given[index] for index in order)
        defaults = [parameters[name].default if name in parameters else _NO_DEFAULT for name in names]
        simple = tuple(d if d is None or isinstance(d, bool) else _NO_DEFAULT for d in defaults)
        return _Binding(names, order, simple, frozenset(kwargs))


def copied_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Arguments that share neither tensors nor containers with the caller's."""
    flattener = Flattener()
    node = flattener.visit((list(args), dict(kwargs)))
    return Builder([tensor.detach().clone() for tensor in flattener.tensors]).build(node)


def spec_of(tensor: Tensor) -> str:
    """A tensor's dtype and shape, as in a config's `inputs`."""
    device = "" if tensor.device.type == "cpu" else f" on {tensor.device}"
    return f"{str(tensor.dtype).replace('torch.', '')}[{','.join(map(str, tensor.shape))}]{device}"


def plain(tensor: Tensor) -> Tensor:
    """The tensor as executables take it: contiguous, with no gradient and no lazy sign or conjugate."""
    if tensor.is_contiguous() and not (tensor.requires_grad or tensor.is_neg() or tensor.is_conj()):
        return tensor
    return tensor.detach().contiguous().resolve_conj().resolve_neg()


def refuse_exotic(call: Call) -> None:
    """Raise for tensors that have no dense values to pass."""
    for name, tensor in zip(call.form.tensor_names(), call.tensors):
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            raise InputError(
                f"the input {name} is a sparse, quantized or meta tensor",
                help="pass a dense tensor with values, such as tensor.to_dense()",
            )


def refuse_views(call: Call) -> None:
    """For a model that uses as_strided: raise for an input that lies otherwise in its storage than a copy would."""
    for index, tensor in enumerate(call.tensors):
        if tensor.storage_offset() or not tensor.is_contiguous():
            raise InputError(
                f"the model uses as_strided, and {call.form.tensor_names()[index]} is a strided or offset view",
                help="pass tensor.clone(memory_format=torch.contiguous_format)",
            )


def refuse_overlap(call: Call, mutated: Collection[int]) -> None:
    """Raise if a tensor that forward writes shares memory with a different view among the inputs."""
    spans = [_span(tensor) for tensor in call.tensors]
    for index in mutated:
        for other, (start, end) in enumerate(spans):
            if other != index and max(start, spans[index][0]) < min(end, spans[index][1]):
                names = call.form.tensor_names()
                raise InputError(
                    f"forward writes to {names[index]}, which shares memory with {names[other]}",
                    code="overlapping-inputs",
                    help=f"pass {names[other]}.clone()",
                )


def _span(tensor: Tensor) -> tuple[int, int]:
    if tensor.numel() == 0:
        return 0, 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _merge_repeats(tensors: list[Tensor]) -> tuple[list[Tensor], tuple[int, ...]]:
    places: dict[Any, int] = {}
    unique: list[Tensor] = []
    positions: list[int] = []
    for tensor in tensors:
        dense = tensor.layout == torch.strided and tensor.numel() > 0
        view = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if dense else len(positions)
        if view not in places:
            places[view] = len(unique)
            unique.append(tensor)
        positions.append(places[view])
    return unique, tuple(positions)
