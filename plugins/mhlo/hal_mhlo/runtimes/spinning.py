"""Threads that a driver leaves spinning. Mesa's llvmpipe has two, which would take two cores from everything else."""

from __future__ import annotations

import os
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator

_THREADS = Path("/proc/self/task")
_LOOKS, _SECONDS_BETWEEN = 5, 0.01
_LOWEST_PRIORITY = 19


@contextmanager
def spinners_yielding() -> Iterator[None]:
    """Around opening a device. A new thread that runs although there is no work gets the lowest priority."""
    before = set(_THREADS.glob("*"))
    yield
    spinning = set(_THREADS.glob("*")) - before
    with suppress(OSError):  # One has ended.
        for _ in range(_LOOKS):
            time.sleep(_SECONDS_BETWEEN)
            spinning = {thread for thread in spinning if "State:\tR" in (thread / "status").read_text()}
        for thread in spinning:
            os.setpriority(os.PRIO_PROCESS, int(thread.name), _LOWEST_PRIORITY)
