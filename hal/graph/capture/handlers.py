"""Whether a model would catch an error of its own. It is read from the source, where there is any."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import linecache
from types import FrameType
from typing import Any, Iterator, Sequence

from hal.frontend.frames import model_callers


def is_caught(frame: FrameType, raising: Sequence[dis.Instruction]) -> bool:
    """Whether the model goes on after the frame has run these instructions, which end in a `raise`."""
    named = [_look_up(each.argval, frame) for each in raising if each.opname == "LOAD_GLOBAL"]
    named += [AssertionError for each in raising if "AssertionError" in each.argrepr or "ASSERTION" in each.opname]
    raised = [kind for kind in named if _is_error(kind)]
    handled = tuple(kind for caller in model_callers(frame) for kind in _handled(caller))
    return any(issubclass(kind, handled) for kind in raised) if raised else bool(handled)


def _handled(frame: FrameType) -> Iterator[type]:
    """The errors that the frame survives, on the line where it is."""
    for block in _blocks("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))):
        inside = block.body[0].lineno <= frame.f_lineno <= (block.body[-1].end_lineno or 0)
        if inside and block.lineno >= frame.f_code.co_firstlineno:  # A function may be defined in a block.
            for name in _names_caught(block):
                kind = _look_up(ast.unparse(name), frame) if name else None
                yield from (each if _is_error(each) else BaseException for each in _as_tuple(kind))


def _names_caught(block: ast.Try | ast.With) -> list[ast.expr | None]:
    if isinstance(block, ast.Try):
        return [handler.type for handler in block.handlers if not _only_raises(handler)]
    calls = [item.context_expr for item in block.items if isinstance(item.context_expr, ast.Call)]
    return [name for call in calls if ast.unparse(call.func).endswith("suppress") for name in call.args]


def _only_raises(handler: ast.ExceptHandler) -> bool:
    leaves = any(isinstance(node, (ast.Return, ast.Continue, ast.Break)) for node in ast.walk(handler))
    return isinstance(handler.body[-1], ast.Raise) and not leaves


@functools.lru_cache(maxsize=32)
def _blocks(source: str) -> list[ast.Try | ast.With]:
    with contextlib.suppress(SyntaxError):
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, (ast.Try, ast.With))]
    return []


def _look_up(expression: str, frame: FrameType) -> Any:
    with contextlib.suppress(Exception):
        return eval(expression, frame.f_globals, frame.f_locals)
    return None


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _is_error(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)
