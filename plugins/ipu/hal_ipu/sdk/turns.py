"""Programs that take turns on this process's IPUs. A detached program keeps its code, and attaches when called."""

from __future__ import annotations

import logging
import threading
import weakref
from contextlib import contextmanager
from typing import Any, Callable, Iterator

log = logging.getLogger("hal")

_lock = threading.RLock()
_attached: weakref.WeakKeyDictionary[Turn, None] = weakref.WeakKeyDictionary()
"""The attached programs, least recently used first."""


class Turn:
    """One program's claim to `ipus` IPUs. Programs of one `family`, a compiled model, are never attached together."""

    def __init__(self, ipus: int, family: object, detach: Callable[[], None]) -> None:
        self.ipus, self._family = ipus, family
        self.lock = threading.RLock()
        """Held while the program uses the device."""
        self._detach: Any = weakref.WeakMethod(detach)

    @contextmanager
    def taken(self, attach: Callable[[], None], usable: Callable[[], int]) -> Iterator[None]:
        """Hold the device inside the block. `usable` counts the IPUs that are free, or that hal holds."""
        while True:
            with self.lock:
                if self in _attached:
                    with _lock:
                        _attached[self] = _attached.pop(self)
                    yield
                    return
            self._attach(attach, usable)

    def give_up(self) -> None:
        """After the program has let go of the device for good."""
        with _lock:
            _attached.pop(self, None)

    def _attach(self, attach: Callable[[], None], usable: Callable[[], int]) -> None:
        for other in [other for other in _others() if other._family is self._family]:
            other._give_way()
        room = usable() - self.ipus if _others() else 0
        while (others := _others()) and held_ipus() > room:
            others[0]._give_way()
        while True:
            try:
                with self.lock:
                    attach()
                    with _lock:
                        _attached[self] = None
                return
            except Exception as error:  # Without gcipuinfo, nothing else shows what other processes hold.
                if not (could_not_acquire(error) and (others := _others())):
                    raise
                others[0]._give_way()

    def _give_way(self) -> None:
        with self.lock:
            if self in _attached and (detach := self._detach()) is not None:
                log.info("a program gives its %d IPUs to another", self.ipus)
                detach()
            self.give_up()


def held_ipus() -> int:
    """The number of IPUs that hal's programs hold."""
    return sum(turn.ipus for turn in _others())


def could_not_acquire(error: Exception) -> bool:
    """Whether PopTorch found too few IPUs free."""
    return "Failed to acquire" in str(error)


def _others() -> list[Turn]:
    with _lock:
        return [turn for turn in _attached if turn.ipus]
