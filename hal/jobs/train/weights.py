"""The model's weights on the device, and keeping the caller's in step with them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hal.frontend.tensors import plain, same_bits, type_of
from hal.frontend.writes import WriteMarks
from hal.jobs.train.held import Held
from hal.runtime.variant import Variant


@dataclass
class _Weight:
    tensor: Tensor
    held: Held
    type: Any
    is_spare: bool
    """Whether steps read the caller's tensor, so that the handle is only memory for its next value."""
    marks: WriteMarks | None = None
    """The caller's tensor as it was when it fell behind; None while it is current."""
    copy: Tensor | None = None
    """What the handle holds, if the host cannot look at that."""

    def is_valid(self) -> bool:
        """False if the caller has written to the tensor. Writes through `.data` show only in the values."""
        if self.marks is not None:
            return self.marks.read() == self.marks.marks
        if self.is_spare:
            return bool(self.type == type_of(self.tensor))
        value = self.held.peek() if self.copy is None else self.copy
        return value is not None and same_bits(value.to(self.tensor.device), plain(self.tensor))

    def write_back(self) -> bool:
        """Update the caller's tensor. False if the handle is a mere copy on the same device, not worth keeping."""
        visible = self.held.peek()
        value = self.held.get() if visible is None else visible
        self.tensor.copy_(value)
        is_needless = value is self.held.handle and value.device == self.tensor.device
        self.marks, self.copy = None, None if self.is_spare or visible is not None else value.to(self.tensor.device)
        return not is_needless


class DeviceWeights:
    """The caller's tensors have the last word: one that was written to is uploaded again."""

    def __init__(self) -> None:
        self._weights: dict[int, _Weight] = {}

    @property
    def are_ahead(self) -> bool:
        """Whether the caller's tensors lack some steps."""
        return any(weight.marks for weight in self._weights.values())

    def handle(self, tensor: Tensor, variant: Variant, is_spare: bool) -> Any:
        """The handle to a weight, for the next step."""
        weight = self._weights.get(id(tensor))
        if weight is not None and weight.is_spare == is_spare and weight.is_valid():
            return weight.held.to(variant)
        self._weights.pop(id(tensor), None)
        return variant.put(plain(tensor))

    def keep(self, tensor: Tensor, held: Held, is_spare: bool, is_new: bool) -> None:
        """Keep the handle that a step returned. Unless it `is_new`, its value is the one that went in."""
        weight = self._weights.setdefault(id(tensor), _Weight(tensor, held, type_of(tensor), is_spare))
        weight.held = held
        if weight.marks is None and is_new:
            weight.marks, weight.copy = WriteMarks([tensor]), None
        elif weight.marks is None and weight.copy is None and not is_spare and held.peek() is None:
            weight.copy = plain(tensor).clone()

    def write_back(self) -> None:
        """Bring the caller's tensors up to date."""
        for key, weight in list(self._weights.items()):
            if weight.marks is not None and not (weight.is_valid() and weight.write_back()):
                del self._weights[key]

    def clear(self) -> None:
        """Free the handles."""
        self._weights.clear()
