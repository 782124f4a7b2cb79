"""What the executable needs from XLA or IREE."""

from __future__ import annotations

from typing import Any, Protocol, Sequence

from torch import Tensor

from hal.plugin import Workspace
from hal_mhlo.runtimes.schedule import Code

ALIGNMENT = 64
"""Both runtimes use memory in place only if it is aligned to this, as PyTorch's own allocations are."""


class Runtime(Protocol):
    """One compiled program on one device."""

    code: Code

    def __init__(self, code: Code, device: str, results: Sequence[Tensor]) -> None: ...

    @staticmethod
    def build(workspace: Workspace, modules: Sequence[Any], device: str) -> list[bytes]:
        """Compile parsed MLIR modules, which it may edit, to native code."""

    def upload(self, tensor: Tensor) -> Any:
        """A buffer for a contiguous tensor. On the CPU it may use the tensor's memory, and keeps it alive."""

    def upload_copy(self, tensor: Tensor) -> Any:
        """One that programs may write to."""

    def execute(self, resident: list[Any], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run to the end on buffers and then tensors, and return results that nothing else refers to."""

    def execute_buffers(self, buffers: list[Any]) -> list[Any]:
        """Run to the end, and leave the results on the device, in memory that no argument's tensor has."""

    def download(self, buffer: Any, like: Tensor, last_use: bool = False) -> Tensor:
        """A buffer on the host: a copy, unless this is its `last_use`. `like` has its shape and dtype."""


def runtime_class(name: str) -> type[Runtime]:
    """Import one runtime, and not the other."""
    if name == "xla":
        from hal_mhlo.runtimes.xla import XlaRuntime

        return XlaRuntime
    from hal_mhlo.runtimes.iree import IreeRuntime

    return IreeRuntime
