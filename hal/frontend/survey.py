"""A survey: every value that can be reached from a model's attributes, as it stands at one moment."""

from __future__ import annotations

import enum
import functools
import itertools
import operator
import random
import re
import types
from collections import OrderedDict, deque
from typing import Any, Callable, Collection, Container, Iterable, Iterator, NamedTuple, Optional, Tuple

import numpy
import torch
from torch import Tensor, nn

from hal._torch.eager import GLOBAL_HOOKS, HOOK_TABLES, MODULE_TABLES, RNN_WEIGHT_LISTS
from hal.frontend.effects import Effect, locations_of
from hal.frontend.isolation import GLOBAL_GENERATORS
from hal.frontend.paths import (
    EVERY_MODULE,
    MISSING,
    PLAIN,
    Attribute,
    Field,
    ModuleKey,
    Path,
    Position,
    Variable,
    is_from_library,
    is_from_torch,
    settings_of,
    variable_of,
    variables_of,
)
from hal.frontend.shadow import ATTRIBUTE_BUFFERS, own_attributes, slots, trained_by_hand
from hal.frontend.tensors import inner_names, tensors_in, view_of
from hal.frontend.tree import slot_names
from hal.frontend.watching import ContentMarks, WriteMarks

MAX_DEPTH = 16
MAX_VALUES = 10_000
"""For each attribute of a module. Past either limit, a container's items are compared only by identity."""

STRUCTURE = (*MODULE_TABLES[:3], *HOOK_TABLES)
"""The attributes that every call of a module depends on."""
structure_of = operator.itemgetter(*STRUCTURE)

_BOOKKEEPING = {*vars(nn.Module()), *RNN_WEIGHT_LISTS, ATTRIBUTE_BUFFERS}.difference(STRUCTURE, ["training"])
# Objects of these packages hold caches and registries, not a model's settings.
_OPAQUE = re.compile(
    r"hal\.(api|jobs|dispatch|runtime|store|graph|frontend)|torch\.(_|library|fx\.graph$)"
    r"|(logging|threading|typing|enum)\b"
)
_INNER = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_CONTAINERS = (dict, set, list, deque)


class Place(NamedTuple):
    """Where a value is kept: `get(holder, key)` gives the value that is there now."""

    get: Callable[[Any, Any], Any]
    holder: Any
    key: Any
    cls: type | None = None
    """If the holder is a class's `__dict__`, that class."""


Part = Tuple[Any, Any, Optional[Place]]
"""A value inside another: the step of the path that leads to it, the value, and its place."""


class Entry(NamedTuple):
    """A surveyed value. Values with equal `fact`s compile to the same code. A container's fact holds only its keys."""

    fact: Any
    value: Any
    place: Place | None
    items: Any = None
    """The mutable container or `__dict__` that holds the value's parts, if there is one."""
    outline: Any = None
    """The keys of `items`, or its length; or a copy of `items`, if the value is `unlisted`."""


class Survey:
    """`entries` has each value by path. A weight's fact is its name, shape and dtype; `weights` detects writes to it.

    What calls change is left out: the values of the `state` tensors, and the locations of the `effects`.
    """

    def __init__(
        self,
        model: nn.Module,
        state: Collection[str] = (),
        effects: Collection[Effect] = (),
        keeps_modes: bool = False,
        marks: type[WriteMarks] = WriteMarks,
        constant_marks: type[WriteMarks] = WriteMarks,
    ) -> None:
        self.modules = dict(model.named_modules())
        self.classes = list(map(type, self.modules.values()))
        self.namespaces = [*map(vars, self.modules.values()), *map(vars, dict.fromkeys(self.classes))]
        self.sizes = list(map(len, self.namespaces))
        written = locations_of(model, effects)
        self._skipped = {(id(each.holder), each.key) for each in written}
        self._appended_to = {id(each.read()) for each in written if isinstance(each.read(), (set, list, deque))}
        every = {name: s for name, s in slots(model).items() if (id(s.holder), s.key) not in self._skipped}
        self.weights = marks([slot.tensor for name, slot in every.items() if name not in state])
        self.state = [slot for name, slot in every.items() if name in state]
        # Comparing tables would miss a one-element tensor that an equal one has replaced, and trip over state.
        apart = {id(slot.module) for name, slot in every.items() if name in state or slot.tensor.numel() == 1}
        self.structure = {
            name: tuple(map(dict, structure_of(vars(module))))
            for name, module in self.modules.items()
            if id(module) not in apart
        }
        """By module, copies of its tables in `STRUCTURE`, where those can be compared whole."""
        self.entries: dict[Path, Entry] = {}
        self.links: dict[Path, Path] = {}
        """For a second path to a value, the path under which its parts are listed."""
        self.unlisted: set[Path] = set()
        """The values that are too large or too deep for their parts to be listed."""
        self.constants: dict[Path, WriteMarks | ContentMarks] = {}
        """Arrays and the like, and tensors outside the modules' own slots. A graph holds these by value."""
        self._keeps_modes, self._constant_marks = keeps_modes, constant_marks
        self._seen: dict[int, Path] = {}
        self._names: dict[int, Any] = {id(module): name for name, module in self.modules.items()}
        self._module_names = dict(self._names)
        first_names: dict[Any, str] = {}
        for name, slot in every.items():
            for path, tensor in tensors_in(name, slot.tensor).items():
                self._names[id(tensor)] = None if name in state else first_names.setdefault(view_of(tensor), path)
        for root, value, place in self._without_effects(self._roots()):
            self._budget = MAX_VALUES
            self._visit((root,), value, place)
        by_hand = trained_by_hand(model)
        for name, module in () if keeps_modes else self.modules.items():  # The others compile as in eval().
            if entry := self.entries.get(mode := ((name, "training"),)):
                self.entries[mode] = entry._replace(fact=repr(id(module) in by_hand))

    def gradient_leaves(self, paths: Container[Path] | None = None) -> list[Tensor]:
        """The constants that autograd accumulates gradients in, such as a vector that a hook adds."""
        values = (self.entries[path].value for path in self.constants if paths is None or path in paths)
        return [value for value in values if isinstance(value, Tensor) and value.requires_grad and value.is_leaf]

    def _roots(self) -> Iterator[Part]:
        for name, module in self.modules.items():
            for key, value in own_attributes(module).items():
                if key not in _BOOKKEEPING:
                    yield (name, key), value, Place(dict.get, vars(module), key) if vars(module)[key] is value else None
        for cls in {cls: None for module in self.modules.values() for cls in classes_of(type(module))}:
            yield from (((cls, step.name), value, place) for step, value, place in _class_attributes(cls))
        yield from (((EVERY_MODULE, str(index)), table, None) for index, table in enumerate(GLOBAL_HOOKS))

    def _without_effects(self, parts: Iterable[Part]) -> list[Part]:
        """The parts, apart from those that effects write to."""
        if not self._skipped:
            return list(parts)
        return [(s, v, at) for s, v, at in parts if not (at and (id(at.cls or at.holder), at.key) in self._skipped)]

    def _visit(self, path: Path, value: Any, place: Place | None) -> None:
        # The first two cases are shortcuts, for most of a module's attributes.
        if type(value) in PLAIN:
            self.entries[path] = Entry(repr(value), value, place)
            return
        if len(path) == 1 and type(value) in (dict, OrderedDict) and not value:
            self.entries[path] = Entry((type(value), []), value, place, value, ())
            return
        if id(value) in self._appended_to:
            self.entries[path] = Entry(type(value), value, place)
            return
        try:
            fact, parts = self._describe(path, value)
            items = None if _counts_by_identity(path, value) else _items_of(value)
        except Exception:  # A lazy tensor, a dead proxy, or whatever else cannot be looked into.
            fact, parts, items = id(value), [], None
        outline: Any = None if items is None else tuple(items) if isinstance(items, (dict, set)) else len(items)
        if parts and (len(path) > MAX_DEPTH or len(parts) > self._budget):
            fact, parts = id(value), []
            self.unlisted.add(path)
            if items is not None:
                outline = dict(items) if isinstance(items, dict) else items.copy()
                inside = [*outline, *outline.values()] if isinstance(outline, dict) else outline
                fact = id(value), hash(tuple(map(id, inside)))
        self._budget -= len(parts)
        self.entries[path] = Entry(fact, value, None if fact is None else place, items, outline)
        for step, part, inner in parts:
            self._visit((*path, step), part, inner)

    def _describe(self, path: Path, value: Any) -> tuple[Any, list[Part]]:
        """A value's fact, which is None for a state tensor; and the value's parts."""
        if isinstance(value, PLAIN):
            return repr(value), []
        if isinstance(value, Tensor) and id(value) in self._names:
            fact = self._names[id(value)] and (self._names[id(value)], value.shape, value.dtype, value.device)
            wrapped = inner_names(value) and sorted({*inner_names(value), *vars(value)})
            return fact, list(_attributes(value, [*wrapped, "requires_grad"] if self._keeps_modes else wrapped))
        if _counts_by_identity(path, value):
            return id(value), []
        if isinstance(value, (Tensor, *ContentMarks.KINDS)):
            marks = self._constant_marks([value]) if isinstance(value, Tensor) else ContentMarks(value)
            self.constants[path] = marks
            return (id(value) if isinstance(value, Tensor) else None, marks.marks), []
        if id(value) in self._names:
            return self._names[id(value)], []
        if type(value) is types.ModuleType and not (isinstance(path[-1], Variable) or is_from_library(value)):
            # A Python module that is held as a config. One that a function names has only its used attributes listed.
            return id(value), self._without_effects(_attributes(value, settings_of(value)))
        if id(value) in self._seen:
            self.links[path] = self._seen[id(value)]
            return self._seen[id(value)], []
        fact, parts = self._take_apart(value)
        if parts:
            self._seen[id(value)] = path
        return fact, parts

    def _take_apart(self, value: Any) -> tuple[Any, list[Part]]:
        cls = type(value)
        if any(value is generator for generator in GLOBAL_GENERATORS):  # Any thread may draw from them.
            return id(value), []
        if (state := generator_state(value)) is not None:
            return repr(state.tolist() if isinstance(state, Tensor) else state), []
        if isinstance(value, (set, frozenset)):
            return frozenset(value), []
        if isinstance(value, type) and not is_from_library(value):
            parts = [part for base in classes_of(value)[::-1] for part in _class_attributes(base)]
            return value, self._without_effects(part for part in parts if not isinstance(part[1], type))
        if isinstance(value, (type, types.ModuleType, enum.Enum)) or _OPAQUE.match(str(cls.__module__)):
            return id(value), []
        if hasattr(cls, "tobytes"):
            return (getattr(value, "shape", None), hash(value.tobytes())), []
        if isinstance(value, types.FunctionType):
            if value.__globals__ is vars(torch.random):  # Inside `isolated`, these functions have other code.
                return id(value), []
            variables = () if hasattr(value, "hal_replaces") else _variables(value)
            return id(value.__code__), self._without_effects(variables)
        if isinstance(value, (dict, list, tuple, deque, types.MappingProxyType)):
            parts = self._without_effects(self._items(value))
            return (cls, [step for step, _, _ in parts]), parts
        fields = getattr(value, "__dict__", {})
        parts = [(Field(cls, key), item, Place(dict.get, fields, key)) for key, item in list(fields.items())]
        parts += _attributes(value, _INNER.get(cls) or slot_names(cls))
        if not is_from_library(cls):
            parts.append((Attribute("__class__"), cls, None))
        name = value.__name__ if cls is types.BuiltinMethodType else None
        return (cls, name) if parts or hasattr(value, "__dict__") else id(value), self._without_effects(parts)

    def _items(self, container: Any) -> Iterator[Part]:
        get: Any = dict.get if isinstance(container, dict) else operator.getitem
        items = container.items() if isinstance(container, (dict, types.MappingProxyType)) else enumerate(container)
        for index, (key, item) in enumerate(list(itertools.islice(items, MAX_VALUES + 1))):
            place = None if type(container) is tuple else Place(get, container, key)
            if (identity := key if type(key) is int else id(key)) in self._module_names:
                yield ModuleKey(self._module_names[identity], by_id=type(key) is int), item, place
            else:
                yield key if _is_plain_key(key) else Position(index), item, place


def classes_of(cls: type) -> list[type]:
    """The classes in which an instance's attributes are looked up, apart from `nn.Module` and `object`."""
    return [base for base in cls.__mro__ if base not in (nn.Module, object)]


def generator_state(value: Any) -> Any:
    """A copy of the state of a random generator of torch, Python or NumPy. None for any other value."""
    if isinstance(value, (torch.Generator, numpy.random.RandomState)):
        return value.get_state()
    if isinstance(value, numpy.random.Generator):
        return value.bit_generator.state
    return value.getstate() if type(value) is random.Random else None


def _is_plain_key(key: Any) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else isinstance(key, (*PLAIN, enum.Enum, type))


def _counts_by_identity(path: Path, value: Any) -> bool:
    """Whether the value is a library's global, or a library's method other than `forward`. Only its id is kept."""
    step, is_function = path[-1], isinstance(value, types.FunctionType)
    if isinstance(step, Variable):
        return step.of_library and (not is_function or is_from_library(value))
    is_method = len(path) == 1 and isinstance(step[0], type) and step[1] not in ("forward", "__call__")
    return is_function and (is_method or isinstance(step, Attribute)) and is_from_library(value)


def _items_of(value: Any) -> Any:
    if isinstance(value, _CONTAINERS):
        return value
    opaque = isinstance(value, (Tensor, nn.Module, type, types.ModuleType, types.FunctionType))
    return None if opaque or _OPAQUE.match(str(type(value).__module__)) else getattr(value, "__dict__", None)


def _attributes(value: Any, names: Collection[str]) -> Iterator[Part]:
    for name in names:
        if hasattr(value, name):
            yield Attribute(name), getattr(value, name), Place(getattr, value, name)


def _class_attributes(cls: type) -> Iterator[Part]:
    for key, value in list(vars(cls).items()):
        if (key == "__call__" or not key.startswith("__")) and not is_from_torch(value):
            yield Attribute(key), value, Place(operator.getitem, vars(cls), key, cls)


def _variables(function: types.FunctionType) -> Iterator[Part]:
    for variable in variables_of(function):
        location = variable_of(function, variable)
        if (value := location.read()) is not MISSING:
            yield variable, value, Place(dict.get if isinstance(location.holder, dict) else getattr, *location[:2])
    yield from (part for part in _attributes(function, ("__defaults__", "__kwdefaults__")) if part[1])
    for key, value in () if is_from_library(function) else list(vars(function).items()):
        yield Field(types.FunctionType, key), value, Place(dict.get, vars(function), key)
