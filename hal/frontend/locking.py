"""The locks that keep compilations and calls apart. Take them in this order.

- The compile lock: one for the process, since compiling patches names that all threads see.
  A warm call takes it if the call has graph breaks, if its backend runs the module and so records effects, or if it
  replays an effect on an object that a compilation has reserved.
- A model's locks: held by a compilation of that model, and by a call while it replays its effects on the model.
- The effects lock: one for the process, and held only for a moment. See `reserving`.
"""

from __future__ import annotations

import os
import threading
import weakref
from contextlib import ExitStack, contextmanager
from typing import Any, ContextManager, Iterable, Iterator, Sequence

from torch import nn

_RETRY_SECONDS = 0.05

_compile_lock, _effects_lock = threading.RLock(), threading.RLock()
_module_locks: dict[int, threading.RLock] = {}
"""By the id of a module."""
_reserved: weakref.WeakKeyDictionary[object, set[int]] = weakref.WeakKeyDictionary()


def compile_lock() -> ContextManager[Any]:
    """The compile lock. To compile a model that other threads may be calling, use `compile_lock_for`."""
    return _compile_lock


def compile_lock_for(model: nn.Module, *locks: threading.RLock) -> ContextManager[None]:
    """The compile lock, with the model's locks and any further `locks`."""
    return compile_lock_and(*locks, *_locks_of([*model.modules()]))


@contextmanager
def compile_lock_and(*locks: threading.RLock) -> Iterator[None]:
    """Hold the compile lock and `locks`. It backs off from a busy lock, whose holder may need the compile lock."""
    while True:
        with compile_lock(), ExitStack() as held:
            for lock in locks:
                if not lock.acquire(timeout=_RETRY_SECONDS):
                    break
                held.callback(lock.release)
            else:
                yield
                return
        with lock:
            pass


def model_lock(modules: Sequence[nn.Module]) -> ContextManager[Any]:
    """The locks of the model that has these modules. Models that share a module share a lock."""
    locks = _locks_of(modules)
    return locks[0] if len(locks) == 1 else _holding(locks)


@contextmanager
def reserving(owner: object) -> Iterator[set[int]]:
    """Gives a set for the ids of objects that a run of a copy may write to and restore, such as a closure's list.

    No effect is replayed inside the block. Afterwards, while `owner` lives, a replay that writes to a reserved
    object waits for the compile lock. Otherwise that run would undo that call's write along with its own.
    """
    with _effects_lock:
        yield _reserved.setdefault(owner, set())


def effects_lock() -> ContextManager[Any]:
    """The lock under which effects are replayed, and objects reserved."""
    return _effects_lock


def any_reserved(objects: Iterable[object]) -> bool:
    """Whether a run of a copy has reserved one of the objects. Hold the effects lock."""
    return bool(_reserved) and any(id(each) in ids for each in objects for ids in _reserved.values())


def _locks_of(modules: Sequence[nn.Module]) -> list[threading.RLock]:
    """In one order for all threads. A new module joins the lock of the others, so most models have a single lock."""
    locks = {_module_locks.get(id(module)) for module in modules}
    if None in locks:
        shared = next(filter(None, locks), None) or threading.RLock()
        for module in modules:
            if id(module) not in _module_locks:
                weakref.finalize(module, _module_locks.pop, id(module), None)
        locks = {_module_locks.setdefault(id(module), shared) for module in modules}
    return sorted(filter(None, locks), key=id)


@contextmanager
def _holding(locks: Sequence[threading.RLock]) -> Iterator[None]:
    with ExitStack() as held:
        for lock in locks:
            held.enter_context(lock)
        yield


def _after_fork() -> None:
    global _compile_lock, _effects_lock
    _compile_lock, _effects_lock = threading.RLock(), threading.RLock()
    _module_locks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
