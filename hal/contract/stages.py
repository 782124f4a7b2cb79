"""Named stages of work: for progress, for the report's times, and for an error's `stage`."""

from __future__ import annotations

import logging
import time
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Iterator

from hal.errors import HalError

log = logging.getLogger("hal.stage")

_times: ContextVar[dict[str, float] | None] = ContextVar("times", default=None)
_current: ContextVar[str | None] = ContextVar("stage", default=None)


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Mark a stage of work. Time in a nested stage counts for that stage alone."""
    outer, times = _current.get(), _times.get()
    token = _current.set(name)
    log.debug("%s", name)
    started = time.perf_counter()
    try:
        yield
    except HalError as error:
        error.stage = error.stage or name
        raise
    finally:
        _current.reset(token)
        if times is not None:
            elapsed = time.perf_counter() - started
            times[name] = times.get(name, 0.0) + elapsed
            if outer is not None:
                times[outer] = times.get(outer, 0.0) - elapsed


@contextmanager
def timed() -> Iterator[dict[str, float]]:
    """Collect the seconds spent in each stage."""
    times: dict[str, float] = {}
    times_token, current_token = _times.set(times), _current.set(None)
    try:
        yield times
    finally:
        _times.reset(times_token)
        _current.reset(current_token)
