"""Timing several engines fairly."""

from __future__ import annotations

import time
from typing import Callable, Hashable, Mapping, TypeVar

import torch

K = TypeVar("K", bound=Hashable)

_HAS_MPS = torch.backends.mps.is_available()
_WARM_UP_CALLS = 2
_BURST_SECONDS = 0.1
_MAX_BURST_CALLS = 500
_QUIET_SECONDS, _MAX_WAIT_SECONDS = 0.01, 0.5


def interleaved(engines: Mapping[K, Callable[[], object]], rounds: int) -> dict[K, list[float]]:
    """Seconds for each call. Engines take turns in short bursts, so that a drifting machine slows all alike."""
    samples: dict[K, list[float]] = {name: [] for name in engines}
    names = list(engines)
    for run in list(engines.values()) * _WARM_UP_CALLS:
        _timed(run)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            _wait_for_quiet()
            if _timed(engines[name]) > 10 * _BURST_SECONDS:  # One call this long is a burst by itself.
                samples[name].append(_timed(engines[name]))
                continue
            burst: list[float] = []
            while sum(burst) < _BURST_SECONDS and len(burst) < _MAX_BURST_CALLS:
                burst.append(_timed(engines[name]))
            samples[name] += burst
    return samples


def _timed(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    wait_for_devices()
    return time.perf_counter() - started


def wait_for_devices() -> None:
    """Synchronize each GPU that holds tensors. Synchronizing an unused GPU would initialize it."""
    for kind in (getattr(torch, name) for name in ("cuda", "xpu") if hasattr(torch, name)):
        for index in range(kind.device_count()) if kind.is_initialized() else ():
            if kind.memory_reserved(index):
                kind.synchronize(index)
    if _HAS_MPS:
        torch.mps.synchronize()


def _wait_for_quiet() -> None:
    """An engine's idle threads spin for a while after its last call, and would slow the next engine."""
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    while time.monotonic() < deadline:
        used = time.process_time()
        time.sleep(_QUIET_SECONDS)
        if time.process_time() - used < _QUIET_SECONDS / 5:
            return
