"""Attention masks that stay finite in float16."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten
from torch.utils.weak import WeakIdKeyDictionary

_EXTREME = -6e4
"""Adding a score to anything lower can overflow float16."""
FINITE_MASK = -1e4
LOW = FINITE_MASK / 2
HIDDEN = -3e4
"""Replaces -inf, which attention treats differently from a low number. Twice this value is still finite."""
_MAKE_MASKS = {
    *("tensor", "as_tensor", "scalar_tensor", "full", "full_like", "new_full"),
    *("fill", "masked_fill", "setitem", "where", "mul", "rmul", "eq", "ne"),
}
_SCALE = ("mul", "rmul", "imul", "div", "truediv", "itruediv")
_END_MASKS = ("softmax", "scaled_dot_product_attention")


class FiniteMasks:
    """Gives masks a higher value than the model asks for, and tracks the masks to see whether results change."""

    def __init__(self) -> None:
        self._saw_masks = self._saw_infinity = self._shows = False
        self._masked: Any = WeakIdKeyDictionary()

    def apply_to(self, results: Any) -> bool:
        """A mask's low value may be changed only if it reaches nothing but a softmax, and reaches that unscaled."""
        return self._saw_masks and not self._shows and not self._any_masked(results)

    def call(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        extremes = [each for each in (*args, *kwargs.values()) if name in _MAKE_MASKS and _is_extreme(each)]
        is_made = bool(extremes)
        if is_made:
            self._saw_infinity |= -math.inf in extremes
            args, kwargs = [*map(_finite, args)], {key: _finite(value) for key, value in kwargs.items()}
        is_masked = is_made or self._any_masked((args, kwargs))
        if name in ("add", "iadd") and len(args) == 2 and all(isinstance(each, Tensor) for each in args):
            args = self._absorbing(args[0], args[1], in_place=function.__name__ in ("add_", "__iadd__"))
        result = function(*args, **kwargs)
        # A row that is all -inf gives NaN, which the model may go on to replace.
        self._shows |= name in ("isnan", "nan_to_num") and self._saw_masks and self._saw_infinity
        if name in _SCALE and not is_made and self._any_masked(args):
            self._shows |= all(getattr(each, "dtype", None) != torch.bool for each in args)
        if is_masked:
            self._note_masked(name, _tensors(args[0] if name == "setitem" else result), is_made)
        return result

    def _any_masked(self, tree: Any) -> bool:
        return any(tensor in self._masked for tensor in _tensors(tree))

    def _absorbing(self, first: Tensor, second: Tensor, in_place: bool) -> tuple[Tensor, Tensor]:
        """The terms of a sum. In float32 a mask leaves nothing of a score, which shows where a row is all masked."""
        if second in self._masked:
            return (first.masked_fill_ if in_place else first.masked_fill)(_absorbed(first, second), 0), second
        return first, second.masked_fill(_absorbed(second, first), 0) if first in self._masked else second

    def _note_masked(self, name: str, tensors: list[Tensor], is_made: bool) -> None:
        if name in _END_MASKS:
            self._saw_masks = True
            return
        for tensor in tensors:
            self._shows |= is_made and not (tensor.is_floating_point() or tensor.dtype == torch.bool)
            self._masked[tensor] = True
            if is_made and tensor._base is not None:  # It was written through a view.
                self._masked[tensor._base] = True


def _absorbed(scores: Tensor, mask: Tensor) -> Tensor:
    """Where a score is low already, another mask has been added, which stays."""
    return (mask <= LOW).logical_and(scores > LOW)


def _is_extreme(value: Any) -> bool:
    return type(value) in (int, float) and value <= _EXTREME


def _finite(value: Any) -> Any:
    return type(value)(HIDDEN if value == -math.inf else FINITE_MASK) if _is_extreme(value) else value


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, Tensor)]
