"""Nested Python values as a hashable structure plus a flat list of tensors.

torch's pytree sees only registered types and forgets identity. Models take and return plain objects too,
such as caches, and change them in place; so this walks attributes, and remembers containers.
"""

from __future__ import annotations

import copyreg
import enum
import functools
import inspect
import os
from collections import OrderedDict, UserDict, defaultdict, deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence, TypeVar

import numpy
import torch

from hal.errors import OR_FALL_BACK, InputError

T = TypeVar("T")

MAX_DEPTH = 64

_PLAIN = frozenset({type(None), bool, int, str, torch.dtype, torch.device})
_BASES = (OrderedDict, defaultdict, dict, list, deque, SimpleNamespace, object)


class Node(NamedTuple):
    """One value's structure. `kind` is "tensor", "plain", "constant", "tuple", "container" or "reference"."""

    kind: str
    cls: Any = None
    detail: Any = None
    children: tuple[Any, ...] = ()


class Keys(NamedTuple):
    """Where a container keeps its values: items first, then attributes."""

    items: tuple[Any, ...]
    attributes: tuple[str, ...]
    maxlen: int | None


@dataclass(unsafe_hash=True)
class _Constant:
    """Carries a constant's value without affecting comparisons: its node's `detail` already identifies the value."""

    value: Any = field(compare=False, repr=False)


TENSOR = Node("tensor")


class Flattener:
    """Describes values, collecting their tensors and their mutable containers in order."""

    def __init__(self, containers: Sequence[Any] = ()) -> None:
        self.tensors: list[torch.Tensor] = []
        self.containers = list(containers)
        self._numbers = {id(container): number for number, container in enumerate(containers)}

    def visit(self, value: Any, depth: int = 0) -> Node:
        """Describe one value. A container that was seen before becomes a reference to it."""
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return TENSOR
        cls: Any = type(value)
        if cls in _PLAIN:
            return Node("plain", cls, value)
        if depth > MAX_DEPTH:
            raise InputError(
                f"a value is nested deeper than the limit of {MAX_DEPTH} levels",
                help=f"pass and return tensors in flatter containers; {OR_FALL_BACK}",
            )
        if isinstance(value, tuple):
            return Node("tuple", cls, None, tuple([self.visit(item, depth + 1) for item in value]))
        if id(value) in self._numbers:
            return Node("reference", None, self._numbers[id(value)])
        if _base(cls) is None:
            return constant(value)
        self._numbers[id(value)] = len(self.containers)
        self.containers.append(value)
        return self.visit_contents(value, depth)

    def visit_contents(self, container: Any, depth: int = 0) -> Node:
        """Describe what a container holds, even if it was seen before."""
        keys, values = contents(container)
        return Node("container", type(container), keys, tuple([self.visit(v, depth + 1) for v in values]))


class Builder:
    """The inverse of `Flattener`."""

    def __init__(self, tensors: Iterable[torch.Tensor], containers: Sequence[Any] = ()) -> None:
        self.tensors = iter(tensors)
        self.containers = list(containers)

    def build(self, node: Node) -> Any:
        """Make the value that `node` describes."""
        kind, cls, detail, children = node
        if kind == "tensor":
            return next(self.tensors)
        if kind == "plain":
            return detail
        if kind == "constant":
            return children[0].value
        if kind == "reference":
            return self.containers[detail]
        if kind == "tuple":
            items = [self.build(child) for child in children]
            native = cls is torch.Size or hasattr(cls, "n_sequence_fields")
            return cls(items) if native else tuple.__new__(cls, items)
        container = _base(cls).__new__(cls)
        self.containers.append(container)
        self.fill(container, node)
        return container

    def fill(self, container: Any, node: Node) -> None:
        """Replace a container's contents, bypassing its class's own setters as unpickling would."""
        keys, base = node.detail, _base(type(container))
        values = [self.build(child) for child in node.children]
        items = values[: len(keys.items)]
        if base is list:
            list.__setitem__(container, slice(None), items)
        elif base is deque:
            deque.__init__(container, items, keys.maxlen)
        elif issubclass(base, dict):
            base.clear(container)
            for key, item in zip(keys.items, items):
                base.__setitem__(container, key, item)
        for name in _attributes(container).keys() - set(keys.attributes):
            object.__delattr__(container, name)
        for name, value in zip(keys.attributes, values[len(items) :]):
            if name in slot_names(type(container)):
                object.__setattr__(container, name, value)
            else:
                vars(container)[name] = value


def constant(value: Any) -> Node:
    """The node of a value that is not taken apart."""
    cls = type(value)
    return Node("plain", cls, value) if cls in _PLAIN else Node("constant", cls, _identity(value), (_Constant(value),))


def is_container(cls: type) -> bool:
    """Whether a `Builder` can make instances of `cls`."""
    return _base(cls) is not None


def contents(container: Any) -> tuple[Keys, list[Any]]:
    """A mutable container's keys and values."""
    items: dict[Any, Any] = {}
    if isinstance(container, dict):
        items = dict(_base(type(container)).items(container))
    elif isinstance(container, (list, deque)):
        items = dict(enumerate(container))
    attributes = _attributes(container)
    maxlen = container.maxlen if isinstance(container, deque) else None
    return Keys(tuple(items), tuple(attributes), maxlen), [*items.values(), *attributes.values()]


def paths(node: Node, prefix: str) -> Iterator[tuple[str, Node]]:
    """The name and node of each tensor and constant, in order, such as "cache.layers[0].keys"."""
    if node.kind == "tuple":
        fields = getattr(node.cls, "_fields", None)
        steps = [f".{name}" for name in fields] if fields else [f"[{i}]" for i in range(len(node.children))]
    elif node.kind == "container":
        named = node.detail.attributes
        steps = [f".{key}" if key in named else f"[{key!r}]" for key in node.detail.items]
        steps += [f".{name}" for name in named]
    else:
        if node.kind != "reference":
            yield prefix, node
        return
    for step, child in zip(steps, node.children):
        yield from paths(child, prefix + step)


def _cached_by_class(function: Callable[[type], T]) -> Callable[[Any], T]:
    return functools.lru_cache(maxsize=1024)(function)


def _attributes(container: Any) -> dict[str, Any]:
    found = getattr(container, "__dict__", {})
    if isinstance(container, UserDict):
        # A subclass may also hold native objects, which differ in every call.
        return {"data": found["data"]} if "data" in found else {}
    slots = slot_names(type(container))
    if not slots:
        return found
    return {**found, **{name: getattr(container, name) for name in slots if hasattr(container, name)}}


@_cached_by_class
def slot_names(cls: type) -> tuple[str, ...]:
    """The attributes that the class's instances keep outside `__dict__`."""
    names = tuple(copyreg._slotnames(cls))  # type: ignore[attr-defined]
    return (*names, "default_factory") if issubclass(cls, defaultdict) else names


@_cached_by_class
def _base(cls: type) -> Any:
    """The built-in type that can make a blank instance of `cls`, or None if its instances are opaque."""
    opaque = (enum.Enum, torch.nn.Module, os.PathLike, type, torch.SymInt, torch.SymFloat, torch.SymBool)
    if cls is object or issubclass(cls, opaque):
        return None
    base: Any = next(base for base in _BASES if issubclass(cls, base))
    if base is not object:
        return base
    native = [c for c in cls.__mro__[:-1] if inspect.isbuiltin(vars(c).get("__new__"))]
    return object if not native and (cls.__dictoffset__ or slot_names(cls)) else None


def _identity(value: Any) -> Any:
    """A key that is equal for equal constants. Floats go by their text, since 0.0 == -0.0 and nan != nan."""
    if isinstance(value, (float, complex, slice, numpy.generic, torch.SymInt, torch.SymFloat, torch.SymBool)):
        return repr(value)
    if isinstance(value, numpy.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, (set, bytearray)):
        return frozenset(value) if isinstance(value, set) else bytes(value)
    try:
        hash(value)
    except TypeError:
        raise InputError(
            f"hal cannot pass a {type(value).__name__} into or out of a compiled model",
            help=f"use tensors, numbers and strings, in containers or plain objects; {OR_FALL_BACK}",
        ) from None
    return value
