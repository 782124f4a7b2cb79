"""Products, convolutions, pooling, norms and attention."""

from __future__ import annotations

import math
import re
from typing import Any, Sequence

import torch
from torch import fx

from hal.sizes.padder import Padder, aten, rule, shape_of
from hal.sizes.rules.reductions import count_of, moments, neutral, widened


@rule("mm bmm addmm baddbmm")
def product(p: Padder, *operands: fx.Node, **factors: Any) -> None:
    left, right = operands[-2:]  # Any bias comes before them.
    p.fill(left, [-1], 0)
    p.fill(right, [-2], 0)


@rule("linear")
def linear(p: Padder, x: fx.Node, weight: fx.Node, bias: Any = None) -> None:
    p.fill(x, [-1], 0)
    p.fill(weight, [-1], 0)


@rule("convolution")
def convolution(p: Padder, x: fx.Node, weight: fx.Node, *args: Any) -> None:
    """The padding is zeroed even where no real window reaches it, since a fast algorithm's tiles may."""
    spatial = range(2, len(shape_of(x)))
    p.refuse_dims(weight)
    p.refuse_dims(x, [1])
    p.reads_positions(x, spatial)
    if p.argument("transposed") or any(p.argument("padding")) or math.prod(weight.meta["val"].shape[2:]) > 1:
        p.fill(x, spatial, 0)


@rule("max_pool2d_with_indices max_pool3d_with_indices")
def max_pool(p: Padder, x: fx.Node, *args: Any) -> None:
    spatial = _spatial(p)
    if any(user.args[1] == 1 and user.users for user in p.node.users):  # The indices count the padding.
        p.refuse_dims(x, spatial[1:])
    p.reads_positions(x, spatial)
    p.fill(x, spatial, neutral(p, x))


@rule("avg_pool2d avg_pool3d")
def average_pool(p: Padder, x: fx.Node, *args: Any) -> None:
    excludes_border = any(p.argument("padding")) and not p.argument("count_include_pad")
    if p.argument("ceil_mode") or excludes_border:  # The divisor then depends on where the edge is.
        p.refuse_dims(x, _spatial(p))
    p.reads_positions(x, _spatial(p))
    p.fill(x, _spatial(p), 0)


@rule(
    *(f"{name}{rank}d" for name in ("reflection_pad", "replication_pad", "upsample_nearest") for rank in (1, 2, 3)),
    *(f"{name}{rank}d" for name in ("_adaptive_avg_pool", "adaptive_max_pool") for rank in (2, 3)),
    "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d",
)
def resample(p: Padder, x: fx.Node, *args: Any, **kwargs: Any) -> None:
    p.refuse_dims(x, _spatial(p))


@rule(aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
def recurrent(p: Padder, x: fx.Node, *args: Any) -> None:
    *_, dropout, applies_dropout, _, batch_first = args
    p.refuse_dims(x, None if dropout and applies_dropout else [int(batch_first), 2])


@rule("native_layer_norm", sized=True)
def layer_norm(p: Padder, x: fx.Node, shape: Sequence[Any], weight: Any, bias: Any, eps: Any) -> None:
    p.refuse(eps)
    p.refuse_dims(x, range(-len(shape), 0))


@rule("_native_batch_norm_legit_no_training")
def batch_norm(p: Padder, x: fx.Node, *args: Any) -> None:
    p.refuse_dims(x, [1])


@rule("native_group_norm", sized=True)
def group_norm(p: Padder, x: fx.Node, weight: Any, bias: Any, *args: Any) -> tuple[fx.Node] | None:
    (*_, groups, eps), spatial = args, range(2, len(shape_of(x)))
    p.refuse(shape_of(x)[1], groups, eps)
    if any(user.args[1] and user.users for user in p.node.users):
        p.refuse_dims(x, spatial)
    if not p.padded_dims(x, spatial):
        return None
    shape = list(x.meta["val"].shape)
    grouped = p.emit(aten.view.default, widened(p, x), [shape[0], groups, -1, *shape[2:]])
    count = f"{shape[1] // p.extent(groups)} * {count_of(x, spatial)}"
    centred, variance, _ = moments(p, grouped, p.real_mask(x, spatial), list(range(2, len(shape) + 1)), count)
    scale = p.emit(aten.rsqrt.default, p.emit(aten.add.Tensor, variance, eps))
    normed = p.emit(aten.clone.default, p.emit(aten.mul.Tensor, centred, scale), memory_format=torch.contiguous_format)
    result = p.emit(aten.view.default, normed, shape)
    for op, by_channel in ((aten.mul.Tensor, weight), (aten.add.Tensor, bias)):
        if by_channel is not None:
            result = p.emit(op, result, p.emit(aten.view.default, by_channel, [-1] + [1] * len(spatial)))
    return (result,)


@rule("scaled_dot_product_attention")
def attention(p: Padder, query: fx.Node, key: fx.Node, value: fx.Node, *args: Any, **kwargs: Any) -> None:
    mask, causal = p.argument("attn_mask"), p.argument("is_causal")
    if p.argument("dropout_p"):
        p.refuse(*shape_of(query), *shape_of(key))
    if causal and shape_of(query)[-2] != shape_of(key)[-2]:
        p.refuse_dims(key, [-2])
    if kwargs.get("enable_gqa"):
        p.refuse(shape_of(query)[-3], shape_of(key)[-3])
    p.refuse_dims(query, [-1])
    p.reads_positions(query, [-2] if causal else [])
    p.fill(key, [-2], 0)
    p.fill(value, [-2], 0)
    real = p.real_mask(key, [-2])
    if real is not None and not causal:  # A causal mask hides the padding from every real query already.
        real = p.emit(aten.view.default, real, [1, -1])
        hidden = False if mask is None or mask.meta["val"].dtype == torch.bool else -math.inf
        p.node.args = (*p.node.args[:3], real if mask is None else p.masked(mask, real, hidden), *p.node.args[4:])


def _spatial(p: Padder) -> range:
    """The spatial dimensions: the last two for an operator named *2d, and so on."""
    return range(-int(re.findall(r"(\d)d", str(p.node.target))[0]), 0)
