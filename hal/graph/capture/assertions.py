"""A model's assertions on values, such as `if not valid.all(): raise ...`, as checks in its graph.

Python asks a tensor for its truth, which tracing cannot give. But where one answer can only lead to a `raise`, the
graph may take the other, and check it at run time. That holds unless the model catches the error.
"""

from __future__ import annotations

import dis
import sys
from functools import partial
from types import FrameType
from typing import Any, Callable, ContextManager, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from hal._torch.eager import assert_at_run_time
from hal._torch.patches import patch
from hal.errors import FAILED_ASSERTION
from hal.graph.capture.handlers import is_caught

_BETWEEN = ("__torch_function__", "handle_torch_function", "__bool__", "choose_by_thread")
_PREFIXES = ("TO_BOOL", "EXTENDED_ARG")
_ENDS = ("RETURN", "YIELD")
_NO_FALLING_THROUGH = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "RERAISE")


class Assertion(NamedTuple):
    """`holds` is the truth value with which the model does not raise, and `message` is what it raises otherwise."""

    holds: bool
    message: str

    def check(self, condition: Any) -> bool:
        """Add the assertion to the graph, and return the truth value that Python is to go on with."""
        truth = condition if isinstance(condition, Tensor) else torch.scalar_tensor(condition, dtype=torch.bool)
        assert_at_run_time(truth != 0 if self.holds else truth == 0, self.message)
        return self.holds


def asserting_on_numbers() -> ContextManager[None]:
    """Also follow `assert x.sum().item() > 0`, which asks a symbolic number for its truth, and not a tensor."""

    def truth(decide: Callable[[torch.SymBool], bool], condition: torch.SymBool) -> bool:
        try:
            return decide(condition)
        except GuardOnDataDependentSymNode:
            assertion = assertion_at(sys._getframe(1))
            if assertion is None:
                raise
        return assertion.check(condition)

    return patch("symbolic truth", lambda target: partial(truth, target.original))


def assertion_at(frame: FrameType | None) -> Assertion | None:
    """The assertion that a frame is making, if that is why it asks for a truth value."""
    while frame is not None and frame.f_code.co_name in _BETWEEN:
        frame = frame.f_back
    if frame is None:
        return None
    code = list(dis.get_instructions(frame.f_code))
    jump = next(i for i, each in enumerate(code) if each.offset >= frame.f_lasti and each.opname not in _PREFIXES)
    name = code[jump].opname
    if not name.startswith("POP_JUMP") or not name.endswith(("TRUE", "FALSE")):
        return None
    places = {each.offset: index for index, each in enumerate(code)}
    sides = {name.endswith("TRUE"): places[code[jump].argval], name.endswith("FALSE"): jump + 1}
    raising = {answer: _raising(code, places, start) for answer, start in sides.items()}
    for answer, path in raising.items():
        if path and not raising[not answer] and not is_caught(frame, path):
            words = [
                each.argval.strip() for each in path if each.opname == "LOAD_CONST" and isinstance(each.argval, str)
            ]
            return Assertion(not answer, ": ".join(filter(None, [FAILED_ASSERTION, " ... ".join(words)])))
    return None


def _raising(code: list[dis.Instruction], places: dict[int, int], start: int) -> list[dis.Instruction]:
    """The instructions that can run from `start`; or none, if they may end other than by raising."""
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
