"""The KV cache, which stays on the device as buffers that each step writes in place."""

from __future__ import annotations

import weakref
from typing import Any, Sequence

from torch import Tensor, nn


class Handle:
    """A cache tensor, which is either on the host or in a buffer on the device."""

    def __init__(self, tensor: Tensor | None = None) -> None:
        self.tensor = tensor


class DeviceCache(nn.Module):
    """Holds one generation's KV cache at a time. The previous cache goes back to the host, if still in use."""

    def __init__(self, likes: Sequence[Tensor]) -> None:
        super().__init__()
        for index, like in enumerate(likes):  # PopTorch uploads them in the order of their names.
            self.register_buffer(f"cache_{index:06}", like.new_zeros(like.shape))
        self._resident: list[weakref.ref[Handle]] = []

    def load(self, handles: Sequence[Handle], executor: Any) -> None:
        """Before a step: make these handles the cache on the device."""
        if [each() for each in self._resident] == list(handles):
            return
        self.evict(executor)
        for buffer, handle in zip(self.buffers(), handles):
            assert handle.tensor is not None
            buffer.copy_(handle.tensor)
        executor.copyNamedBuffersToDevice()

    def advanced(self) -> list[Handle]:
        """After a step: handles to the buffers that the step wrote."""
        handles = [Handle() for _ in self.buffers()]
        self._resident = [weakref.ref(handle) for handle in handles]
        return handles

    def evict(self, executor: Any) -> None:
        """Copy the cache back to the host, into its handles."""
        handles, self._resident = [each() for each in self._resident], []
        if any(handles):
            executor.copyWeightsToHost()
            for buffer, handle in zip(self.buffers(), handles):
                if handle is not None:
                    handle.tensor = buffer.clone()
