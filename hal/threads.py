"""How many CPU threads a call uses. PyTorch keeps that number separately for each Python thread."""

from __future__ import annotations

import ctypes
import functools
import threading
from typing import Any, Callable, TypeVar

import torch

from hal._torch.eager import NATIVE_LIBRARY
from hal.host import within_quota

T = TypeVar("T")

_seen = threading.local()
_latest = 0


def followed_threads() -> int:
    """PyTorch's thread count as any thread last set it, within the container's CPU quota, which PyTorch ignores.

    The count is shared, since callers with different counts must not each rebuild a model that they share.
    """
    global _latest
    count = torch.get_num_threads()
    if count != getattr(_seen, "count", None):
        _latest, _seen.count = within_quota(count), count
    return _latest


def on_threads(count: int | None, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `function` with `count` intra-op threads. Unlike `torch.set_num_threads`, it leaves other threads alone."""
    before = torch.get_num_threads()
    if count is None or count == before:
        return function(*args, **kwargs)
    set_openmp, set_mkl = _setters()
    set_openmp(count)
    in_mkl = set_mkl(count)
    try:
        return function(*args, **kwargs)
    finally:
        set_openmp(before)
        set_mkl(in_mkl)


@functools.lru_cache(maxsize=None)
def _setters() -> list[Any]:
    """The functions that set OpenMP's and MKL's thread counts. Not every build of torch has both libraries."""
    library = ctypes.PyDLL(NATIVE_LIBRARY)
    return [getattr(library, name, lambda count: 0) for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local")]
