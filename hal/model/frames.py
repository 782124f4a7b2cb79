"""Finding the user's line in a stack that is mostly torch's and hal's."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import traceback
from typing import Iterable

import torch

_HAL = os.path.dirname(os.path.dirname(__file__))
_MACHINERY = (
    os.path.dirname(torch.__file__) + os.sep,
    *(os.path.join(_HAL, package, "") for package in ("model", "graph", "facade", "contract", "registry")),
    os.path.join(_HAL, "conformance", "case.py"),
    contextlib.__file__,
    "<eval_with_key>",
)


def source_of(error: BaseException) -> str:
    """The innermost line of the model's own code that led to an exception, or ""."""
    return _innermost((frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__))


def source_in(stack_trace: str) -> str:
    """The same, from a printed stack such as a graph node keeps."""
    frames = [(file, int(line)) for file, line in re.findall(r'File "(.+?)", line (\d+)', stack_trace)]
    # What called the flat module is the tracer and the backend, not the model.
    start = max((index for index, (file, _) in enumerate(frames) if file.startswith(_MACHINERY[1])), default=0)
    return _innermost(frames[start:])


def _innermost(frames: Iterable[tuple[str, int]]) -> str:
    for file, line in reversed(list(frames)):
        if not file.startswith(_MACHINERY):
            code = linecache.getline(file, line).strip()
            return f"{file}:{line}" + (f": {code}" if code else "")
    return ""
