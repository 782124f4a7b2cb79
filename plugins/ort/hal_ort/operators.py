"""Where ONNX Runtime gives PyTorch's answers. Elsewhere, as in floor division or float64, it differs silently."""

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
    """A row that is wholly masked gives zeros in PyTorch, and an average in ONNX."""
    result = aten.scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)
    if mask is None:
        return result
    return torch.where((mask if mask.dtype == torch.bool else mask > -torch.inf).any(-1, keepdim=True), result, 0)


def mended(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    for node in module.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        node.target = _attention
    for node in module.graph.find_nodes(op="call_function", target=aten.view.default):
        node.target = aten.reshape.default  # The second export may give its operand other strides.
    module.recompile()
    return module


aten = torch.ops.aten
DECOMPOSITIONS = {
    aten.embedding.default: _embedding,
    **dict.fromkeys([aten.linear.default, aten.scaled_dot_product_attention.default]),  # Kept whole.
}
