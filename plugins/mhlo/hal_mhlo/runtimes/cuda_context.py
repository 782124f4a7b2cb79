"""IREE allocates in the calling thread's CUDA context, and replaces that context when it opens a GPU."""

from __future__ import annotations

import ctypes
import functools
from contextlib import contextmanager
from typing import Any, Iterator


@contextmanager
def primary_context(index: int) -> Iterator[None]:
    """Make the GPU's primary context, which PyTorch uses too, current inside the block."""
    driver, context = _retained(index)
    driver.cuCtxPushCurrent_v2(context)
    try:
        yield
    finally:
        driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


@functools.lru_cache(maxsize=None)
def _retained(index: int) -> tuple[Any, ctypes.c_void_p]:
    driver, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
    status = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), index)
    if status := status or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        raise OSError(f"NVIDIA's driver does not open cuda:{index}: its error is {status}")
    return driver, context
