"""Paths to the Python values that a model can reach. A path means the same in the model and in each copy of it.

A path may lead through a function's variables. Which variables count depends on whether the code is a library's.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import re
import sys
import sysconfig
import types
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Iterator, NamedTuple, Tuple

import torch
from torch import nn

from hal._torch.eager import GLOBAL_HOOKS, children_of
from hal.frontend.tree import slot_names

Root = Tuple[Any, str]
"""A module's name, a class or `EVERY_MODULE`; and the name of one of its attributes."""
Path = Tuple[Any, ...]
"""A root, and then steps: an index, a dict's plain key, or one of the classes below."""

EVERY_MODULE = None
"""Stands for the owner of torch's global hooks. The name in such a root is an index into `GLOBAL_HOOKS`."""
MISSING: Any = types.SimpleNamespace()
"""What a location holds when there is no such key or attribute."""
PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)

_STANDARD = re.compile(rf"^{re.escape(sysconfig.get_path('stdlib'))}(?!.*(site|dist)-packages)|^<frozen")
_INSTALLED = re.compile("(site|dist)-packages")
_HAL = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_INDEXED = (list, tuple, deque, types.MappingProxyType)


@dataclass(frozen=True)
class Field:
    """An attribute in a plain object's `__dict__`."""

    cls: type
    name: str


@dataclass(frozen=True)
class Attribute:
    """Any other attribute."""

    name: str


@dataclass(frozen=True)
class Variable:
    """A function's variable from an enclosing scope or from its globals; or an attribute of a Python `module`."""

    name: str
    module: types.ModuleType | None = None
    of_library: bool = field(default=False, compare=False)
    """Whether the variable is a library's global. Such globals hold caches, so only their identity is guarded."""


@dataclass(frozen=True)
class ModuleKey:
    """A dict's key that is one of the model's modules, or its `id`."""

    name: str
    by_id: bool


@dataclass(frozen=True)
class Position:
    """A dict's key that is any other object. The position may mean another key in a copy of the model."""

    index: int


class Location(NamedTuple):
    """Where a value is kept: as an item of a container, or else as an attribute."""

    holder: Any
    key: Any
    owner: Any = None
    """The object whose `__dict__` the holder is. Its class may have a value of that name."""

    def read(self) -> Any:
        """The value, or `MISSING`."""
        holder, key, _ = self
        if isinstance(holder, dict):
            return dict.get(holder, key, MISSING)
        try:
            return holder[key] if isinstance(holder, _INDEXED) else getattr(holder, key)
        except (AttributeError, LookupError, ValueError):  # The last is for an empty cell.
            return MISSING

    def write(self, value: Any) -> None:
        """Store the value. `MISSING` deletes the key or the attribute."""
        holder, key, _ = self
        is_item = isinstance(holder, (dict, list, deque))
        if value is self.read():
            return
        if value is MISSING:
            with contextlib.suppress(AttributeError, LookupError):
                holder.__delitem__(key) if is_item else delattr(holder, key)
        elif is_item:
            holder[key] = value
        else:
            setattr(holder, key, value)


def locate(model: nn.Module, path: Path) -> Location:
    """Follow the path in this model. Raises `LookupError` if something on the way is gone."""
    (owner, name), *steps = path
    if owner is EVERY_MODULE:
        location = Location(GLOBAL_HOOKS, int(name))
    elif isinstance(owner, type):
        location = Location(owner, name)
    else:
        module = _submodule(model, owner)
        location = Location(vars(module), name, module)
    for step in steps:
        if (value := location.read()) is MISSING or value is None:
            raise LookupError(describe(path))
        try:
            location = _step(model, value, step)
        except (AttributeError, TypeError) as error:  # The value has another type now.
            raise LookupError(describe(path)) from error
    return location


def describe(path: Path) -> str:
    """The path's name in messages: the variable or the module's attribute that the model's code would use."""
    owner, name = path[0]
    variables = [step.name for step in path[1:] if isinstance(step, Variable)]
    return variables[-1] if variables else f"{getattr(owner, '__name__', owner or '')}.{name}".lstrip(".")


def is_within(path: Path, outer: Path) -> bool:
    """Whether the path equals `outer`, or begins with it."""
    return path[: len(outer)] == outer


def _submodule(model: nn.Module, name: str) -> nn.Module:
    for part in name.split(".") if name else ():
        model = children_of(model)[part]
    return model


def _step(model: nn.Module, value: Any, step: Any) -> Location:
    if isinstance(step, Variable):
        return variable_of(value, step)
    if isinstance(step, ModuleKey):
        module = _submodule(model, step.name)
        return Location(value, id(module) if step.by_id else module)
    if isinstance(step, Position):
        return Location(value, list(value)[step.index])
    if isinstance(step, Field) and step.name not in slot_names(type(value)):
        return Location(vars(value), step.name, value)
    return Location(value, step.name if isinstance(step, (Attribute, Field)) else step)


def variable_of(function: types.FunctionType, variable: Variable) -> Location:
    """Where the function finds the variable: in a Python module, a closure cell or its globals."""
    enclosed = function.__code__.co_freevars
    if variable.module is not None:
        return Location(vars(variable.module), variable.name)
    if variable.name in enclosed:
        return Location((function.__closure__ or ())[enclosed.index(variable.name)], "cell_contents")
    return Location(function.__globals__, variable.name)


class _Names(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    mentioned: frozenset[str]
    """All names and strings in the code, which include the attributes that it uses."""


def is_from_library(named: Any) -> bool:
    """Whether a function, a class or a Python module is from an installed package, from hal or from Python."""
    if isinstance(named, types.FunctionType):
        file = named.__code__.co_filename
    else:
        name = str(named.__name__ if isinstance(named, types.ModuleType) else named.__module__)
        package = sys.modules.get(name.partition(".")[0])
        file = getattr(package, "__dict__", {}).get("__file__") or ""
        if not file:
            return name in sys.builtin_module_names or bool(_INSTALLED.search(str(getattr(package, "__path__", ""))))
    return bool(_STANDARD.search(file) or _INSTALLED.search(file)) or file.startswith(_HAL)


def is_from_torch(value: Any) -> bool:
    """Whether the value is one of torch's functions. Tracers patch those for a while, and users hardly ever do."""
    return isinstance(value, types.FunctionType) and value.__code__.co_filename.startswith(_TORCH)


def variables_of(function: types.FunctionType) -> Iterator[Variable]:
    """The function's closure variables, the globals that it names, and the attributes that it names in modules."""
    code, is_library = function.__code__, is_from_library(function)
    variables = [Variable(name) for name in code.co_freevars]
    yield from variables
    if _STANDARD.search(code.co_filename) or is_from_torch(function):
        return
    names = _names_in(code)
    named = [Variable(name, None, is_library) for name in names.globals]
    values = [variable_of(function, variable).read() for variable in (*variables, *named)]
    for module in _python_modules(function, [*values, *map(sys.modules.get, names.imports)], names.mentioned):
        own = sorted(names.mentioned.intersection(vars(module)))
        may_read_any = not own or not names.mentioned.isdisjoint(("getattr", "vars"))
        settings = settings_of(module) if may_read_any else []
        named += [Variable(name, module, is_library) for name in dict.fromkeys([*own, *settings])]
    yield from named


def settings_of(module: types.ModuleType) -> list[str]:
    """The names of the module's data: all but its functions, classes, imported modules and dunder names."""
    items = list(vars(module).items())
    return [name for name, v in items if not (name.startswith("__") or callable(v) or isinstance(v, types.ModuleType))]


def _python_modules(function: types.FunctionType, values: list[Any], mentioned: frozenset[str]) -> list[Any]:
    """Among the values, the user's modules and the function's own package; with their `mentioned` submodules."""
    package = str(function.__module__).partition(".")[0]
    found: list[Any] = []
    while values:
        value = values.pop()
        if type(value) is not types.ModuleType or value in found:
            continue
        if value.__name__.partition(".")[0] == package != "hal" or not is_from_library(value):
            found.append(value)
            values += [vars(value).get(name) for name in sorted(mentioned)]
    return found


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> _Names:
    steps = list(dis.get_instructions(code))
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    own_globals = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    imports = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    imports += [name.partition(".")[0] for name in imports]
    strings = [constant for constant in code.co_consts if isinstance(constant, str)]
    return _Names(
        tuple(dict.fromkeys([*own_globals, *(name for each in inner for name in each.globals)])),
        (*imports, *(name for each in inner for name in each.imports)),
        frozenset([*code.co_names, *strings]).union(*(each.mentioned for each in inner)),
    )
