"""Named stages of work: for progress, the report's times, an error's `stage`, and stopping at Ctrl-C."""

from __future__ import annotations

import _thread
import logging
import signal
import threading
import time
import traceback
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Callable, Iterator, Sequence

from hal.deadline import at_stage
from hal.errors import HalError

log = logging.getLogger("hal.stage")

_times: ContextVar[dict[str, float] | None] = ContextVar("times", default=None)
_current: ContextVar[str | None] = ContextVar("stage", default=None)
_task: ContextVar[str] = ContextVar("task", default="")
_interrupts: ContextVar[Sequence[BaseException]] = ContextVar("interrupts", default=())


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Mark a stage of work. Time in a nested stage counts for that stage alone."""
    for interrupt in _interrupts.get():
        raise interrupt
    outer, times = _current.get(), _times.get()
    token = _current.set(name)
    log.debug("%s", name, extra={"task": _task.get()})
    started = time.perf_counter()
    try:
        with at_stage(name):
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


@contextmanager
def task(noun: str, index: int, count: int) -> Iterator[None]:
    """For progress: the stages inside are for one of several items, such as "bucket 2 of 4"."""
    own = f"{noun} {index + 1} of {count}" if count > 1 else ""
    token = _task.set(", ".join(filter(None, [_task.get(), own])))
    try:
        yield
    finally:
        _task.reset(token)


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise Ctrl-C again at the next stage, since finalizers and native code may swallow it or change its type."""
    handler = _interrupt_handler()
    if handler is None:
        yield
        return
    raised: list[BaseException] = []
    imports = _imports_running()

    def remember(*arguments: Any) -> None:
        if _imports_running() > imports:  # A module that is half imported would fail every later compilation.
            threading.Timer(0.05, _thread.interrupt_main).start()
            return
        try:
            handler(*arguments)
        except BaseException as interrupt:
            raised.append(interrupt)
            raise

    token = _interrupts.set(raised)
    try:
        signal.signal(signal.SIGINT, remember)
        yield
    finally:
        _interrupts.reset(token)
        signal.signal(signal.SIGINT, handler)
        if raised:
            raise raised[0] from None


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C waits for the end of the block."""
    handler = _interrupt_handler()
    if handler is None:
        yield
        return
    waiting: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: waiting.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for arguments in waiting[:1]:
            handler(*arguments)


def _interrupt_handler() -> Callable[..., Any] | None:
    """Python's handler of Ctrl-C, if there is one and this thread may replace it."""
    handler = signal.getsignal(signal.SIGINT)
    return handler if threading.current_thread() is threading.main_thread() and callable(handler) else None


def _imports_running() -> int:
    return sum(frame.f_code.co_name == "_find_and_load" for frame, _ in traceback.walk_stack(None))
