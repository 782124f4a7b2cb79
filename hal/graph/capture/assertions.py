"""A model's assertions on values, such as `if not valid.all(): raise ...`, as checks in its graph.

A trace cannot answer `bool(tensor)`. But where one answer can only lead to a `raise`, the graph may assume the other,
and check it at run time. That is right unless the model catches the error, which is read from its source.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import linecache
import sys
from types import FrameType
from typing import Any, Callable, ContextManager, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from hal._torch.eager import assert_at_run_time
from hal._torch.patches import patch
from hal.errors import FAILED_ASSERTION
from hal.frontend.frames import model_callers

_FORWARDERS = ("__torch_function__", "handle_torch_function", "__bool__", "choose_by_thread")
"""The functions that lie between the model's line and hal's handling of `bool()`."""
_ENDS = ("RETURN", "YIELD")
_NO_FALLING_THROUGH = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "RERAISE")


class Assertion(NamedTuple):
    """`holds` is the truth value with which the model does not raise. `message` is the text of its error."""

    holds: bool
    message: str

    def check(self, condition: Any) -> bool:
        """Add the assertion to the graph, and return the truth value that Python is to go on with."""
        truth = condition if isinstance(condition, Tensor) else torch.scalar_tensor(condition, dtype=torch.bool)
        assert_at_run_time(truth != 0 if self.holds else truth == 0, self.message)
        return self.holds


def asserting_on_numbers() -> ContextManager[None]:
    """Also follow `assert x.sum().item() > 0`, which calls `bool()` on a `SymBool`, and not on a tensor."""

    def truth(decide: Callable[[torch.SymBool], bool], condition: torch.SymBool) -> bool:
        try:
            return decide(condition)
        except GuardOnDataDependentSymNode:
            assertion = assertion_at(sys._getframe(1))
            if assertion is None:
                raise
        return assertion.check(condition)

    return patch("symbolic truth", lambda target: functools.partial(truth, target.original))


def assertion_at(frame: FrameType | None) -> Assertion | None:
    """The assertion that a frame is making, if that is why it has called `bool()`."""
    while frame is not None and frame.f_code.co_name in _FORWARDERS:
        frame = frame.f_back
    if frame is None:
        return None
    code = list(dis.get_instructions(frame.f_code))
    jump = next(i for i, each in enumerate(code) if each.offset >= frame.f_lasti and not _prepares_jump(each))
    name = code[jump].opname
    if not name.startswith("POP_JUMP") or not name.endswith(("TRUE", "FALSE")):
        return None
    places = {each.offset: index for index, each in enumerate(code)}
    sides = {name.endswith("TRUE"): places[code[jump].argval], name.endswith("FALSE"): jump + 1}
    raising = {answer: _raising(code, places, start) for answer, start in sides.items()}
    for answer, path in raising.items():
        if path and not raising[not answer] and not _is_caught(frame, path):
            words = [
                each.argval.strip() for each in path if each.opname == "LOAD_CONST" and isinstance(each.argval, str)
            ]
            return Assertion(not answer, ": ".join(filter(None, [FAILED_ASSERTION, " ... ".join(words)])))
    return None


def _prepares_jump(instruction: dis.Instruction) -> bool:
    """From Python 3.13, `bool()` is called before the jump: by an instruction of its own, or by a comparison."""
    is_comparison = instruction.opname == "COMPARE_OP" and instruction.argrepr.startswith("bool(")
    return is_comparison or instruction.opname in ("TO_BOOL", "EXTENDED_ARG")


def _raising(code: list[dis.Instruction], places: dict[int, int], start: int) -> list[dis.Instruction]:
    """The instructions that can run from `start`; or an empty list, if they may end other than by raising."""
    reached, pending = set(), [start]
    while pending:
        index = pending.pop()
        name = code[index].opname
        if name.startswith(_ENDS):
            return []
        if index not in reached and name != "RAISE_VARARGS":
            pending += [places[code[index].argval]] if code[index].opcode in (*dis.hasjrel, *dis.hasjabs) else []
            pending += [] if name.startswith(_NO_FALLING_THROUGH) else [index + 1]
        reached.add(index)
    return [code[index] for index in sorted(reached)]


def _is_caught(frame: FrameType, raising: Sequence[dis.Instruction]) -> bool:
    """Whether the model goes on after the frame has run these instructions, which end in a `raise`."""
    named = [_look_up(each.argval, frame) for each in raising if each.opname == "LOAD_GLOBAL"]
    named += [AssertionError for each in raising if "AssertionError" in each.argrepr or "ASSERTION" in each.opname]
    raised = [kind for kind in named if _is_error(kind)]
    handled = tuple(kind for caller in model_callers(frame) for kind in _handled(caller))
    return any(issubclass(kind, handled) for kind in raised) if raised else bool(handled)


def _handled(frame: FrameType) -> Iterator[type]:
    """The classes of the errors that the frame would catch, on its current line."""
    for block in _blocks("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))):
        inside = block.body[0].lineno <= frame.f_lineno <= (block.body[-1].end_lineno or 0)
        if inside and block.lineno >= frame.f_code.co_firstlineno:  # A function may be defined in a block.
            for name in _names_caught(block):
                kind = _look_up(ast.unparse(name), frame) if name else None
                kinds = kind if isinstance(kind, tuple) else (kind,)
                yield from (each if _is_error(each) else BaseException for each in kinds)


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


def _is_error(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)
