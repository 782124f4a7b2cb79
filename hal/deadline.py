"""One time limit for all of a compilation.

Python code is stopped by an exception that a watching thread raises in it. That needs neither a signal nor the code's
help, but it arrives only once any running native call has returned.
"""

from __future__ import annotations

import ctypes
import math
import sys
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from queue import Empty, SimpleQueue
from types import FrameType
from typing import Iterable, Iterator

from hal.errors import CompileTimeoutError

REMEDY = "raise `timeout` in the config (--timeout), or compile a smaller part of the model"

POLL_SECONDS = 0.005
_CLEANUP_SECONDS, _IMPORT_SECONDS = 2.0, 30.0
# Stopping these halfway leaves a patch, a lock or a broken module behind, so they get some seconds to end.
_DELAYS = {
    **dict.fromkeys(["__enter__", "__exit__", "enter_context", "__del__", "logging"], _CLEANUP_SECONDS),
    "importlib._bootstrap": _IMPORT_SECONDS,
}

_running: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


class _Expired(BaseException):
    """Not an `Exception`, so that it passes the handlers of torch, of plugins and of hal itself."""


class Deadline:
    """Its `with` block raises `CompileTimeoutError` after `seconds`. Of nested deadlines, only the outermost counts.

    Several blocks in turn share the seconds, and the time between them is free.
    """

    def __init__(self, seconds: float, backend: str) -> None:
        self.seconds, self.backend = seconds, backend
        self.stage = "compile"
        self.expired_in: str | None = None
        self._left = seconds
        self._end = self._quiet_until = 0.0
        self._stopped = False
        self._lock = threading.Lock()
        # It wakes the watcher. A Condition is Python code, which an interruption could leave unable to wake anyone.
        self._changes: SimpleQueue[None] = SimpleQueue()

    def __enter__(self) -> None:
        self._outermost = _running.get() is None
        if self._outermost:
            self._stopped = False
            self.allow(self._left)
            arguments = threading.get_ident(), sys._getframe(1)
            self._watcher = threading.Thread(target=self._watch, args=arguments, name="hal-deadline", daemon=True)
            self._watcher.start()
            self._token = _running.set(self)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not self._outermost:
            return
        self._stopped = True
        self._left = self._end - time.monotonic()
        _running.reset(self._token)
        self._changes.put(None)
        self._watcher.join()
        # Whatever the work made of the interruption, it is a timeout. Only Ctrl-C matters more.
        if self.expired_in and (error is None or isinstance(error, (Exception, _Expired))):
            message = f"the compilation did not finish in {self.seconds:g} s: it was at the {self.expired_in} stage"
            raise CompileTimeoutError(message, help=REMEDY, backend=self.backend, stage=self.expired_in) from error

    def allow(self, seconds: float, grace: float = 0.0) -> float:
        """End `seconds` from now, and interrupt nothing for `grace`. Returns the time that was left until now."""
        with self._lock:
            now = time.monotonic()
            left, self._end, self._quiet_until = self._end - now, now + seconds, now + grace
            self._changes.put(None)
        return left

    def _watch(self, thread: int, entry: FrameType) -> None:
        points = SafePoints()
        while (seconds := self._check(thread, entry, points)) is not None:
            with suppress(Empty):
                self._changes.get(timeout=min(seconds, threading.TIMEOUT_MAX))

    def _check(self, thread: int, entry: FrameType, points: SafePoints) -> float | None:
        """Interrupt the thread if it is time to. Returns the seconds until the next check, or None to stop."""
        with self._lock:
            if self._stopped:
                return None
            late = time.monotonic() - max(self._end, self._quiet_until)
            if late < 0:
                return -late
            self.expired_in = self.expired_in or self.stage
            frames = frames_from(sys._current_frames().get(thread))
            if entry not in frames:
                return None
            if points.may_interrupt(frames[: frames.index(entry)], late) and not self._stopped:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Expired))
                self._quiet_until = time.monotonic() + _CLEANUP_SECONDS  # Then again, in case it was swallowed.
            return POLL_SECONDS


class SafePoints:
    """Says when an exception from outside, a timeout's or a signal handler's, may be raised in running code."""

    def __init__(self) -> None:
        self._import_ended = 0.0  # In seconds waited. A cleanup's delay counts from there.

    def may_interrupt(self, frames: Iterable[FrameType], waited: float) -> bool:
        """`frames` are those that the exception would unwind, and it has been put off for `waited` seconds."""
        names = [name for frame in frames for name in (frame.f_code.co_name, frame.f_globals.get("__name__", ""))]
        delay = max((_DELAYS.get(name, 0.0) for name in names), default=0.0)
        if delay == _IMPORT_SECONDS:
            self._import_ended = waited
        return not delay or waited >= min(self._import_ended + delay, _IMPORT_SECONDS)


def frames_from(frame: FrameType | None) -> list[FrameType]:
    """A frame and its callers, the innermost first."""
    return [each for each, _ in traceback.walk_stack(frame)] if frame else []


@contextmanager
def at_stage(name: str) -> Iterator[None]:
    """Tell any deadline which stage to name. Once it has passed, no stage begins."""
    deadline = _unexpired()
    if deadline is None:
        yield
        return
    outer, deadline.stage = deadline.stage, name
    try:
        yield
    finally:
        deadline.stage = outer


@contextmanager
def delegated(counts: bool = True) -> Iterator[float]:
    """Pause the deadline for work that keeps to a limit by itself, such as a child process.

    It yields the seconds that are left. If the work `counts`, its time is taken from them afterwards.
    """
    deadline = _unexpired()
    if deadline is None:
        yield math.inf
        return
    started, left, token = time.monotonic(), deadline.allow(math.inf), _running.set(None)
    try:
        if left <= 0:
            deadline.expired_in = deadline.stage
            raise _Expired
        yield left
    finally:
        _running.reset(token)
        left -= (time.monotonic() - started) * counts
        # The grace lets the work's own timeout reach whoever may try another way.
        deadline.allow(left, grace=_CLEANUP_SECONDS * (left <= 0))


def renew() -> None:
    """Give any deadline its whole allowance again."""
    deadline = _unexpired()
    if deadline is not None:
        deadline.allow(deadline.seconds)


def _unexpired() -> Deadline | None:
    deadline = _running.get()
    if deadline is not None and deadline.expired_in:
        raise _Expired
    return deadline
