"""What hal computes in another way on an IPU: fused attention; and in float16, masks and tests for overflow."""

from __future__ import annotations

import math
import sys
import types
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten
from torch.utils.weak import WeakIdKeyDictionary

_EXTREME = -6e4
"""Adding a score to anything lower can overflow float16."""
FINITE_MASK = -1e4
_LOW = FINITE_MASK / 2
_HIDDEN = -3e4
"""In the place of -inf, which attention tells from a low number. Two of them still have a finite sum."""
_MAKE_MASKS = {
    *("tensor", "as_tensor", "scalar_tensor", "full", "full_like", "new_full"),
    *("fill", "masked_fill", "setitem", "where", "mul", "rmul", "eq", "ne"),
}
_ON_OVERFLOW = {"isinf": True, "isfinite": False}
_SCALE = ("mul", "rmul", "imul", "div", "truediv", "itruediv")
_END_MASKS = ("softmax", "scaled_dot_product_attention")
_ZEROES_HIDDEN_ROWS = torch.__version__ >= "2.5"

# torch's own code, run so that the mode sees the calls inside it.
_multi_head_attention = types.FunctionType(
    functional.multi_head_attention_forward.__code__,
    {**vars(functional), "has_torch_function": lambda tensors: False},
    argdefs=functional.multi_head_attention_forward.__defaults__,
)


class Rewrites(NamedTuple):
    """Which of them a model needs."""

    attention: bool = False
    masks: bool = False


class Rewriting(TorchFunctionMode):
    """While it is on, nn.Transformer layers also skip their fused kernels, as they do on an IPU."""

    def __init__(self, masks: bool) -> None:
        super().__init__()
        self._rewrites_masks = masks
        self._saw_attention = self._saw_masks = self._saw_infinity = self._shows = False
        self._masked: Any = WeakIdKeyDictionary()
        self._guards: Any = WeakIdKeyDictionary()

    def needed(self, results: Any) -> Rewrites:
        """After a run. A low number may be changed only if it reaches nothing but a softmax, and that unscaled."""
        shows = self._shows or any(tensor in self._masked for tensor in _tensors(results))
        return Rewrites(self._saw_attention, self._saw_masks and not shows)

    def __torch_function__(self, function: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "").strip("_")
        if name == "multi_head_attention_forward":
            with self:
                return _multi_head_attention(*args, **kwargs)
        if name == "scaled_dot_product_attention":
            function, self._saw_attention = _attention, True
        elif name == "full" and isinstance(args[-1] if args else None, Tensor):
            function = _full
        elif name in _ON_OVERFLOW and args and args[0].dtype == torch.float16:
            return self._test_for_overflow(name, args[0], sys._getframe(1).f_globals.get("__name__", ""))
        elif function in (Tensor.any, Tensor.all, Tensor.__bool__) and args and args[0] in self._guards:
            return self._through_guard(name, function, args, kwargs)
        if not self._rewrites_masks:
            return function(*args, **kwargs)
        is_made = name in _MAKE_MASKS and any(map(_is_extreme, (*args, *kwargs.values())))
        if is_made:
            self._saw_infinity |= any(_is_extreme(each) and math.isinf(each) for each in (*args, *kwargs.values()))
            args, kwargs = [*map(_finite, args)], {key: _finite(value) for key, value in kwargs.items()}
        if name in ("add", "iadd") and len(args) == 2 and all(isinstance(each, Tensor) for each in args):
            args = self._absorbing(args[0], args[1], in_place=function.__name__ in ("add_", "__iadd__"))
        result = function(*args, **kwargs)
        # A row that is all -inf gives NaN, which the model may go on to replace.
        self._shows |= name in ("isnan", "nan_to_num") and self._saw_masks and self._saw_infinity
        if name in _SCALE and not is_made and any(each in self._masked for each in _tensors(args)):
            self._shows |= all(getattr(each, "dtype", None) != torch.bool for each in args)
        if is_made or any(tensor in self._masked for tensor in _tensors((args, kwargs))):
            self._note_masked(name, _tensors(args[0] if name == "setitem" else result), is_made)
        return result

    def _test_for_overflow(self, name: str, tensor: Tensor, caller: str) -> Tensor:
        """PopTorch has no handler for these."""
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

    def _absorbing(self, first: Tensor, second: Tensor, in_place: bool) -> tuple[Tensor, Tensor]:
        """The terms of a sum. In float32 a mask leaves nothing of a score, which shows where a row is all masked."""
        if second in self._masked:
            hidden = second <= _LOW
            hidden = hidden.logical_and(first > _LOW) if first in self._masked else hidden
            return first.masked_fill_(hidden, 0) if in_place else first * hidden.logical_not(), second
        return first, second * (first > _LOW) if first in self._masked else second

    def _note_masked(self, name: str, tensors: list[Tensor], is_made: bool) -> None:
        if name in _END_MASKS:
            self._saw_masks = True
            return
        for tensor in tensors:
            self._shows |= is_made and not (tensor.is_floating_point() or tensor.dtype == torch.bool)
            self._masked[tensor] = True
            if is_made and tensor._base is not None:  # It was written through a view.
                self._masked[tensor._base] = True


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention` in operators that PopTorch has handlers for."""
    if enable_gqa:
        key, value = (_for_each_head(each, query.shape[-3]) for each in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    hidden = None
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        hidden = attn_mask.logical_not()
    elif attn_mask is not None:
        hidden = attn_mask == -math.inf
        if scores.dtype == torch.float16:
            hidden = hidden.logical_or((attn_mask == _HIDDEN).logical_or(attn_mask == 2 * _HIDDEN))
            scores = scores * (attn_mask > _LOW)
        scores = scores + attn_mask.masked_fill(hidden, 0)
    if is_causal:
        queries, keys = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
        hidden = keys > queries[:, None] if hidden is None else hidden.logical_or(keys > queries[:, None])
    if hidden is None:
        return functional.dropout(scores.softmax(-1), dropout_p) @ value
    lowest = _HIDDEN if scores.dtype == torch.float16 else torch.finfo(scores.dtype).min
    weights = scores.masked_fill(hidden, lowest).softmax(-1).masked_fill(hidden, 0)
    if not _ZEROES_HIDDEN_ROWS:  # A query that sees no key gives NaN there.
        weights = weights / weights.sum(-1, keepdim=True)
    return functional.dropout(weights, dropout_p) @ value


def _full(size: Any, value: Tensor, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    """Causal masks are made so, and torch's own would read the value."""
    return torch.zeros(size, dtype=dtype or value.dtype, **placement).add_(value)


def _for_each_head(tensor: Tensor, heads: int) -> Tensor:
    *rows, groups, tokens, width = tensor.shape
    return tensor.unsqueeze(-3).expand(*rows, groups, heads // groups, tokens, width).flatten(-4, -3)


def _is_extreme(value: Any) -> bool:
    return type(value) in (int, float) and value <= _EXTREME


def _finite(value: Any) -> Any:
    return type(value)(_HIDDEN if value == -math.inf else FINITE_MASK) if _is_extreme(value) else value


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, Tensor)]
