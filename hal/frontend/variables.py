"""The variables that a function can reach outside itself, and whether its code is the user's or a library's."""

from __future__ import annotations

import dis
import functools
import os
import re
import sys
import sysconfig
import types
from typing import Any, Iterator, NamedTuple

import torch

from hal.frontend.paths import Variable, variable_of

PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)

_STANDARD = re.compile(rf"^{re.escape(sysconfig.get_path('stdlib'))}(?!.*(site|dist)-packages)|^<frozen")
_INSTALLED = re.compile("(site|dist)-packages")
_HAL = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep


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
