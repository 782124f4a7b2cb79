"""Finding the user's line in a stack that is mostly torch's and hal's."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import os
import re
import sys
import traceback
from types import FrameType
from typing import Iterable, Mapping, Sequence

import torch

from hal._torch.eager import call_with_hooks

_HAL = os.path.dirname(os.path.dirname(__file__))
_FLAT_MODULE = os.path.join(_HAL, "frontend", "flat.py")
_CORE = ("_torch", "frontend", "graph", "sizes", "runtime", "compiler", "dispatch", "jobs", "api", "registry")
_MACHINERY = (
    os.path.dirname(torch.__file__) + os.sep,
    *(os.path.join(_HAL, name, "") for name in _CORE),
    os.path.join(_HAL, "conformance", "case.py"),
    contextlib.__file__,
    "<eval_with_key>",
)
_LIBRARIES = {"torch", "hal", "sympy", "numpy", *getattr(sys, "stdlib_module_names", ())}


def source_of(error: BaseException) -> str:
    """The innermost line of the model's own code that led to an exception, or ""."""
    return _innermost((frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__))


def source_at(frame: FrameType | None) -> str:
    """As `source_of`, for a frame that is running."""
    return _innermost((each.f_code.co_filename, each.f_lineno) for each in model_callers(frame)[:1]) if frame else ""


def module_at(frame: FrameType | None, names: Mapping[int, str]) -> str:
    """The name of the innermost module that is being called. `names` maps modules' ids to their names."""
    calls = (each for each, _ in traceback.walk_stack(frame) if each.f_code is call_with_hooks.__code__)
    return next((names.get(id(each.f_locals["self"]), "") for each in calls), "")


def source_in(stack_trace: str) -> str:
    """As `source_of`, from a printed stack such as a graph node keeps."""
    frames = re.findall(r'File "(.+?)", line (\d+)', stack_trace)
    stack = [traceback.FrameSummary(file, int(line), "", lookup_line=False) for file, line in frames]
    return _innermost((frame.filename, frame.lineno or 0) for frame in model_frames(stack))


def model_frames(stack: Sequence[traceback.FrameSummary]) -> traceback.StackSummary:
    """The innermost frame of the model's own code, if any. Frames outside the `FlatModule` are the caller's."""
    inside = itertools.takewhile(lambda frame: frame.filename != _FLAT_MODULE, reversed(stack))
    return traceback.StackSummary([frame for frame in inside if not frame.filename.startswith(_MACHINERY)][:1])


def model_callers(frame: FrameType) -> list[FrameType]:
    """The frames of the model's own code, among a frame and its callers."""
    stack = (each for each, _ in traceback.walk_stack(frame))
    inside = itertools.takewhile(lambda each: each.f_code.co_filename != _FLAT_MODULE, stack)
    return [each for each in inside if not each.f_code.co_filename.startswith(_MACHINERY)]


def is_model_code(frame: FrameType) -> bool:
    """Whether the frame runs neither hal nor torch, nor a library that they use."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


def _innermost(frames: Iterable[tuple[str, int]]) -> str:
    for file, line in reversed(list(frames)):
        if not file.startswith(_MACHINERY):
            code = linecache.getline(file, line).strip()
            return f"{file}:{line}" + (f": {code}" if code else "")
    return ""
