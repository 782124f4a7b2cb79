"""Tracing a repeated layer once.

The first layer of a group is traced as usual, and its calls of torch are recorded: it is the *template*. A later layer
runs its Python too, so hooks and caches see no difference; but its calls are only compared with the template's, and
answered with placeholders. A `repeat` node stands for that layer, until `unrolling.py` copies the template there.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from hal._torch.eager import (
    any_autocast,
    storage_identity,
    tree_flatten,
    tree_unflatten,
    version_and_shape_of,
    without_function_mode,
)
from hal._torch.tracing import Placeholder, expression_of, is_traced_without_value
from hal.frontend.shadow import slots
from hal.frontend.tree import constant
from hal.graph.nodes import SYMBOLIC
from hal.graph.passes.repeats.unrolling import Diverged, mark, repeat

_MIN_RESULTS = 3
"""A layer that makes fewer tensors is traced as quickly as a `repeat` node."""
_METADATA_QUERIES = (
    *("__get__", "__len__", "dim", "element_size", "ndimension", "numel", "size", "stride"),
    *("is_complex", "is_contiguous", "is_floating_point"),
)
_WITHOUT_RESULT = ("__setitem__", "_assert")
_MIN_LAYERS = 3
_SETTING_TYPES = (bool, int, float, str, type(None))


class _TensorId(NamedTuple):
    """Identifies a tensor by the order in which a layer first used or made it."""

    number: int


class _Call(NamedTuple):
    function: Any
    arguments: Any
    results: list[Any]
    structure: Any
    """How the results are nested; None if they are metadata, such as a shape."""


class Repeats(TorchFunctionMode):
    """Patches the model's repeated layers, so that only the first of each group is traced when `forward` runs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model_forward = model.forward
        self._diverged = False
        self._layer: Callable[[Any, Any, Any], Any] | None = None
        for group in repeated_layers(model):
            templates: list[_Template] = []
            for path, layer in group.items():
                wrapper = functools.partial(self._layer_forward, templates, path, layer.forward)
                vars(layer)["forward"] = functools.update_wrapper(wrapper, layer.forward)

    def forward(self, *inputs: Tensor) -> Any:
        """Run the model's forward."""
        with self:
            results = self._model_forward(*inputs)
        if self._diverged:  # The model may have caught the exception.
            raise Diverged("a layer is not like the first of its kind")
        return _traced(results)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _traced(args), _traced(kwargs or {})
        try:
            return function(*args, **kwargs) if self._layer is None else self._layer(function, args, kwargs)
        except Diverged:
            self._diverged = True
            raise

    def _layer_forward(self, templates: list[_Template], path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, (Tensor, tuple))]  # Lists may grow.
        arguments = [leaf for leaf in _leaves(_traced(given)) if isinstance(leaf, Tensor)]
        if self._layer is not None or not arguments:
            return forward(*args, **kwargs)
        with without_function_mode(self):
            metadata = list(map(_metadata, arguments))
            template = next((each for each in templates if list(map(_metadata, each.arguments)) == metadata), None)
            layer: _Template | _Replay | None = None
            if template is None:
                layer = _Template(path, arguments)
                templates.append(layer)
            elif template.end is not None:
                layer = _Replay(template, path)
        self._layer = layer.call if layer else None
        try:
            result = forward(*args, **kwargs)
            if layer is not None:
                with without_function_mode(self):
                    layer.finish()
        except BaseException:
            self._diverged = True
            raise
        finally:
            self._layer = None
        return result


class _Template:
    """Traces the first layer of a group, and records its calls."""

    def __init__(self, path: str, arguments: list[Tensor]) -> None:
        self.path, self.arguments = path, arguments
        self.calls: list[_Call] = []
        self.tensors: list[Tensor] = []
        self.versions: dict[int, int] = {}
        """Each tensor's version counter: at its first use if it came from outside, or else at the layer's end."""
        self.given: list[int] = []
        """The numbers of the tensors that came from outside the layer, such as its weights."""
        self.inputs: list[Tensor] = []
        """The given tensors, as the graph takes them."""
        self.end: Tensor | None = None
        """The mark after the template's nodes. None if the layer cannot be repeated."""
        self._begin = mark(arguments[0])
        self._numbers: dict[int, _TensorId] = {}
        self._repeatable = True

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        arguments = fx.node.map_aggregate((args, kwargs), lambda value: self._numbered(value, given=True))
        result, name = function(*args, **kwargs), getattr(function, "__name__", "")
        leaves, structure = tree_flatten(result)
        if leaves and all(isinstance(leaf, Tensor) for leaf in leaves):
            call = _Call(function, arguments, [self._numbered(leaf, given=False) for leaf in leaves], structure)
        else:
            call = _Call(function, arguments, [result], None)
            self._repeatable &= name in _METADATA_QUERIES or (result is None and name.startswith(_WITHOUT_RESULT))
        self._repeatable &= not any_autocast()
        self.calls.append(call)
        return result

    def finish(self) -> None:
        versions = {number: _version(tensor) for number, tensor in enumerate(self.tensors)}
        only_reads = self.versions.items() <= versions.items()
        if self._repeatable and only_reads and len(self.tensors) - len(self.given) >= _MIN_RESULTS:
            self.versions, self.end = versions, mark(self._begin)
            self.inputs = _unwrapped(self.tensors[number] for number in self.given)

    def _numbered(self, value: Any, given: bool) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._numbers:
            number = len(self.tensors)
            self._numbers[id(value)] = _TensorId(number)
            self.tensors.append(value)
            if given:
                self.given.append(number)
                self.versions[number] = _version(value)
                self._repeatable &= is_traced_without_value(value)
        return self._numbers[id(value)]


class _Replay:
    """Runs a later layer without tracing it, and raises `Diverged` unless its calls are the template's."""

    def __init__(self, template: _Template, path: str) -> None:
        self._template, self._path = template, path
        self._calls = iter(template.calls)
        self._given: dict[int, Tensor] = {}
        self._numbers: dict[int, _TensorId] = {}
        self._made: weakref.WeakValueDictionary[int, Placeholder] = weakref.WeakValueDictionary()
        self._count = 0

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        call, arguments = next(self._calls, None), fx.node.map_aggregate((args, kwargs), self._numbered)
        if (
            call is None
            or function != call.function
            or any_autocast()
            or _comparable(arguments) != _comparable(call.arguments)
        ):
            name = getattr(function, "__name__", function)
            raise Diverged(f"{self._path} calls {name} otherwise than {self._template.path}")
        if call.structure is None:
            return call.results[0]
        return tree_unflatten([self._result(number) for (number,) in call.results], call.structure)

    def finish(self) -> None:
        """Give the placeholders that have outlived the layer their traced tensors."""
        template, alive = self._template, dict(sorted(self._made.items()))
        given, results = ([template.tensors[number] for number in numbers] for numbers in (self._given, alive))
        storages = list(map(storage_identity, results))
        aliased = len({*storages} - {*map(storage_identity, given)}) < len(results)
        written = any(_version(template.tensors[n]) != template.versions[n] for n in (*self._given, *alive))
        offset = any(_comparable_value(result.storage_offset()) != _comparable_value(0) for result in results)
        if next(self._calls, None) or aliased or written or offset or not results:
            raise Diverged(f"{self._path} ends otherwise than {template.path}, or its results are views")
        instead = _unwrapped(self._given.values())
        traced = repeat(template.end, template.inputs, results, instead, template.path, self._path)
        for placeholder, tensor in zip(alive.values(), traced):
            placeholder.traced = tensor

    def _numbered(self, value: Any) -> Any:
        if isinstance(value, Placeholder):
            return _TensorId(value.number)
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._numbers:
            number, template = self._count, self._template
            expected = number in template.given and is_traced_without_value(value)
            if not expected or _metadata(value) != _metadata(template.tensors[number]):
                raise Diverged(f"{self._path} takes other tensors than {template.path}")
            self._given[number], self._numbers[id(value)], self._count = value, _TensorId(number), number + 1
        return self._numbers[id(value)]

    def _result(self, number: int) -> Tensor:
        if number in self._given:
            return self._given[number]
        self._count = max(self._count, number + 1)
        return self._made.setdefault(number, Placeholder(number, self._template.tensors[number].device))


def _leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    fx.node.map_aggregate(value, leaves.append)
    return leaves


def _unwrapped(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The graph takes a quantized weight as the tensors inside it."""
    leaves = []
    for tensor in tensors:
        names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
        leaves += _unwrapped(getattr(tensor, name) for name in names) if names else [tensor]
    return leaves


def _traced(value: Any) -> Any:
    """The value, with each placeholder of a finished layer replaced by its traced tensor."""
    if not any(isinstance(leaf, Placeholder) and leaf.traced is not None for leaf in _leaves(value)):
        return value
    return fx.node.map_aggregate(
        value, lambda leaf: leaf.traced if isinstance(leaf, Placeholder) and leaf.traced is not None else leaf
    )


def _version(tensor: Tensor) -> int:
    return int(version_and_shape_of(tensor)[0])


def _metadata(tensor: Tensor) -> Sequence[Any]:
    sizes = (
        (*tensor.shape, *tensor.stride(), tensor.storage_offset()) if tensor.layout == torch.strided else [id(tensor)]
    )
    return type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, *map(_comparable_value, sizes)


def _comparable(arguments: Any) -> Any:
    """Arguments in a form that `==` compares. Never cache it: the tracer goes on learning which symbols are equal."""
    return fx.node.map_aggregate(arguments, _comparable_value)


def _comparable_value(value: Any) -> Any:
    if not isinstance(value, SYMBOLIC):
        return constant(value)
    expression = expression_of(value)
    return constant(int(expression)) if expression.is_Integer else expression


def repeated_layers(model: nn.Module, prefix: str = "") -> Iterator[dict[str, nn.Module]]:
    """Groups of similar layers within one list, by path. This is a guess, which tracing then checks."""
    children = {f"{prefix}{name}": child for name, child in model.named_children()}
    groups = list(_similar(children)) if isinstance(model, (nn.ModuleList, nn.Sequential)) else []
    yield from groups
    for path, child in children.items():
        if not any(path in group for group in groups):
            yield from repeated_layers(child, f"{path}.")


def _similar(layers: dict[str, nn.Module]) -> Iterator[dict[str, nn.Module]]:
    blocks = {path: _structure(layer) for path, layer in layers.items() if any(True for _ in layer.children())}
    for paths in _grouped(blocks):
        settings = {path: _settings(layers[path]) for path in paths}
        # A setting that differs in every layer is the layer's index, which mostly just picks its slot of a KV cache.
        unique = {key for key in settings[paths[0]] if len({settings[path].get(key) for path in paths}) == len(paths)}
        shared = {path: tuple(item for item in settings[path].items() if item[0] not in unique) for path in paths}
        yield from ({path: layers[path] for path in group} for group in _grouped(shared))


def _grouped(keys: dict[str, Any]) -> list[list[str]]:
    groups = defaultdict(list)
    for path, key in keys.items():
        groups[key].append(path)
    return [paths for paths in groups.values() if len(paths) >= _MIN_LAYERS]


def _structure(layer: nn.Module) -> Any:
    modules = tuple((name, type(module)) for name, module in layer.named_modules())
    return modules, tuple((name, slot.tensor.shape, slot.tensor.dtype) for name, slot in slots(layer).items())


def _settings(layer: nn.Module) -> dict[tuple[str, str], str]:
    return {
        (name, key): repr(value)
        for name, module in layer.named_modules()
        for key, value in vars(module).items()
        if all(isinstance(each, _SETTING_TYPES) for each in (value if isinstance(value, (tuple, list)) else [value]))
    }
