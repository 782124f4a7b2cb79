"""Whether a method of a model could call its forward, as far as its bytecode tells."""

from __future__ import annotations

import dis
import functools
import inspect
from types import CodeType
from typing import Any, Iterator

_CALLS_FORWARD = ("forward", "__call__")
_ONLY_INSPECT = ("getattr", "hasattr", "setattr", "isinstance", "type", "len", "id", "vars", "super", "repr", "str")


@functools.lru_cache(maxsize=4096)
def may_reach_forward(cls: Any, function: Any) -> bool:
    """Whether the function, or a method that it names, calls `self` or `self.forward`, or passes `self` on."""
    pending = [function]
    seen: set[str] = set()
    while pending:
        code = getattr(inspect.unwrap(pending.pop()), "__code__", None)
        if code is None or not code.co_argcount:  # A decorator that takes *args hides what it does.
            return True
        for name in set(_uses(code, code.co_varnames[0])) - seen:
            if name in _CALLS_FORWARD:
                return True
            seen.add(name)
            members = [vars(base).get(name) for base in cls.__mro__ if not base.__module__.startswith("torch.nn")]
            pending += filter(inspect.isfunction, members)
    return False


def _uses(code: CodeType, variable: str) -> Iterator[str]:
    """The attributes that code may read from a variable; and "__call__" for any other use of the variable."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    loads = "LOAD_DEREF" if variable in (*code.co_cellvars, *code.co_freevars) else "LOAD_FAST"
    for before, step, after in zip([steps[0], *steps], steps, steps[1:]):
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)  # Newer Pythons load two at once.
        if loads in step.opname and variable in names:
            if ("ATTR" in after.opname or after.opname == "LOAD_METHOD") and names[-1] == variable:
                yield after.argval
            elif before.argval not in _ONLY_INSPECT:
                yield "__call__"
    if "super" in code.co_names or "getattr" in code.co_names:
        yield from (name for name in (*code.co_names, *code.co_consts) if isinstance(name, str))
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and variable in inner.co_freevars:
            yield from _uses(inner, variable)
