"""Fused attention, in operators that PopTorch has handlers for."""

from __future__ import annotations

import math
import types

import torch
from torch import Tensor
from torch.nn import functional

from hal_ipu.rehearsing.masks import HIDDEN, LOW

_ZEROES_HIDDEN_ROWS = torch.__version__ >= "2.5"

# torch's own code, run so that a mode sees the calls inside it.
multi_head_attention = types.FunctionType(
    functional.multi_head_attention_forward.__code__,
    {**vars(functional), "has_torch_function": lambda tensors: False},
    argdefs=functional.multi_head_attention_forward.__defaults__,
)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """What `scaled_dot_product_attention` computes."""
    if enable_gqa:
        key, value = (_for_each_head(each, query.shape[-3]) for each in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    hidden = None
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        hidden = attn_mask.logical_not()
    elif attn_mask is not None:
        hidden = attn_mask == -math.inf
        if scores.dtype == torch.float16:
            hidden = hidden.logical_or((attn_mask == HIDDEN).logical_or(attn_mask == 2 * HIDDEN))
            scores = scores * (attn_mask > LOW)
        scores = scores + attn_mask.masked_fill(hidden, 0)
    if is_causal:
        queries, keys = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
        hidden = keys > queries[:, None] if hidden is None else hidden.logical_or(keys > queries[:, None])
    if hidden is None:
        return functional.dropout(scores.softmax(-1), dropout_p) @ value
    lowest = HIDDEN if scores.dtype == torch.float16 else torch.finfo(scores.dtype).min
    weights = scores.masked_fill(hidden, lowest).softmax(-1).masked_fill(hidden, 0)
    if not _ZEROES_HIDDEN_ROWS:  # A query that sees no key gives NaN there.
        weights = weights / weights.sum(-1, keepdim=True)
    return functional.dropout(weights, dropout_p) @ value


def _for_each_head(tensor: Tensor, heads: int) -> Tensor:
    *rows, groups, tokens, width = tensor.shape
    return tensor.unsqueeze(-3).expand(*rows, groups, heads // groups, tokens, width).flatten(-4, -3)
