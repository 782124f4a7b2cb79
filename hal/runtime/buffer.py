"""A tensor that lives on a device. Buffers own all of a backend's handles."""

from __future__ import annotations

import logging
import os
import sys
from typing import Any, Callable

from torch import Tensor

from hal.contract.executable import Executable
from hal.errors import ExecutionError, PluginError
from hal.registry.calls import Plugin

log = logging.getLogger("hal")

_LOST = object()


class Owner:
    """An open executable. It closes once no variant, running call or buffer refers to it."""

    def __init__(self, plugin: Plugin, executable: Executable) -> None:
        self.plugin, self.executable, self._process = plugin, executable, os.getpid()

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call one of the executable's methods, and raise its failure as one of hal's errors."""
        try:
            return getattr(self.executable, method)(*arguments)
        except (Exception, SystemExit) as error:
            raise self.plugin.translate(error, ExecutionError, "run")  # noqa: B904 - it has its cause

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:  # At exit, globals may be gone.
        try:
            # In a forked child, closing could release the device that the parent still uses.
            if not is_finalizing() and (self._process == os.getpid() or self.plugin.backend.fork_safe):
                self.executable.close()
        except Exception as error:  # Closing often follows another error, which this must not hide.
            log.warning("%s", self.plugin.translate(error, ExecutionError, "close"))


class Buffer:
    """Passing a buffer to a variant, or getting one back, never waits for the device. Reading one does.

    `Buffer(tensor)` has no owner yet: the tensor is copied to the device when a variant first takes the buffer.
    A donated buffer stays the same object, and holds the program's result afterwards.
    """

    __slots__ = ("handle", "owner")

    def __init__(self, handle: Any, owner: Owner | None = None) -> None:
        self.handle, self.owner = handle, owner

    def read(self) -> Tensor:
        """The value, which no later run changes. Do not write to it: for a backend without handles it is no copy."""
        if self.is_lost:
            message = "a run failed on the device, and the state that it was given is lost"
            raise ExecutionError(message, code="state-lost", help="start again from a copy on the host", stage="run")
        tensor = self.handle if self.owner is None else self.owner.ask("get", self.handle)
        if not isinstance(tensor, Tensor):
            message = f"Executable.get returned {tensor!r:.100}, not a tensor"
            raise PluginError(message, help="report this to the backend's authors", stage="run")
        return tensor

    def peek(self) -> Tensor | None:
        """A tensor over the buffer's own memory, if PyTorch can reach that. Drop it before the next run."""
        tensor: Tensor | None = self.read() if self.owner is None else self.owner.ask("peek", self.handle)
        return tensor

    def to(self, owner: Owner) -> Any:
        """Move the buffer to an executable, and return its handle. It goes through the host only if it must."""
        if self.owner is not owner:
            if self.owner is None or not owner.ask("takes_handles_of", self.owner.executable):
                self.handle = owner.ask("put", self.read())
            self.owner = owner
        return self.handle

    def lose(self) -> None:
        """Note that a failed run has used up the handle."""
        self.handle, self.owner = _LOST, None

    @property
    def is_lost(self) -> bool:
        """Whether a failed run has used up the handle."""
        return self.handle is _LOST
