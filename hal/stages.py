"""Named stages of work: for progress, the report's times, an error's `stage`, and stopping at a signal."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import inspect
import itertools
import logging
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from types import FrameType
from typing import Any, Callable, ContextManager, Iterator, Sequence

from hal.deadline import POLL_SECONDS, SafePoints, at_stage, frames_from
from hal.errors import HalError

log = logging.getLogger("hal.stage")

_times: ContextVar[dict[str, float] | None] = ContextVar("times", default=None)
_current: ContextVar[str | None] = ContextVar("stage", default=None)
_task: ContextVar[str] = ContextVar("task", default="")
_interrupts: ContextVar[Sequence[BaseException] | None] = ContextVar("interrupts", default=None)
_around_handlers: ContextVar[Sequence[Callable[[], ContextManager[Any]]]] = ContextVar("around", default=())
_is_deferring: ContextVar[bool] = ContextVar("deferring", default=False)

_SIGNALS = [int(number) for number in signal.valid_signals()]
_Action = ctypes.c_uint64 * 32
"""Room for a `struct sigaction`, which is only saved and put back."""
_sigaction: Callable[..., int] = ctypes.pythonapi.sigaction if os.name == "posix" else lambda *arguments: 0

Handler = Callable[[int, "FrameType | None"], Any]


class _Interrupt(BaseException):
    """Carries a signal handler's exception, such as `TimeoutError`, past every `except Exception` in a compilation."""


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Mark a stage of work. Time in a nested stage counts for that stage alone."""
    for interrupt in _interrupts.get() or ():
        raise _uncatchable(interrupt)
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
def interruptible(around_handler: Callable[[], ContextManager[Any]] = nullcontext) -> Iterator[None]:
    """A signal handler runs at once, and its exception ends the block as itself, at the next of the `SafePoints`.

    Finalizers and native code may swallow the exception or change its type, so each later stage raises it again.
    Handlers run inside `around_handler()`, which hides from them what the block has set up.
    """
    token = _around_handlers.set((*_around_handlers.get(), around_handler))
    try:
        is_outermost = _interrupts.get() is None
        with _Interruptions().watching() if is_outermost else nullcontext():
            yield
    finally:
        _around_handlers.reset(token)


class _Interruptions:
    """Runs the signal handlers for one outermost `interruptible` block, and raises their exceptions."""

    def __init__(self) -> None:
        self._raised: list[BaseException] = []
        self._timers: dict[int, threading.Timer] = {}
        """By signal, the one timer that is to send it again."""
        self._resent: set[int] = set()
        self._callers = set(itertools.dropwhile(_is_entering, frames_from(sys._getframe(1))))
        self._context = copy_context()  # A handler that uses hal is no part of this block's stage or deadline.
        self._points, self._waiting_since = SafePoints(), 0.0
        self._has_ended = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _interrupts.set(self._raised)
        try:
            with _intercepting_signals(self._handle):
                try:
                    yield
                finally:
                    self._has_ended = True
                    for timer in list(self._timers.values()):
                        timer.cancel()
                        timer.join()
        finally:
            self._callers.clear()
            _interrupts.reset(token)
            if self._raised:
                raise self._raised[0] from None

    def _handle(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        installed = _signal.getsignal(number)
        if number in self._resent:  # A timer sent the signal, and the handler has run.
            self._resent.remove(number)
            del self._timers[number]
        else:
            try:
                with ExitStack() as stack:
                    for around in reversed(_around_handlers.get()):
                        stack.enter_context(around())
                    self._context.copy().run(handler, number, frame)
                return
            except BaseException as interrupt:
                self._raised.append(interrupt)
            if not self._timers:
                self._points, self._waiting_since = SafePoints(), time.monotonic()
        if self._has_ended:
            return
        frames = [each for each in frames_from(frame) if each not in self._callers]
        if self._points.may_interrupt(frames, time.monotonic() - self._waiting_since):
            raise _uncatchable(self._raised[0])
        # Try again in a moment. If the handler has put another in its place, the next stage raises instead.
        if _signal.getsignal(number) is installed and number not in self._timers:
            self._timers[number] = timer = threading.Timer(POLL_SECONDS, self._resend, [number])
            timer.start()

    def _resend(self, number: int) -> None:
        self._resent.add(number)
        if os.name == "posix":  # This also ends a wait that the main thread is in.
            signal.pthread_kill(threading.main_thread().ident or 0, number)
        else:
            signal.raise_signal(number)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's signal handlers wait for the end of the block. Each then runs once, even if another has raised."""
    if _is_deferring.get():
        yield
        return
    waiting: dict[int, tuple[Handler, FrameType | None]] = {}
    try:
        with _intercepting_signals(lambda handler, number, frame: waiting.setdefault(number, (handler, frame))):
            token = _is_deferring.set(True)
            try:
                yield
            finally:
                _is_deferring.reset(token)
    finally:
        if waiting:
            with ExitStack() as stack:
                for number, (handler, frame) in reversed(waiting.items()):
                    stack.callback(handler, number, frame)


def reraise_if_from_signal(error: BaseException) -> None:
    """Before blaming `error` on the code that was running: if a signal handler raised it or its cause, raise that.

    It costs nothing until there is an error, so calls use it in the place of `interruptible`.
    """
    handlers = map(_signal.getsignal, _SIGNALS)
    codes = [getattr(handler, "__code__", None) for handler in handlers]
    for candidate in filter(None, (error, error.__cause__)):
        frames = [frame for frame, _ in traceback.walk_tb(candidate.__traceback__)]
        # A handler may be any callable, and may have unregistered itself. Then its arguments identify it.
        if any(
            frame.f_code in codes or _has_handler_arguments(frame, caller) for caller, frame in zip(frames, frames[1:])
        ):
            raise candidate from candidate.__cause__


def _has_handler_arguments(frame: FrameType, caller: FrameType) -> bool:
    """Python calls a handler with the signal's number, and then the frame that the signal interrupted."""
    names, star, _, values = inspect.getargvalues(frame)
    rest = values.get(star or "")
    arguments = [*map(values.get, names), *(rest if isinstance(rest, tuple) else ())]
    return any(isinstance(first, int) and second is caller for first, second in zip(arguments, arguments[1:]))


@contextmanager
def _intercepting_signals(intercept: Callable[[Handler, int, FrameType | None], object]) -> Iterator[None]:
    """Send each signal that has a Python handler to `intercept`. Only the main thread runs handlers, or may set them.

    Every training step comes through here. `signal` wraps `_signal` in enums, which takes twenty times as long.
    """
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else []
    handlers = {number: each for number, each in zip(numbers, map(_signal.getsignal, numbers)) if callable(each)}
    is_active = True

    def stand_in(number: int, frame: FrameType | None) -> object:
        # Code in the block may have kept the stand-in, to call it or to install it again later.
        return intercept(handlers[number], number, frame) if is_active else handlers[number](number, frame)

    def restore() -> None:
        for number, handler in handlers.items():
            if _signal.getsignal(number) is stand_in:  # A handler may have installed another.
                _swap_handler(number, handler)

    try:
        for number in handlers:
            _swap_handler(number, stand_in)
        yield
    finally:
        try:
            restore()
        except BaseException:  # From a handler that was restored before the others.
            restore()
            raise
        finally:
            is_active = False


def _swap_handler(number: int, handler: Handler) -> None:
    """Change only Python's handler. `signal.signal` also resets the system's action, with flags such as SA_RESTART."""
    action = _Action()
    _sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


def _is_entering(frame: FrameType) -> bool:
    """Whether the frame is part of entering a context manager, and so returns before the block begins."""
    return frame.f_code.co_name in ("__enter__", "enter_context") or bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _uncatchable(interrupt: BaseException) -> BaseException:
    return _Interrupt() if isinstance(interrupt, (Exception, SystemExit)) else interrupt
