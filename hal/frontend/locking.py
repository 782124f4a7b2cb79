"""The one lock that all compilations in a process share."""

from __future__ import annotations

import os
import threading
from contextlib import contextmanager
from typing import Any, ContextManager, Iterator

_lock = threading.RLock()
_RETRY_SECONDS = 0.05


def compile_lock() -> ContextManager[Any]:
    """One thread at a time compiles, or runs a model in parts: both patch names that all threads see.

    It comes before a model's own lock, since either may call a compiled model.
    """
    return _lock


@contextmanager
def compile_lock_and(lock: threading.RLock) -> Iterator[None]:
    """Hold both locks. It backs off while `lock` is taken, since that holder may be waiting for the compile lock."""
    while True:
        with compile_lock():
            if lock.acquire(timeout=_RETRY_SECONDS):
                try:
                    yield
                finally:
                    lock.release()
                return
        with lock:
            pass


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
