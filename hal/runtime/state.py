"""The state that one call hands to the next."""

from __future__ import annotations

import weakref
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor

from hal.compiler.variant import Variant
from hal.model.tensors import plain, type_of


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


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Of two contiguous tensors on one device."""
    if type_of(first) != type_of(second):
        return False
    words = [_words(tensor) for tensor in (first, second)]
    return torch.equal(*(words if words[0].dtype == words[1].dtype else (each.view(torch.uint8) for each in words)))


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """They show a write that leaves no mark, and need no copy to compare with."""
    return [int(total) for total in [_words(plain(tensor)).sum() for tensor in tensors]]


def _words(tensor: Tensor) -> Tensor:
    """Its bytes; in eights where they can be, which is several times quicker."""
    memory = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return memory if len(memory) % 8 or memory.storage_offset() % 8 or not len(memory) else memory.view(torch.int64)
