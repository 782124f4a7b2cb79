"""The model's state, which one call hands to the next."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from hal.frontend.tensors import same_bits
from hal.runtime.buffer import Buffer
from hal.runtime.variant import Variant


class DeviceState:
    """Keeps the tensors that forward changes on the device between calls. Calls that use it take turns.

    The caller can see the model's own tensors, and may write to them in ways that leave no mark. So each is written
    back after every call, and its buffer is used again only if the tensor still holds exactly that value.
    """

    def __init__(self) -> None:
        self._kept: dict[int, tuple[Buffer, Tensor]] = {}
        """By flat input: its buffer, and the value that was written back."""

    def run(self, variant: Variant, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Flat tensors to flat tensors."""
        kept, self._kept, spec = self._kept, {}, variant.results  # A call that fails keeps nothing.
        arguments: list[Any] = list(inputs)
        for index, _ in spec.carried:
            buffer, value = kept.pop(index, (None, None))
            is_current = value is not None and same_bits(value, inputs[index])
            arguments[index] = buffer if is_current else Buffer(inputs[index])
        results, kept = variant.run(arguments), {}
        for index, place in spec.carried:
            buffer, results[place] = arguments[index], arguments[index].read()
            if buffer.handle is not results[place]:  # Otherwise the backend has no handles, and nothing is to be kept.
                is_returned = spec.sources.count(len(inputs) + place) > 1
                kept[index] = buffer, results[place].to(inputs[index].device, copy=is_returned).contiguous()
        self._kept = kept
        return results

    def clear(self) -> None:
        """Free the buffers."""
        self._kept = {}
