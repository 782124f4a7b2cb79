"""`arange(start, start + count)` for a tensor `start`: its length is known, though the tracer cannot tell."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hal._torch.eager import version_of

_ADDITIONS = (Tensor.add, Tensor.__add__, Tensor.__radd__)


class Ranges:
    """Calls torch's functions during a trace, and remembers each sum of an integer tensor and a count."""

    def __init__(self) -> None:
        self._sums: dict[int, tuple[Tensor, Tensor, Any, Any]] = {}

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function is torch.arange and len(args) == 2 and id(args[1]) in self._sums:
            end, start, count, versions = self._sums[id(args[1])]
            if args[0] is start and versions == (version_of(start), version_of(end)):
                steps = torch.arange(count, **kwargs)
                return steps + start.to(steps)
        result = function(*args, **kwargs)
        is_sum = (
            any(function is each for each in _ADDITIONS) and not kwargs and isinstance(args[1], (int, torch.SymInt))
        )
        if is_sum and args[0].dtype == torch.int64 and not args[0].dim():
            self._sums[id(result)] = result, args[0], args[1], (version_of(args[0]), version_of(result))
        return result
