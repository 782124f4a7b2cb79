"""What a backend's compilation returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Mapping, Sequence

if TYPE_CHECKING:
    from torch import Tensor

    from hal.contract.request import Request


class Executable(ABC):
    """A compiled function from flat tensors to flat tensors. Only `run` is required."""

    reads_weights_in_place = False
    """Whether each run reads `request.model`'s own tensors, and no copy. The core then need not watch their values."""

    @abstractmethod
    def run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return what `request.module(*inputs)` would.

        The inputs are contiguous and match the examples in dtype, and in shape unless `request.symbolic_shapes` is set.
        Do not write to them, nor to the results of an earlier call. With `put` and `get`, the places in
        `request.carried`, `request.resident_inputs` and `request.resident_results` hold handles. A run whose
        results are all handles may return before the device has finished; `get` then waits, and raises its errors.
        """

    def put(self, tensor: Tensor) -> Any:
        """A handle to a copy of the tensor on the device. As a carried input, `run` may overwrite its memory."""
        return tensor

    def get(self, handle: Any) -> Tensor:
        """A copy of what a handle holds. The handle stays valid."""
        tensor: Tensor = handle
        return tensor

    def peek(self, handle: Any) -> Tensor | None:
        """A tensor over the handle's own memory, if PyTorch can reach that. The core drops it before the next run."""
        return None

    def recover(self, handles: Sequence[Any]) -> Sequence[Any] | None:
        """After `run` has raised: handles to the state as it was before, in the place of these. None if it is lost."""
        return handles if type(self).put is Executable.put else None

    def takes_handles_of(self, other: Executable) -> bool:
        """Whether handles from another of the backend's executables are as good as its own.

        If so, a cache stays on the device between a prompt and its steps, and while beams are reordered.
        """
        return False

    def read_weights(self) -> Mapping[str, Tensor]:
        """For a backend that trains by itself: the new values of what its steps have changed, by name.

        With this and `release_optimizer`, `run` may leave both on the device. The core asks when it needs them.
        """
        return {}

    def release_optimizer(self) -> Mapping[str, Mapping[str, Any]]:
        """The optimizer's state, by parameter name, as `torch.optim` has it in `Optimizer.state`.

        The first run, and the first after this call, must take the weights and the state from `request.training`.
        """
        return {}

    def ir(self, request: Request, stage: str) -> str | None:
        """The program's text at one of the backend's `ir_stages`."""
        return None

    def profile(self, request: Request) -> Mapping[str, float] | None:
        """Seconds of a run on `request.inputs`, by the names of `request.graph()`'s nodes; None if it cannot tell."""
        return None

    def refresh(self, request: Request) -> bool:
        """Take the weights of `request.module` and return True. On False, the core compiles again."""
        return False

    def save(self) -> Mapping[str, bytes]:
        """Files, by plain names, from which `hal_load` restores this. They go into artifacts and the cache.

        Unless the backend `needs_model`, they must hold for any values of the weights.
        """
        return {}

    def close(self) -> None:
        """Release the device."""
        return
