"""Copying the functions that a model holds, such as hooks and lambdas, if they refer back to the model.

deepcopy shares functions, so in a copy of the model they would go on reading and writing the original.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib.util
import sys
import types
from typing import Any, Callable, Iterator

from torch import Tensor, nn

_DEPTH = 4


def _deepcopy_with_twins() -> Callable[[Any, dict[int, Any]], Any]:
    """From Python 3.14, deepcopy looks for no function in its memo. So hal has its own instance of the module."""
    spec: Any = importlib.util.find_spec("copy")
    module: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module._atomic_types -= {types.FunctionType}
    module._deepcopy_dispatch[types.FunctionType] = lambda function, memo: function
    return module.deepcopy  # type: ignore[no-any-return]


deepcopy = _deepcopy_with_twins() if sys.version_info >= (3, 14) else copy.deepcopy


def _functions(model: nn.Module) -> list[types.FunctionType]:
    """The functions inside the modules' attributes: in containers, hook tables, partials and closures."""
    found: dict[int, types.FunctionType] = {}

    def visit(value: Any, depth: int) -> None:
        if isinstance(value, types.FunctionType):
            if id(value) not in found:
                found[id(value)] = value
                for inner in _enclosed(value):
                    visit(inner, _DEPTH)
        elif depth < _DEPTH and isinstance(value, (dict, list, tuple, functools.partial)):
            parts = (value.func, value.args, value.keywords) if isinstance(value, functools.partial) else value
            for inner in parts.values() if isinstance(parts, dict) else parts:
                visit(inner, depth + 1)

    visit([vars(module) for module in model.modules()], -2)
    return list(found.values())


@contextlib.contextmanager
def redirected(model: nn.Module, memo: dict[int, Any], copy_of: Callable[[Any], Any]) -> Iterator[None]:
    """Surrounds the copying of a model with deepcopy's `memo`.

    Each function that refers to the model gets a twin in `memo`, whose variables then point into the model's copy.
    """
    functions = _functions(model)
    modules = list(model.modules()) if functions else []
    owned = {*memo, *(id(v) for m in modules for v in vars(m).values() if isinstance(v, (dict, list, set)))}

    def is_owned(value: Any) -> bool:
        """Whether the value is a part of the model, a method of one, or a dict whose keys are its modules."""
        has_modules_as_keys = isinstance(value, dict) and isinstance(first := next(iter(value), None), nn.Module)
        owner = value.__self__ if isinstance(value, types.MethodType) else value
        return id(owner) in owned or (has_modules_as_keys and id(first) in owned)

    def needs_copy(value: Any) -> bool:
        return isinstance(value, Tensor) or is_owned(value)

    twins: list[tuple[Any, Any]] = []
    for function in [*reversed(functions)] * 2:  # Twice: a wrapper needs a twin if the function inside has one.
        uses_owned_global = any(is_owned(function.__globals__.get(name)) for name in function.__code__.co_names)
        if id(function) not in memo and (uses_owned_global or any(map(needs_copy, _enclosed(function)))):
            cells = tuple(
                types.CellType() if needs_copy(_content(cell)) else cell for cell in function.__closure__ or ()
            )
            names = dict(function.__globals__) if uses_owned_global else function.__globals__
            memo[id(function)] = twin = types.FunctionType(function.__code__, names, function.__name__, None, cells)
            twin.__kwdefaults__ = function.__kwdefaults__
            vars(twin).update(vars(function))
            owned.add(id(function))
            twins.append((function, twin))
    yield
    for function, twin in twins:
        for old, new in zip(function.__closure__ or (), twin.__closure__ or ()):
            if new is not old:
                new.cell_contents = copy_of(old.cell_contents)
        twin.__defaults__ = tuple(copy_of(v) if needs_copy(v) else v for v in function.__defaults__ or ())
        for name in function.__code__.co_names if twin.__globals__ is not function.__globals__ else ():
            if is_owned(function.__globals__.get(name)):
                twin.__globals__[name] = copy_of(function.__globals__[name])


def _enclosed(function: types.FunctionType) -> list[Any]:
    return [*map(_content, function.__closure__ or ()), *(function.__defaults__ or ())]


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not assigned yet.
        return None
