"""Where ONNX Runtime gives PyTorch's answers. Elsewhere, as in floor division or float64, it differs silently."""

import math
from typing import Any

import torch

_DTYPES = {torch.float32, torch.int64, torch.int32, torch.bool}
_NAMES = """
_assert_tensor_metadata _log_softmax _native_batch_norm_legit _native_batch_norm_legit_no_training _softmax _to_copy abs
add addmm alias amax amin any arange argmax argmin avg_pool2d bitwise_and bitwise_not bitwise_or bmm cat ceil clamp
clone constant_pad_nd convolution copy cos cumsum div elu eq erf exp expand flip floor fmod full full_like gather ge
gelu getitem gt hardtanh index index_put index_select isinf isnan le leaky_relu linear log log1p logical_and logical_not
logical_or lt max max_pool2d_with_indices maximum mean min minimum mm mul native_group_norm native_layer_norm ne neg
permute pow reciprocal relu repeat round rsqrt scalar_tensor scaled_dot_product_attention select select_scatter sigmoid
sin slice slice_scatter split_with_sizes sqrt squeeze sub sum tanh unsqueeze upsample_bilinear2d upsample_nearest2d
var view where
"""
_ON_SIZES = "floordiv mod sym_float sym_max sym_min sym_size truediv"


def is_supported(node: torch.fx.Node) -> bool:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    known = name in _NAMES.split() and getattr(node.target, "namespace", "aten") == "aten"
    reads_int8 = name in ("_assert_tensor_metadata", "index", "index_select") or (
        name == "_to_copy" and node.meta["val"].dtype == torch.float32
    )
    dtypes = _DTYPES | {torch.int8} if reads_int8 else _DTYPES
    typed = all(value.dtype in dtypes for value in values if isinstance(value, torch.Tensor))
    return (known or name in _ON_SIZES.split()) and typed and "rounding_mode" not in node.kwargs


def _embedding(table: torch.Tensor, ids: torch.Tensor, *settings: Any) -> torch.Tensor:
    """ONNX counts a negative index from the end. PyTorch refuses it, so it is moved out of range."""
    return table[torch.where(ids < 0, table.shape[0], ids)]


def _attention(query: Any, key: Any, value: Any, mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A row that is wholly masked gives zeros in PyTorch. With a boolean mask, ONNX gives zeros for NaN too."""
    if mask is None:
        return aten.scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)
    mask = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
    result = aten.scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)
    return torch.where((mask != -torch.inf).any(-1, keepdim=True), result, 0)


def _keeping_nan(op: Any, sign: int) -> Any:
    """ONNX Runtime's extremes pass over NaN. So each is taken again, of a tensor that marks where the NaNs are."""

    def extreme(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = op(x, *args, **kwargs)
        if not x.is_floating_point():
            return result
        marked = op(x.isnan().float() * sign, *args, **kwargs)
        if isinstance(result, torch.Tensor):
            return torch.where(marked != 0, torch.nan, result)
        return torch.where(marked[0] != 0, torch.nan, result[0]), torch.where(marked[0] != 0, marked[1], result[1])

    return extreme


def _naming_dims(op: Any) -> Any:
    """The exporter refuses `amax` and `amin` without dimensions, by which PyTorch means all of them."""
    return lambda x, dims=(), keepdim=False: op(x, dims or [*range(x.dim())], keepdim)


def _index_of(extreme: Any) -> Any:
    """argmax or argmin, from the operator that gives both values and indices."""

    def index(x: torch.Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None or not x.dim():
            return extreme(x.flatten(), 0)[1].reshape([1] * x.dim() * keepdim)
        return extreme(x, dim, keepdim)[1]

    return index


def _log(x: torch.Tensor) -> torch.Tensor:
    """ONNX Runtime's is wrong for subnormal numbers."""
    return torch.where(x < 2.0**-126, (x * 2.0**32).log() - math.log(2.0**32), x.log())


def _log1p(x: torch.Tensor) -> torch.Tensor:
    """The exporter's is `log(1 + x)`, which loses a small `x`. The quotient undoes the rounding of that sum."""
    total = 1 + x.float()
    return torch.where((total == 1) | (total == torch.inf), x.float(), total.log() * (x / (total - 1)))


def _elu(x: torch.Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> torch.Tensor:
    """ONNX Runtime's computes `exp(x) - 1`, which loses a small `x`. In terms of `tanh`, nothing cancels."""
    power = x * input_scale
    return scale * torch.where(x > 0, x, alpha * (power / 2).tanh() * (power.exp() + 1))


def _softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    """Without AVX-512, ONNX Runtime's gives zero for a subnormal probability."""
    if not x.numel():
        return x
    powers = (x - x.amax(dim, keepdim=True)).exp()
    return powers / powers.sum(dim, keepdim=True)


def _sigmoid(x: torch.Tensor) -> torch.Tensor:
    """ONNX Runtime's loses the digits of small results, and gives zero from about -18 down."""
    return (1 + (-x.float()).exp()).reciprocal()


def mended(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    for node in module.graph.nodes:
        node.target = _REPLACEMENTS.get(node.target, node.target)
    module.recompile()
    return module


aten = torch.ops.aten
_REPLACEMENTS = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.view.default: aten.reshape.default,  # The second export may give its operand other strides.
    aten.log.default: _log,
    aten.log1p.default: _log1p,
    aten.elu.default: _elu,
    aten._softmax.default: _softmax,
    aten.sigmoid.default: _sigmoid,
    aten.amax.default: _keeping_nan(_naming_dims(aten.amax.default), 1),
    aten.amin.default: _keeping_nan(_naming_dims(aten.amin.default), -1),
    **{op: _keeping_nan(op, 1) for op in (aten.max.default, aten.max.dim)},
    **{op: _keeping_nan(op, -1) for op in (aten.min.default, aten.min.dim)},
    aten.max_pool2d_with_indices.default: _keeping_nan(aten.max_pool2d_with_indices.default, 1),
    aten.argmax.default: _index_of(_keeping_nan(aten.max.dim, 1)),
    aten.argmin.default: _index_of(_keeping_nan(aten.min.dim, -1)),
}
DECOMPOSITIONS = {
    aten.embedding.default: _embedding,
    **dict.fromkeys([aten.linear.default, aten.scaled_dot_product_attention.default]),  # Kept whole.
}
