"""The model's weights on the device, and keeping the caller's in step with them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hal.compiler.variant import Variant
from hal.model.tensors import plain
from hal.model.writes import WriteMarks
from hal.runtime.state import same_bits
from hal.runtime.training.held import Held


@dataclass
class _Weight:
    tensor: Tensor
    held: Held
    marks: WriteMarks | None = None
    """The caller's tensor as it was when it fell behind; None while it is current."""
    copy: Tensor | None = None
    """What the handle holds, if the host cannot look at that."""

    def is_right(self) -> bool:
        """Whether the caller has left the tensor alone. Writes through `.data` show only in the values."""
        if self.marks is not None:
            return self.marks.read() == self.marks.marks
        value = self.held.peek() if self.copy is None else self.copy
        return value is not None and same_bits(value.to(self.tensor.device), plain(self.tensor))


class DeviceWeights:
    """The caller's tensors have the last word: one that was written to is uploaded again."""

    def __init__(self) -> None:
        self._weights: dict[int, _Weight] = {}

    @property
    def are_ahead(self) -> bool:
        """Whether the caller's tensors lack some steps."""
        return any(weight.marks for weight in self._weights.values())

    def handle(self, tensor: Tensor, variant: Variant) -> Any:
        """For the next step."""
        weight = self._weights.get(id(tensor))
        if weight is not None and weight.is_right():
            return weight.held.to(variant)
        self._weights.pop(id(tensor), None)
        return variant.put(plain(tensor))

    def keep(self, tensor: Tensor, held: Held, is_new: bool, lazily: bool) -> None:
        """The handle from a step. Unless it `is_new`, it holds what went in."""
        weight = self._weights.setdefault(id(tensor), _Weight(tensor, held))
        weight.held = held
        if weight.marks is None and (is_new or lazily):
            weight.marks, weight.copy = WriteMarks([tensor]), None
        elif weight.marks is None and weight.copy is None and held.peek() is None:
            weight.copy = plain(tensor).clone()

    def write_back(self) -> None:
        """Give the caller's tensors the latest steps."""
        for key, weight in list(self._weights.items()):
            if weight.marks is not None and not (weight.is_right() and self._written_back(weight)):
                del self._weights[key]

    def clear(self) -> None:
        """Free the handles."""
        self._weights.clear()

    def _written_back(self, weight: _Weight) -> bool:
        """Returns whether its handle is worth keeping."""
        visible = weight.held.peek()
        value = weight.held.get() if visible is None else visible
        weight.tensor.copy_(value)
        if value is weight.held.handle and value.device == weight.tensor.device:  # The backend has no handles.
            return False
        weight.marks, weight.copy = None, value.to(weight.tensor.device) if visible is None else None
        return True
