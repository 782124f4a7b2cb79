"""Operators for which PopTorch 3.4 has no handler."""

from __future__ import annotations

from typing import Iterable, Iterator, Mapping

from hal import HalWarning
from hal.plugin import Finding
from hal_ipu.errors import IncompatibleIPUConfigError

_HANDLED = """
__and__ __or__ __xor__ _cdist_forward _convolution _embedding_bag _log_softmax _prelu_kernel _reshape_alias _softmax
_unsafe_view _weight_norm abs acos acosh adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d add addcdiv addcmul
addmm addmv all amax amin any arange argmax argmin argsort as_strided asin asinh atan atan2 atanh avg_pool1d avg_pool2d
avg_pool3d baddbmm batch_norm bernoulli bilinear binary_cross_entropy binary_cross_entropy_with_logits bincount
bitwise_and bitwise_not bitwise_or bitwise_xor bmm broadcast_to bucketize cartesian_prod cat cdist ceil celu chunk clamp
clamp_max clamp_min clone col2im constant_pad_nd contiguous conv2d convolution copy cos cosh cosine_embedding_loss
cosine_similarity count_nonzero cross cross_entropy_loss ctc_loss cumprod cumsum detach div dot dropout einsum elu
embedding embedding_bag eq erf erfc exp expand expand_as expm1 exponential feature_dropout flatten flip floor
floor_divide fmod frac frobenius_norm full full_like gather ge gelu glu group_norm gru gt hardshrink hardsigmoid
hardswish hardtanh hinge_embedding_loss im2col index index_fill index_put index_reduce index_select instance_norm isnan
kl_div l1_loss layer_norm le leaky_relu linalg_cross linalg_vector_norm linear log log10 log1p log2 log_sigmoid
log_sigmoid_forward log_softmax logical_and logical_not logical_or logsumexp lstm lt margin_ranking_loss masked_fill
matmul max max_pool1d max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices
maximum mean median meshgrid min minimum mish mm mse_loss mul multilabel_soft_margin_loss mv nansum narrow
native_batch_norm native_group_norm native_layer_norm ne neg new_full new_ones new_zeros nll_loss2d nll_loss2d_forward
nll_loss_forward nll_loss_nd norm normal one_hot ones ones_like pairwise_distance permute pixel_shuffle poisson_nll_loss
pow prelu prod rand randint randn random randperm reciprocal reflection_pad1d reflection_pad2d relu remainder repeat
replication_pad1d replication_pad2d replication_pad3d reshape rnn_relu rnn_tanh roll round rrelu rrelu_with_noise rsqrt
rsub scatter scatter_add scatter_reduce select selu sigmoid sign silu sin sinh slice smooth_l1_loss soft_margin_loss
softmax softplus softshrink sort split split_with_sizes sqrt square squeeze stack std std_mean sub sum t take_along_dim
tan tanh tensordot threshold to topk transpose triplet_margin_loss triu true_divide trunc type_as unbind unfold uniform
unsafe_chunk unsqueeze upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d
var var_mean view where zeros zeros_like
"""
# What the CPU's dispatcher shows for operators that PopTorch handles earlier, and its bookkeeping.
_CPU_FORMS = """
_ctc_loss _embedding_bag_forward_only _to_copy _weight_norm_interface alias empty empty_like empty_strided fill
lift_fresh lift_fresh_copy mkldnn_rnn_layer new_empty scalar_tensor unsafe_split zero
"""
_KNOWN = frozenset((_HANDLED + _CPU_FORMS).split())


def unhandled(uses: Mapping[str, list[str]]) -> Iterator[HalWarning]:
    """A warning for each operator with no handler, which names the modules that use the operator."""
    for name, modules in uses.items():
        if name in _KNOWN or name.rstrip("_") in _KNOWN:
            continue
        where = (modules[0] or "the top module") + (f" and {len(modules) - 1} more" if len(modules) > 1 else "")
        if name in ("_local_scalar_dense", "is_nonzero", "equal"):
            message = f"Python reads a tensor's value in {where}, but tensors hold no data while PopTorch captures"
        else:
            shown = "scaled_dot_product_attention" if "scaled_dot_product" in name or name == "_safe_softmax" else name
            message = f"PopTorch has no handler for aten::{shown}, used in {where}"
        yield HalWarning(message, code="no-handler", help="compilation may fail there; rewrite it with other operators")


def own_backwards(functions: Iterable[str], device: str) -> Iterator[Finding]:
    """An error for each of these classes of `torch.autograd.Function`. The emulator runs them, and only warns."""
    for name in functions:
        message = f"PopTorch would differentiate {name}.forward, and not run {name}.backward, which does something else"
        help = "write it with detach() instead, as in x + (x.round() - x).detach()"
        if device == "emulator":
            yield HalWarning(message, code="no-handler", help=help)
        else:
            yield IncompatibleIPUConfigError(message, code="not-supported", help=help)
