"""Calling plugin code that may raise, exit or never return."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from typing import Callable, Generic, TypeVar

from hal.errors import ConfigError

T = TypeVar("T")

DEFAULT_SECONDS = 20.0
# Each call gets a head start, so healthy plugins import one at a time, while hung plugins time out together.
_HEAD_START_SECONDS = 3.0


class TimedCall(Generic[T]):
    """Runs `work` on a daemon thread, which is abandoned if it hangs."""

    def __init__(self, work: Callable[..., T], *arguments: object) -> None:
        self._seconds = probe_seconds()
        self._deadline = time.monotonic() + self._seconds
        self._results: list[T] = []
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(work, *arguments), name="hal-probe", daemon=True)
        self._thread.start()
        self._thread.join(min(_HEAD_START_SECONDS, self._seconds))

    def _run(self, work: Callable[..., T], *arguments: object) -> None:
        try:
            self._results.append(work(*arguments))
        except Exception as error:
            self._error = error
        except BaseException as error:
            self._error = RuntimeError(f"the plugin tried to end the process with {error!r}")

    def result(self) -> T:
        """The work's result. Raises the work's exception, or TimeoutError."""
        self._thread.join(max(0.0, self._deadline - time.monotonic()))
        if self._error is not None:
            raise self._error
        if not self._results:
            raise TimeoutError(f"timed out: no answer in {self._seconds:g} s (HAL_PROBE_TIMEOUT sets the limit)")
        return self._results[0]


def probe_seconds() -> float:
    """How long `hal_devices` may take."""
    text = os.environ.get("HAL_PROBE_TIMEOUT") or str(DEFAULT_SECONDS)
    with suppress(ValueError):
        if 0 < float(text) < threading.TIMEOUT_MAX:
            return float(text)
    raise ConfigError(
        f"HAL_PROBE_TIMEOUT={text!r} is not a number of seconds above 0",
        code="invalid-value",
        help="correct or unset the environment variable",
    )
