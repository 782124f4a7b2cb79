"""A padded tensor with its true size."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Callable

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hal_mhlo.lowering.primitives import guard, pad, take
from hal_mhlo.lowering.tracing import Tracer
from hal_mhlo.rules.promotion import positions

RULES: dict[Any, Callable[..., Any]] = {}
"""Each rule gets the results that export recorded, and then the operator's arguments."""


@dataclass(frozen=True)
class Bounded:
    """The first `size` positions of `padded` along `dim`. The rest holds anything."""

    padded: Tensor
    dim: int
    size: Tensor
    origin: Any = field(default_factory=lambda: Tracer.current().place)
    """The captured node whose result was the first to have this size."""

    @property
    def bound(self) -> int:
        """The largest that `size` can be."""
        return self.padded.shape[self.dim]

    def filled(self, value: Any) -> Tensor:
        """`padded`, with `value` for its padding."""
        return torch.where(positions(self.padded, self.dim) < self.size, self.padded, self.padded.new_full((), value))

    def repeating(self, bound: int) -> Tensor:
        """At this bound, with the last position repeated for its padding."""
        return take(self.padded, self.dim, torch.arange(bound).clamp(max=self.size - 1).clamp(min=0))

    def fitted(self, size: Tensor | int, bound: int) -> Bounded:
        """With another bound, for use beside a tensor of this size."""
        if size is not self.size:
            guard(self.size == size, "a size that depends on values does not match that of another tensor")
        return replace(self, padded=pad(self.padded, self.dim, 0, bound - self.bound, 0))

    def exactly(self, size: int) -> Tensor:
        """As an ordinary tensor."""
        return self.fitted(size, size).padded


def among(arguments: Any) -> list[Bounded]:
    """The bounded tensors in nested arguments."""
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Bounded)]


def open_dims(example: Any) -> list[int]:
    """The dimensions of a recorded result whose sizes depend on values."""
    return [dim for dim, size in enumerate(getattr(example, "shape", ())) if not isinstance(size, int)]
