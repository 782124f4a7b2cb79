"""Attention: by a fused kernel where one fits, at once where its scores are few, and otherwise in blocks."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from hal.graph import ATTENTION, ATTENTION_GRADIENTS, attention_gradients
from hal.graph import attention as plain_attention
from hal_mhlo.fusing.attention import attend, is_cache, suits_kernel
from hal_mhlo.fusing.calls import is_selection
from hal_mhlo.fusing.cudnn import attend_by_cudnn, attention_backward_by_cudnn, suits_cudnn
from hal_mhlo.lowering.control import repeat
from hal_mhlo.lowering.dispatch import rule
from hal_mhlo.lowering.primitives import (
    broadcast_shape,
    convert,
    dynamic_slice,
    source_of,
    take,
    update_slice,
    with_rank,
)
from hal_mhlo.lowering.tracing import Tracer, Value, aten
from hal_mhlo.rules.promotion import widen

_MOST_AT_ONCE = 2**22
_MOST_AT_ONCE_ON_ACCELERATOR = 2**29
"""2 GiB of scores. More are computed in bands of rows of that size, beside which a loop's launches cost nothing."""
_BLOCK = 512
_BLOCK_SCORES = 2**19
"""One step takes several heads, up to this many scores, which then stay in the CPU's cache."""
_DECODING_BLOCK = 64
_DECODING_RATIO = 4
"""With this many keys per query, the keys are taken for a KV cache, most of which may be masked."""


@rule(aten.scaled_dot_product_attention.default)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if not key.shape[-2] or not query.numel():
        return query.new_zeros(*query.shape[:-1], value.shape[-1])
    if enable_gqa:
        key, value = (_share_heads(tensor, query.shape[-3]) for tensor in (key, value))
    shape = [*broadcast_shape(*(x.shape[:-2] for x in (query, key, value))), query.shape[-2], value.shape[-1]]
    decodes = not is_causal and key.shape[-2] >= _DECODING_RATIO * max(query.shape[-2], _DECODING_BLOCK)
    if decodes:
        query, key, value, mask = _by_group(query, key, value, mask)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    batch = broadcast_shape(*(tensor.shape[:-2] for tensor in (query, key, value)))
    rows, columns = query.shape[-2], key.shape[-2]
    if Tracer.current().target.is_xla_accelerator and 0 not in shape:
        operands = [_by_head(tensor.expand(*batch, -1, -1), batch) for tensor in (query, key, value)]
        is_one_token = len(operands[0]) == shape[-2] == 1
        result = _on_accelerator(
            operands, mask if mask is None else _by_head(mask, batch), is_causal, scale, is_one_token
        )
        return convert(result.reshape(shape), query.dtype)
    if suits_kernel(widen(query), key, value, batch):
        mask = mask if mask is None or mask.dtype == torch.bool else widen(mask)
        if not (is_cache(key) and key.dtype == torch.bfloat16):  # The kernel widens what it reads of such a cache.
            key, value = widen(key), widen(value)
        result = attend(widen(query), key, value, mask, batch, scale, is_causal)
        return convert(result.reshape(shape), query.dtype)
    scaled = widen(query) * scale
    skips = decodes and is_cache(key) and isinstance(mask, Value) and mask.shape[-1:] == (columns,)
    if math.prod(batch) * rows * columns <= _MOST_AT_ONCE and not skips:
        visible = torch.ones(rows, columns, dtype=torch.bool).tril() if is_causal else None
        # The other way round, a cache would be transposed in every step.
        scores = _masked((widen(key) @ scaled.mT).mT if decodes else scaled @ widen(key).mT, mask, visible)
        powers = (scores - _shift(scores.amax(-1, keepdim=True))).exp()
        return convert(_normalized(powers @ widen(value), powers.sum(-1, keepdim=True)), query.dtype).reshape(shape)
    operands = [_by_head(tensor.expand(*batch, -1, -1), batch) for tensor in (scaled, key, value)]
    result = _in_blocks(operands, None if mask is None else _by_head(mask, batch), is_causal, skips)
    return convert(result.reshape(shape), query.dtype)


@rule(ATTENTION)
def attention_that_trains(*arguments: Any) -> tuple[Tensor, ...]:
    if _trains_by_cudnn(*arguments):
        return attend_by_cudnn(*arguments[:6], trains=True)  # type: ignore[misc]
    return plain_attention(*arguments)


@rule(ATTENTION_GRADIENTS)
def attention_backward(grad: Tensor, result: Tensor, log_sums: Tensor, *arguments: Any) -> Sequence[Tensor]:
    if _trains_by_cudnn(*arguments):
        return attention_backward_by_cudnn(grad, result, log_sums, arguments[:3], *arguments[3:6])
    return attention_gradients(grad, result, log_sums, *arguments)


def _trains_by_cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    _: float,
    kept: Tensor | None,
    *__: Any,
) -> bool:
    """cuDNN cannot take eager's dropout masks, and its gradients are wrong for a row that a float mask hides whole."""
    rows, columns = query.shape[2], key.shape[2]
    has_bias = mask is not None or (is_causal and rows != columns)
    takes_mask = not has_bias or (rows % 2 == columns % 2 == 0 and (mask is None or mask.dtype == torch.bool))
    return kept is None and rows > 1 and takes_mask and suits_cudnn(query, key, value)


def _on_accelerator(
    operands: Sequence[Tensor], mask: Tensor | None, is_causal: bool, scale: float, is_one_token: bool
) -> Tensor:
    """All are [batch, heads, rows, columns]. For one token of one sequence, plain products are quicker than cuDNN."""
    query, key, value = operands
    keys, values = _unshared(key), _unshared(value)
    key, value = (keys, values) if keys.shape[1] == values.shape[1] else (key, value)
    if Tracer.current().target.bfloat16 and query.dtype == torch.float32:
        query, key, value = (convert(tensor, torch.bfloat16) for tensor in (query, key, value))
    if suits_cudnn(query, key, value) and not is_one_token:
        return _over_whole_cache(query, key, value, mask, is_causal, scale)
    (batch, heads, rows, _), columns = query.shape, key.shape[2]
    tall = _even_block(rows, max(_MOST_AT_ONCE_ON_ACCELERATOR // (batch * heads * columns), 1))
    if tall == rows:
        return plain_attention(query, key, value, mask, is_causal, scale)[0]

    def band(index: Tensor, results: list[Tensor]) -> list[Tensor]:
        top = (index * tall).clamp(max=rows - tall)
        own = None if mask is None else _block(mask, (2, top, tall))
        if is_causal:
            visible = torch.arange(columns) <= top + torch.arange(tall)[:, None]
            own = _masked(torch.zeros((), dtype=torch.float32), own, visible)
        result = plain_attention(_block(query, (2, top, tall)), key, value, own, False, scale)[0]
        return [update_slice(results[0], 2, top, result)]

    zeros = torch.zeros((), dtype=query.dtype).expand(batch, heads, rows, value.shape[3])
    return repeat(-(-rows // tall), band, [zeros])[0]


def _over_whole_cache(
    query: Tensor, key: Any, value: Any, mask: Tensor | None, is_causal: bool, scale: float
) -> Tensor:
    """A decode step's rows of a KV cache are not copied out for cuDNN: the queries go to those rows instead.

    Each other row attends to its first key alone. Rows of the batch that share a row of the cache are padding.
    """
    is_selected = Tracer.current().target.decodes and is_cache(key) and is_cache(value)
    is_selected = is_selected and is_selection(key.node) and is_selection(value.node)
    if mask is None or not is_selected or key.node.args[2] is not value.node.args[2]:
        return attend_by_cudnn(query, key, value, mask, is_causal, scale)[0]
    slots, key, value = key.tracer.value_of(key.node.args[2]), source_of(key), source_of(value)
    is_own = torch.arange(len(key))[:, None] == slots
    rows, is_first = is_own.int().argmax(1), torch.arange(key.shape[2]) == 0
    idle = is_first if mask.dtype == torch.bool else torch.where(is_first, 0, -math.inf).to(mask.dtype)
    mask = torch.where(is_own.any(1).view(-1, 1, 1, 1), take(mask.expand(len(query), -1, -1, -1), 0, rows), idle)
    return take(attend_by_cudnn(take(query, 0, rows), key, value, mask, is_causal, scale)[0], 0, slots)


def _by_group(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Any]:
    """Heads that share their keys and values become more rows of one head, so that those are not copied."""
    keys, values = _unshared(key), _unshared(value)
    if keys is key or keys.shape[:2] != values.shape[:2] or query.shape[:-2] != key.shape[:-2]:
        return query, key, value, mask
    (batch, heads, rows, _), groups = query.shape, keys.shape[1]
    if mask is not None and math.prod(mask.shape[-3:-1]) > 1:
        mask = with_rank(mask, 4)
        own = groups if mask.shape[1] > 1 else 1
        mask = mask.expand(-1, heads // groups * own, rows, -1).reshape(len(mask), own, -1, mask.shape[-1])
    return query.reshape(batch, groups, -1, query.shape[-1]), keys, values, mask


def _unshared(x: Tensor) -> Tensor:
    """The inverse of `_share_heads`, which models also write out themselves; or else `x`."""
    if isinstance(x, Value) and x.dim() == 4 and x.node.target is aten.reshape.default:
        spread = source_of(x)
        if spread.node.target is aten.broadcast_to.default and spread.dim() == 5:
            shape = source_of(spread).shape
            if (shape[0], shape[1] * spread.shape[2], *shape[3:]) == x.shape and shape[2] == 1:
                return source_of(spread).squeeze(2)
    return x


def _in_blocks(operands: Sequence[Tensor], mask: Tensor | None, is_causal: bool, skips: bool) -> Tensor:
    """The online softmax of FlashAttention, on operands that are [batch, heads, rows, columns].

    A last block that would not fit overlaps the one before it. If it `skips`, it visits only the blocks from the first
    to the last in which the mask shows anything.
    """
    query, key, value = operands
    (batch, heads, rows, _), columns = query.shape, key.shape[2]
    tall, wide = _even_block(rows), _DECODING_BLOCK if skips else _even_block(columns)
    group = max(size for size in range(1, max(_BLOCK_SCORES // (tall * wide), 1) + 1) if heads % size == 0)
    bands = -(-rows // tall)

    def band(index: Tensor, results: list[Tensor]) -> list[Tensor]:
        first_head, top = index // bands * group, (index % bands * tall).clamp(max=rows - tall)
        these = [(0, first_head // heads, 1), (1, first_head % heads, group)]
        queries = _block(query, *these, (2, top, tall))[0]

        def step(index: Tensor, state: list[Tensor], at_edge: bool) -> list[Tensor]:
            peak, total, weighted = state
            left = (index * wide).clamp(max=columns - wide)
            keys, values = (widen(_block(tensor, *these, (2, left, wide))[0]) for tensor in (key, value))
            column = left + torch.arange(wide)
            scores = _masked(
                queries @ keys.mT,
                None if mask is None else _block(mask, *these, (2, top, tall), (3, left, wide))[0],
                column >= index * wide if at_edge and columns % wide else None,
                column <= top + torch.arange(tall)[:, None] if at_edge and is_causal else None,
            )
            higher = torch.maximum(peak, scores.amax(-1, keepdim=True))
            powers, decay = (scores - _shift(higher)).exp(), (peak - _shift(higher)).exp()
            return [higher, total * decay + powers.sum(-1, keepdim=True), weighted * decay + powers @ values]

        # Every row sees all of the inner blocks. Only those at the edge need the causal mask.
        inner = (top.clamp(max=columns) if is_causal else torch.tensor(columns)) // wide
        seen = (top + tall).clamp(max=columns) if is_causal else torch.tensor(columns)
        zeros = torch.zeros((), dtype=query.dtype).expand(group, tall, 1)
        state = [zeros - math.inf, zeros, zeros.expand(-1, -1, value.shape[3])]
        if mask is not None and skips:
            inner, end = _span_shown(mask, torch.arange(columns) // wide)
        else:
            state, end = repeat(inner, lambda index, state: step(index, state, False), state), -(-seen // wide)
        _, total, weighted = repeat(end - inner, lambda index, state: step(inner + index, state, True), state)
        return [update_slice(results[0], 0, index, _normalized(weighted, total)[None])]

    count = batch * heads // group * bands
    (blocks,) = repeat(count, band, [torch.zeros((), dtype=query.dtype).expand(count, group, tall, value.shape[3])])
    joined = blocks.unflatten(0, (-1, bands)).transpose(1, 2).flatten(2, 3)
    whole = (bands - 1) * tall
    return joined if rows % tall == 0 else torch.cat([joined[:, :, :whole], joined[:, :, whole - rows :]], 2)


def _span_shown(mask: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The first column that is unmasked in any row, and one past the last such column."""
    rows = mask.reshape(-1, len(places))
    if rows.dtype == torch.bool:
        shown = rows.any(0)
    else:  # The lowest float hides a column too; but a row that has nothing else is an average of all.
        rows = ~(rows <= torch.finfo(mask.dtype).min / 2)
        shown = rows.any(0) | ~rows.any(1).all()
    return torch.where(shown, places, len(places)).amin(), torch.where(shown, places + 1, 0).amax()


def _even_block(size: int, most: int = _BLOCK) -> int:
    return -(-size // -(-size // most))


def _block(x: Tensor, *windows: tuple[int, Tensor, int]) -> Tensor:
    """A dimension that broadcasts stays whole."""
    for dim, start, count in windows:
        x = dynamic_slice(x, dim, start, min(count, x.shape[dim]))
    return x


def _by_head(x: Tensor, batch: Sequence[int]) -> Tensor:
    """In four dimensions, with all before the heads merged."""
    x = with_rank(x, max(len(batch), 2) + 2)
    return (x if math.prod(x.shape[:-3]) == 1 else x.expand(*batch[:-1], -1, -1, -1)).flatten(0, -4)


def _masked(scores: Tensor, mask: Tensor | None, *visible: Tensor | None) -> Tensor:
    """As in eager, the caller's mask is added, so that it hides no NaN. Scores that are not `visible` are replaced."""
    if mask is not None:
        zero = torch.zeros((), dtype=scores.dtype)
        scores = scores + (torch.where(mask, zero, -math.inf) if mask.dtype == torch.bool else widen(mask))
    for shown in visible:
        scores = scores if shown is None else torch.where(shown, scores, -math.inf)
    return scores


def _shift(peak: Tensor) -> Tensor:
    return torch.where(peak == -math.inf, 0, peak)


def _normalized(weighted: Tensor, total: Tensor) -> Tensor:
    """A row that is wholly masked gives zeros, as in eager."""
    return weighted * torch.where(total == 0, 0, total.reciprocal())


def _share_heads(x: Tensor, heads: int) -> Tensor:
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], *x.shape[-2:]).flatten(-4, -3)
