"""The state that one call hands to the next."""

from __future__ import annotations

import weakref
from typing import Any, Sequence

from torch import Tensor

from hal.frontend.tensors import same_bits
from hal.runtime.variant import Variant


class CarriedState:
    """Owns the handles to a model's state on the device. Calls that use it take turns.

    The caller can see the model's buffers, and may write to them in ways that leave no mark. So each is written back
    after every call, and its handle is used again only if the buffer still holds exactly that.
    """

    def __init__(self) -> None:
        self._variant: Any = lambda: None
        self._held: dict[int, tuple[Any, Tensor]] = {}

    def run(self, variant: Variant, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Flat tensors to flat tensors."""
        held, spec = self._held if self._variant() is variant else {}, variant.results
        self._held = {}  # The executable may reuse a handle's memory, even in a call that fails.
        arguments: list[Any] = list(inputs)
        for index, _ in spec.carried:
            handle, value = held.get(index, (None, None))
            unchanged = value is not None and same_bits(value, inputs[index])
            arguments[index] = handle if unchanged else variant.put(inputs[index])
        results, held = variant.run(arguments), {}
        for index, place in spec.carried:
            handle, results[place] = results[place], variant.get(results[place])
            if handle is not results[place]:  # Otherwise the backend has no handles, and the buffer is the state.
                returned = spec.sources.count(len(inputs) + place) > 1
                held[index] = handle, results[place].to(inputs[index].device, copy=returned).contiguous()
        self._variant, self._held = weakref.ref(variant), held
        return results

    def clear(self) -> None:
        """Free the handles."""
        self._held = {}
