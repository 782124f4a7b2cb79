"""A handle that may outlive its variant."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from hal.runtime.variant import Variant


class Held:
    """`ownership` is from `Variant.hold`, and keeps the handle readable."""

    def __init__(self, handle: Any, variant: Variant, ownership: object) -> None:
        self.handle, self._variant, self._ownership = handle, variant, ownership

    def to(self, variant: Variant) -> Any:
        """A handle that this variant takes: the same, if it can be."""
        is_own = variant.executable is self._variant.executable or variant.takes_handles_of(self._variant)
        return self.handle if is_own else variant.put(self.get())

    def get(self) -> Tensor:
        """See `Executable.get`."""
        return self._variant.get(self.handle)

    def peek(self) -> Tensor | None:
        """See `Executable.peek`."""
        return self._variant.peek(self.handle)
