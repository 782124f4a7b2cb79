"""Measuring the process's peak memory."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from hal.heap import release_memory


class PeakMemory:
    """How far resident memory rose inside the block. `megabytes` is None where Linux's counters are absent."""

    def __init__(self) -> None:
        self.megabytes: float | None = None
        self._before: float | None = None

    def __enter__(self) -> PeakMemory:
        release_memory(full=True)  # Memory that the allocator has kept would be reused unseen.
        with contextlib.suppress(OSError, IndexError):
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            self._before = _read("VmRSS")
        return self

    def __exit__(self, *exception: object) -> None:
        if self._before is not None:
            self.megabytes = max(_read("VmHWM") - self._before, 0)


def _read(counter: str) -> float:
    return int(re.findall(rf"{counter}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
