"""What hal computes in another way on an IPU: fused attention; and in float16, masks and tests for overflow."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from hal_ipu.rehearsing.attention import attention, multi_head_attention
from hal_ipu.rehearsing.masks import FiniteMasks

_ON_OVERFLOW = {"isinf": True, "isfinite": False}


class Rewrites(NamedTuple):
    """Which rewrites a model needs."""

    attention: bool = False
    masks: bool = False


class Rewriting(TorchFunctionMode):
    """Applies the rewrites. Meanwhile nn.Transformer layers skip their fused kernels, as they do on an IPU."""

    def __init__(self, masks: bool) -> None:
        super().__init__()
        self._masks = FiniteMasks() if masks else None
        self._saw_attention = False
        self._guards: Any = WeakIdKeyDictionary()

    def needed(self, results: Any) -> Rewrites:
        """The rewrites that the run has needed."""
        return Rewrites(self._saw_attention, self._masks is not None and self._masks.apply_to(results))

    def __torch_function__(self, function: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "").strip("_")
        if name == "multi_head_attention_forward":
            with self:
                return multi_head_attention(*args, **kwargs)
        if name == "scaled_dot_product_attention":
            function, self._saw_attention = attention, True
        elif name == "full" and isinstance(args[-1] if args else None, Tensor):
            function = _full
        elif name in _ON_OVERFLOW and args and args[0].dtype == torch.float16:
            return self._test_for_overflow(name, args[0], sys._getframe(1).f_globals.get("__name__", ""))
        elif function in (Tensor.any, Tensor.all, Tensor.__bool__) and args and args[0] in self._guards:
            return self._through_guard(name, function, args, kwargs)
        return self._masks.call(name, function, args, kwargs) if self._masks else function(*args, **kwargs)

    def _test_for_overflow(self, name: str, tensor: Tensor, caller: str) -> Tensor:
        """PopTorch has no handler for the operators that test for overflow."""
        result = tensor.abs() == math.inf if name == "isinf" else tensor.abs() < math.inf
        if caller.startswith("transformers."):
            self._guards[result] = _ON_OVERFLOW[name]
        return result

    def _through_guard(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        """transformers clamps its values if any has overflowed. An IPU cannot branch so, and always clamps."""
        if name == "bool":
            return self._guards[args[0]]
        result = function(*args, **kwargs)
        self._guards[result] = self._guards[args[0]]
        return result


def _full(size: Any, value: Tensor, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    """Causal masks are made by `full`, and torch's own `full` would read the fill value."""
    return torch.zeros(size, dtype=dtype or value.dtype, **placement).add_(value)
