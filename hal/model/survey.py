"""Everything that can be reached from a model's attributes, as it stands at one moment."""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import operator
import re
import sysconfig
import types
from collections import defaultdict, deque
from typing import Any, Callable, Collection, Iterator, NamedTuple, Tuple

import torch
from torch import Tensor, nn

from hal.model.shadow import own_attributes, slots
from hal.model.tensors import view_of
from hal.model.tree import slot_names
from hal.model.writes import WriteMarks
from hal.torch_internals import HOOK_TABLES, MODULE_TABLES, RNN_WEIGHT_REFERENCES

MAX_DEPTH = 16
MAX_ITEMS = 10_000

Root = Tuple[Any, str]
"""A module's name, or a class; and the name of one of its attributes."""
Path = Tuple[Any, ...]
"""A root, and then keys."""

STRUCTURE = (*MODULE_TABLES[:3], *HOOK_TABLES)
"""The attributes that every call of a module depends on."""
structure_of = operator.itemgetter(*STRUCTURE)

_BOOKKEEPING = {*vars(nn.Module()), RNN_WEIGHT_REFERENCES}.difference(STRUCTURE)
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
# Objects of these packages hold caches and registries, not a model's settings.
_OPAQUE = re.compile(r"hal\.(api|runtime|store|graph|model)|torch\.(_|library|fx\.graph$)|(logging|threading|typing)\b")
_LIBRARY = re.compile(rf"^{re.escape(sysconfig.get_path('stdlib'))}|(site|dist)-packages")


class Place(NamedTuple):
    """`get(holder, key)` gives what is there now."""

    get: Callable[[Any, Any], Any]
    holder: Any
    key: Any


class Entry(NamedTuple):
    """A value that was found. `fact` is equal for values that compile alike; a container's is only its keys."""

    fact: Any
    value: Any
    place: Place | None
    size: int | None


class Survey:
    """Weights count by name, shape and dtype, and `weights` tells whether they were written. `state` may change."""

    def __init__(self, model: nn.Module, state: Collection[str] = (), training: bool = False) -> None:
        self.modules = dict(model.named_modules())
        self.sizes = [len(vars(module)) for module in self.modules.values()]
        self.classes = list(map(type, self.modules.values()))
        stateful = {id(slot.module) for name, slot in slots(model).items() if name in state}
        self.structure = {
            name: tuple(map(dict, structure_of(vars(module))))
            for name, module in self.modules.items()
            if id(module) not in stateful
        }
        """Copies of the tables in `STRUCTURE`, by module, unless forward may replace a tensor in them."""
        self.entries: dict[Path, Entry] = {}
        self.shares: dict[Root, set[Root]] = defaultdict(set)
        """For a root, the others under which something that it reaches is listed."""
        self.constants: dict[Path, WriteMarks] = {}
        """The tensors outside the modules' own slots, which a graph holds by value."""
        every = {name: slot.tensor for name, slot in slots(model).items()}
        self.weights = WriteMarks([tensor for name, tensor in every.items() if name not in state])
        self._training = training
        self._state = {id(every[name]) for name in state if name in every}
        self._names: dict[int, Any] = {id(module): name for name, module in self.modules.items()}
        first_names: dict[Any, str] = {}
        for name, tensor in every.items():
            self._names[id(tensor)] = first_names.setdefault(view_of(tensor), name)
        self._seen: dict[int, Root] = {}
        for name, module in self.modules.items():
            for key, value in own_attributes(module).items():
                if key not in _BOOKKEEPING or (training and key == "training"):
                    place = Place(dict.get, vars(module), key) if vars(module)[key] is value else None
                    self._visit(((name, key),), value, place)
        for cls in {cls: None for module in self.modules.values() for cls in classes_of(module)}:
            for key, value in list(vars(cls).items()):
                if (key == "__call__" or not key.startswith("__")) and not _is_library_code(value):
                    self._visit(((cls, key),), value, Place(operator.getitem, vars(cls), key))

    def changed_since(self, earlier: Survey) -> set[Path]:
        """The paths at which the two differ."""
        then, now = ({path: entry.fact for path, entry in each.entries.items()} for each in (earlier, self))
        return {path for path in {*then, *now} if then.get(path) != now.get(path)}

    def _visit(self, path: Path, value: Any, place: Place | None) -> None:
        parts: list[tuple[Any, Any, Place | None]] = []
        if isinstance(value, _PLAIN):
            fact: Any = repr(value)
        elif id(value) in self._state:
            fact, place = "state", None
        elif isinstance(value, Tensor) and id(value) in self._names:
            fact = self._names[id(value)], value.shape, value.dtype, value.device
            parts = list(_attributes(value, ["requires_grad"] * self._training))
        elif isinstance(value, Tensor):
            self.constants[path] = WriteMarks([value])
            fact = id(value), self.constants[path].marks
        elif id(value) in self._names:
            fact = self._names[id(value)]
        elif id(value) in self._seen:
            self.shares[path[0]].add(self._seen[id(value)])
            fact = type(value), id(value) if callable(value) else None
        else:
            fact, parts = _describe(value) if len(path) <= MAX_DEPTH else (id(value), [])
            if parts:
                self._seen[id(value)] = path[0]
        self.entries[path] = Entry(fact, value, place, len(value) if isinstance(value, (dict, list, deque)) else None)
        for key, part, inner in parts:
            self._visit((*path, key), part, inner)


def classes_of(module: nn.Module) -> list[type]:
    """Those in which its attributes are looked for, apart from torch's base class."""
    return [cls for cls in type(module).__mro__ if cls not in (nn.Module, object)]


def _is_library_code(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and bool(_LIBRARY.search(value.__code__.co_filename))


def _describe(value: Any) -> tuple[Any, list[tuple[Any, Any, Place | None]]]:
    """A value's fact; and its parts, each with its key and its place."""
    cls, parts = type(value), []
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes(), []
    if isinstance(value, (set, frozenset)):
        return frozenset(value), []
    if isinstance(value, (type, types.ModuleType, enum.Enum)) or _OPAQUE.match(str(cls.__module__)):
        return id(value), []
    if hasattr(cls, "tobytes"):
        return (getattr(value, "shape", None), hash(value.tobytes())), []
    if isinstance(value, types.FunctionType):
        return id(value.__code__), [] if hasattr(value, "hal_replaces") else list(_enclosed(value))
    if isinstance(value, (dict, list, tuple, deque)):
        if len(value) > MAX_ITEMS:
            return (id(value), len(value)), []
        get: Any = dict.get if isinstance(value, dict) else operator.getitem
        items = list(dict.items(value) if isinstance(value, dict) else enumerate(value))
        parts = [
            (key if isinstance(key, _PLAIN) else index, item, None if cls is tuple else Place(get, value, key))
            for index, (key, item) in enumerate(items)
        ]
        return (cls, [key for key, _, _ in parts]), parts
    if isinstance(getattr(value, "__dict__", None), dict):
        parts.append(("__dict__", vars(value), None))
    parts += _attributes(value, _INNER.get(cls) or slot_names(cls))
    return cls if parts else id(value), parts


_INNER = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def _attributes(value: Any, names: Collection[str]) -> Iterator[tuple[Any, Any, Place | None]]:
    return ((name, getattr(value, name), Place(getattr, value, name)) for name in names if hasattr(value, name))


def _enclosed(function: types.FunctionType) -> Iterator[tuple[Any, Any, Place | None]]:
    """Its variables from outside. A library's globals are left out: they are its caches and registries."""
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            yield (name,), cell.cell_contents, Place(getattr, cell, "cell_contents")
    yield ("defaults",), (function.__defaults__, function.__kwdefaults__), None
    for name in () if _is_library_code(function) else _global_names(code):
        if name in function.__globals__:
            yield (name,), function.__globals__[name], Place(dict.get, function.__globals__, name)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)
