"""What the executable needs from XLA or IREE."""

from __future__ import annotations

from typing import Any, Protocol, Sequence

from torch import Tensor

ALIGNMENT = 64
"""Both runtimes use memory in place only if it is aligned to this, as PyTorch's own allocations are."""


class Runtime(Protocol):
    """One compiled program on one device."""

    def upload(self, tensor: Tensor) -> Any:
        """A buffer for a contiguous tensor. On the CPU it may use the tensor's memory, and keeps it alive."""

    def execute(self, buffers: Sequence[Any]) -> list[Tensor]:
        """Run to the end, and return results that nothing else refers to."""
