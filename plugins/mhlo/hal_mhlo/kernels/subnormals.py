"""Handlers that make XLA's CPU threads compute with subnormal numbers, as PyTorch's do.

XLA turns on flush-to-zero in each thread of its pool as that starts, and in the calling thread for the length of each
call. No option prevents that. So hal turns it off again: once in the pool, and as the first step of every program.
"""

from __future__ import annotations

import platform
from typing import Any

from llvmlite import ir

from hal_mhlo.kernels import ffi
from hal_mhlo.kernels.language import (
    ADDRESS,
    INDEX,
    NOTHING,
    Pointer,
    atomic,
    atomic_load,
    builder,
    function,
    loop,
    repeating,
    scratch,
    yield_thread,
)
from hal_mhlo.kernels.specs import KEEP_SUBNORMALS, KEEP_SUBNORMALS_IN_POOL, STOP_FLUSHING

_YET_TO_START, _YET_TO_END = 0, 1


def subnormals_module() -> Any:
    """An LLVM module that defines `KEEP_SUBNORMALS` and `KEEP_SUBNORMALS_IN_POOL`."""
    module = ir.Module()
    with ffi.handler(module, KEEP_SUBNORMALS):
        _stop_flushing()
    with function(module, "visit", NOTHING, ADDRESS) as (address,):
        counts = Pointer(address, INDEX)
        _stop_flushing()
        atomic("sub", counts + _YET_TO_START, 1)
        _wait_for_zero(counts + _YET_TO_START)  # Otherwise one thread could take two tasks, and another none.
        atomic("sub", counts + _YET_TO_END, 1)
    with ffi.handler(module, KEEP_SUBNORMALS_IN_POOL) as frame:
        threads, counts = ffi.pool_size(frame), scratch(INDEX, 2)
        counts[_YET_TO_START] = counts[_YET_TO_END] = threads
        for _ in loop(0, threads):
            ffi.schedule(frame, "visit", ffi.as_word(counts.address))
        _wait_for_zero(counts + _YET_TO_END)
    return module


def _stop_flushing() -> None:
    if assembly := STOP_FLUSHING.get(platform.machine()):
        builder().asm(ir.FunctionType(NOTHING, [ADDRESS]), *assembly, [scratch(INDEX, 1).untyped.value], True)


def _wait_for_zero(count: Pointer) -> None:
    with repeating(lambda: atomic_load(count) > 0):
        yield_thread()
