"""The handler through which XLA's FFI calls a kernel, and the threads that share its tasks.

Each worker has a work-stealing range of the tasks. The first worker is the calling thread, and the others, the helpers,
are threads of XLA's pool. Waking a helper takes as long as a small kernel, so it spins a little for the next kernel.
"""

from __future__ import annotations

import mmap
import sys
from typing import Any

from llvmlite import ir

from hal_mhlo.kernels import ffi
from hal_mhlo.kernels.ffi import DATA, OPERAND_COUNT, OPERANDS, RANK, RESULTS, SIZES, as_word, call_at, follow
from hal_mhlo.kernels.language import (
    ADDRESS,
    CACHE_LINE,
    INDEX,
    INT32,
    NOTHING,
    Index,
    Pointer,
    Term,
    Variable,
    atomic,
    atomic_load,
    builder,
    call,
    function,
    least,
    loop,
    repeating,
    scratch,
    term,
    when,
    yield_thread,
)
from hal_mhlo.kernels.specs import HANDLER, MOST_BUFFERS

KERNEL = ir.FunctionType(NOTHING, [ADDRESS, INDEX])
"""A kernel's type. It takes the addresses of its buffers, and the number of a task."""

_MOST_WORKERS, _LINE = 256, CACHE_LINE // 8
_TAKEN, _KERNEL, _BUFFERS, _SIZE, _DONE, _WORKERS = 0, _LINE, _LINE + 1, _LINE + 2, 2 * _LINE, 3 * _LINE
_RANGE, _PRESENT = 0, 1
"""A worker's range is one word: the next task, and in the upper half the number of tasks left."""
_HUGE_PAGE = 2**21
_IDLE_SPINS = 300
"""How often an idle helper yields before it returns to XLA's pool."""


def team_module() -> Any:
    """The module of `HANDLER`. A call's first operand holds the address of a kernel's record, and the threads."""
    from hal.plugin import usable_cpus  # XLA's child process imports this file, and would take a quarter longer.

    module = ir.Module()
    memory = ir.GlobalVariable(module, ir.ArrayType(INDEX, _WORKERS + _MOST_WORKERS * _LINE), "team")
    memory.initializer, memory.align = ir.Constant(memory.value_type, None), CACHE_LINE
    team = Pointer(Term(memory), INDEX)
    with function(module, "help", NOTHING, INDEX) as (number,):
        idle, worker = Variable(0), _worker(team, number)
        with repeating(lambda: idle.get() < _IDLE_SPINS):
            idle.set(idle.get() + 1)
            with when(atomic_load(worker + _RANGE) >> 32 > 0):
                _work(team, number)
                idle.set(0)
            with when(atomic_load(team + _SIZE) > usable_cpus()):  # Spinning would spend the quota that the work needs.
                idle.set(_IDLE_SPINS)
            yield_thread()
        atomic("xchg", worker + _PRESENT, 0)
    with ffi.handler(module, HANDLER) as frame:
        _launch(team, frame)
    return module


def _launch(team: Pointer, frame: Pointer) -> None:
    buffers, count = scratch(INDEX, MOST_BUFFERS), frame[OPERAND_COUNT] - 1
    launch = follow(frame, OPERANDS, 0, DATA)
    for index in loop(0, count):
        buffers[index] = follow(frame, OPERANDS, index + 1)[DATA]
    buffers[count] = follow(frame, RESULTS, 0)[DATA]
    if sys.platform == "linux":
        with when(buffers[count].differs(buffers[0])):  # Otherwise the kernel works in place.
            _ask_for_huge_pages(follow(frame, RESULTS, 0))
    kernel, tasks = follow(launch, 0)[0], follow(launch, 0)[1]
    size = least(least(launch[1], tasks), _MOST_WORKERS)
    with when(size < 2):
        for task in loop(0, tasks):
            call_at(kernel, KERNEL, buffers.untyped, task)
    with when(size >= 2):
        with repeating(lambda: atomic("xchg", team + _TAKEN, 1).differs(0)):  # Another call's kernel comes first.
            _work(team, 0)
            yield_thread()
        team[_KERNEL], team[_BUFFERS] = kernel, as_word(buffers.address)
        atomic("xchg", team + _SIZE, size), atomic("xchg", team + _DONE, 0)
        for number in loop(0, size):
            first, worker = tasks * number // size, _worker(team, number)
            atomic("xchg", worker + _RANGE, first | tasks * (number + 1) // size - first << 32)
            with when(number > 0), when(atomic("xchg", worker + _PRESENT, 1).equals(0)):
                ffi.schedule(frame, "help", number)
        _work(team, 0)
        with repeating(lambda: atomic_load(team + _DONE) < tasks):
            yield_thread()
        atomic("xchg", team + _TAKEN, 0)


def _ask_for_huge_pages(result: Pointer) -> None:
    """XLA takes new memory in each call, and small pages would fault one by one. Elements are of 4 bytes."""
    size = Variable(4)
    for dim in loop(0, result[RANK]):
        size.set(size.get() * follow(result, SIZES)[dim])
    with when(size.get() >= _HUGE_PAGE):
        start = result[DATA] & -mmap.PAGESIZE
        call("madvise", INT32, start, result[DATA] + size.get() - start, term(mmap.MADV_HUGEPAGE, INT32))


def _work(team: Pointer, own: Index) -> None:
    """Run the tasks in this worker's own range, and then steal from the other workers' ranges.

    The kernel's record is read only after a task is taken: until that task is done, no other kernel can replace it.
    """
    size = atomic_load(team + _SIZE)
    for turn in loop(0, size):
        place = _worker(team, (turn + own) % size) + _RANGE
        span = Variable(atomic_load(place))
        with repeating(lambda: span.get() >> 32 > 0):  # noqa: B023
            taken = builder().cmpxchg(place.address.value, span.get().value, (span.get() + 1 - 2**32).value, "seq_cst")
            with when(Term(builder().extract_value(taken, 1))):
                call_at(team[_KERNEL], KERNEL, follow(team, _BUFFERS).untyped, span.get() & 2**32 - 1)
                atomic("add", team + _DONE, 1)
            span.set(atomic_load(place))


def _worker(team: Pointer, number: Index) -> Pointer:
    return team + _WORKERS + number * _LINE
