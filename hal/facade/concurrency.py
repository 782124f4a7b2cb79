"""Threads and forks."""

from __future__ import annotations

import os
import threading
from contextlib import contextmanager
from typing import Iterator

import torch

from hal.contract.records import Backend
from hal.errors import ExecutionError

_compiling = threading.RLock()
_started: set[str] = set()
_inherited: set[str] = set()


class Gate:
    """Lets in many calls at once, or one change alone. A waiting change holds back new calls."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._condition = threading.Condition(self._lock)
        self._calls: list[None] = []
        self._changing = False

    def __enter__(self) -> None:
        # No lock, as this is on every call's path. A call signs in and then looks; a change does the reverse.
        self._calls.append(None)
        while self._changing:
            self.__exit__()
            with self._lock:
                self._condition.wait_for(lambda: not self._changing)
            self._calls.append(None)

    def __exit__(self, *exception: object) -> None:
        self._calls.pop()
        if self._changing:
            with self._lock:
                self._condition.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Wait for running calls to end, and keep new ones out."""
        with self._lock:
            self._condition.wait_for(lambda: not self._changing)
            self._changing = True
        try:
            with self._lock:
                self._condition.wait_for(lambda: not self._calls)
            yield
        finally:
            with self._lock:
                self._changing = False
                self._condition.notify_all()


@contextmanager
def compiling(backend: Backend) -> Iterator[None]:
    """One compilation at a time in the process: tracing patches global state in torch."""
    refuse_after_fork(backend)
    _started.add(backend.name)
    with _compiling:
        yield


def refuse_after_fork(backend: Backend) -> None:
    """Raise in a forked child of a process that had used the backend: its threads did not come along."""
    # PyTorch's own thread pool hangs after a fork too, unless it is down to one thread.
    if backend.name in _inherited and not (backend.fork_safe and torch.get_num_threads() == 1):
        raise ExecutionError(
            f"this process was forked after its parent used the {backend.name} backend, whose runtime would hang",
            code="forked",
            help='start workers with "spawn": multiprocessing.get_context("spawn")',
            backend=backend.name,
            stage="run",
        )


def _after_fork() -> None:
    global _compiling
    _compiling = threading.RLock()
    _inherited.update(_started)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
