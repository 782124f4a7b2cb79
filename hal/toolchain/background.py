"""Native tools that run beside the rest of a compilation."""

from __future__ import annotations

import threading
from concurrent.futures import Future, wait
from typing import Callable, Generic, TypeVar

from hal.deadline import REMEDY, delegated
from hal.errors import CompileTimeoutError
from hal.toolchain.workspace import Workspace

T = TypeVar("T")

_CANCEL_SECONDS = 2


class Background(Generic[T]):
    """Calls `work` on a thread, with a `Workspace` of its own. `name` is how errors call it."""

    def __init__(self, name: str, timeout: float, work: Callable[[Workspace], T]) -> None:
        self._name, self._workspace = name, Workspace(timeout)
        self._outcome: Future[T] = Future()
        threading.Thread(target=self._run, args=(work,), name="hal-background", daemon=True).start()

    def result(self) -> T:
        """What the work returned or raised. The wait counts against the compilation's time, as a tool's does."""
        try:
            with delegated() as left:
                if not wait([self._outcome], min(left, threading.TIMEOUT_MAX)).done:
                    message = f"{self._name} did not finish in the {left:.3g} s that the compilation had left"
                    raise CompileTimeoutError(message, help=REMEDY)
        finally:
            self.cancel()
        return self._outcome.result()

    def cancel(self) -> None:
        """Kill its tools, if any still run."""
        self._workspace.cancel()
        wait([self._outcome], _CANCEL_SECONDS)

    def _run(self, work: Callable[[Workspace], T]) -> None:
        try:
            with self._workspace:
                value = work(self._workspace)
        except BaseException as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(value)
