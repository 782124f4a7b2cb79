"""Giving the memory that tracing and compiling have freed back to the system."""

from __future__ import annotations

import contextlib
import ctypes
import gc


def release_memory(generation: int = 1) -> None:
    """Graphs hold cycles, so only the collector frees them, and glibc keeps what is freed."""
    gc.collect(generation)
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
