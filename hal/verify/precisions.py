"""Running eager at another precision, to learn how much of a difference rounding can explain."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from hal._torch.eager import OperatorMode, tree_map
from hal.verify.tolerance import TOLERANCES

_ACTIVATIONS = {
    torch.ops.aten.linear.default: (0, -1),
    torch.ops.aten.mm.default: (0, -1),
    torch.ops.aten.addmm.default: (1, -1),
    torch.ops.aten.convolution.default: (0, 1),
}
"""By operator: the position of its activations among the arguments, and the dimension that is summed over."""


class Widening(OperatorMode):
    """For a more precise run: casts that the model makes itself, or autocast, go to `dtype` instead."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._wider = {narrow: dtype for narrow in TOLERANCES if TOLERANCES[narrow] > TOLERANCES[dtype]}

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten.view.dtype:
            raise TypeError("the model reads the bits of its values")
        args, kwargs = tree_map(lambda v: self._wider.get(v, v) if isinstance(v, torch.dtype) else v, (args, kwargs))
        return op(*args, **kwargs)


class RoundedActivations(OperatorMode):
    """For a less precise run: activations are rounded to 16-bit integers, as a backend may do for int8 weights."""

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        place, dim = _ACTIVATIONS.get(op, (None, 0))
        if place is None or args[place].dtype != torch.float32 or not args[place].numel():
            return op(*args, **kwargs)
        unit = args[place].abs().amax(dim, keepdim=True).clamp(min=1e-30) / (2**15 - 1)
        return op(*args[:place], (args[place] / unit).round() * unit, *args[place + 1 :], **kwargs)
