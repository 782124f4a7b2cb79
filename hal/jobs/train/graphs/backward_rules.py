"""Backward operators in terms of forward ones, so that a backend which runs models can also run their gradients.

PyTorch has such decompositions for most backward operators. This module has the rest, and improves on a few.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from hal._torch.autograd import backward_decompositions
from hal._torch.eager import operator_named, without_operator_modes

aten = torch.ops.aten

Rule = Callable[..., Any]
Window = tuple[range, int]
"""The positions that an average pool sums for one result, and the divisor of that sum."""

_MEAN = 1
"""ATen's number for a loss with reduction="mean"."""
_RULES: dict[str, Rule] = {}


def backward_rules() -> dict[Any, Rule]:
    """PyTorch's decompositions and this module's, by operator."""
    return {**backward_decompositions(), **{operator_named(name): rule for name, rule in _RULES.items()}}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _per_dim(values: Sequence[int], count: int) -> list[int]:
    """A setting for each of `count` dimensions. ATen lets a single value stand for all of them."""
    return [*values] * count if len(values) == 1 else [*values]


def _index_tensor(integers: Sequence[int], device: torch.device) -> Any:
    """A tensor of indices. `torch.tensor` itself would leave a write in the graph."""
    with without_operator_modes():
        values = torch.tensor(integers, dtype=torch.int64, device=device)
    return aten.lift_fresh_copy(values)


def _cropped(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x[tuple(map(slice, shape))]


@_rule("convolution_backward")
def _convolution(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Any,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    if not grad.numel():
        zeros = (x.new_zeros(x.shape), x.new_zeros(weight.shape), x.new_zeros(grad.shape[1]))
        return tuple(each if is_wanted else None for each, is_wanted in zip(zeros, wanted))
    count = x.dim() - 2
    stride, padding, dilation, none = (_per_dim(values, count) for values in (stride, padding, dilation, [0]))
    large, small = (grad, x) if transposed else (x, grad)
    of_input = of_weight = None
    if wanted[0]:
        sizes = zip(large.shape[2:], weight.shape[2:], stride, padding, dilation)
        unreached = [(size + 2 * pad - gap * (taps - 1) - 1) % step for size, taps, step, pad, gap in sizes]
        extra = none if transposed else unreached
        sums = aten.convolution(grad, weight, None, stride, padding, dilation, not transposed, extra, groups)
        of_input = _cropped(sums, x.shape)
    if wanted[1]:  # A convolution over the batch: the smaller tensor is its filter, and stride and dilation swap.
        images = large.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
        sums = aten.convolution(images, small.transpose(0, 1), None, dilation, padding, stride, False, none, groups)
        of_weight = _cropped(sums.transpose(0, 1), weight.shape).contiguous()
    return of_input, of_weight, grad.sum([0, *range(2, grad.dim())]) if wanted[2] else None


@_rule("_efficientzerotensor")
def _zeros(shape: Sequence[int], **settings: Any) -> Any:
    """Autograd's zero tensors have no storage, so a graph gets ordinary zeros."""
    return aten.full(shape, 0, **settings)


@_rule("soft_margin_loss_backward")
def _soft_margin(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    """PyTorch's decomposition subtracts 1 from a sigmoid, which loses the small gradients."""
    return -target * grad * torch.sigmoid(-target * x) / (x.numel() if reduction == _MEAN else 1)


@_rule("nll_loss_backward", "nll_loss2d_backward")
def _nll_loss(
    grad: Tensor, x: Tensor, labels: Tensor, weights: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    """Uses a comparison, which compilers fuse. PyTorch's decomposition uses a scatter, which they do not."""
    dim = min(x.dim() - 1, 1)
    by_row, by_class = [*x.shape[:dim], 1, *x.shape[dim + 1 :]], [-1, *[1] * (x.dim() - dim - 1)]
    labels = labels.reshape(by_row)
    chosen = (torch.arange(x.shape[dim], device=x.device).view(by_class) == labels) & (labels != ignored)
    grad = grad / total if reduction == _MEAN else grad.reshape(by_row if grad.numel() != 1 else [])
    return torch.where(chosen, -grad if weights is None else -grad * weights.view(by_class), 0)


@_rule("_weight_norm_interface_backward")
def _weight_norm(grad: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    others = [each for each in range(grad.dim()) if each != dim]
    along = (grad * direction).sum(others, keepdim=True) if others else grad * direction
    across = (grad - direction * (along / norms.square())) * (length / norms)
    return across.to(direction.dtype), (along / norms).to(length.dtype)


@_rule("replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward")
def _replication_pad(grad: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    for dim, before in zip(range(-1, -4, -1), padding[::2]):
        sources = (torch.arange(grad.shape[dim], device=grad.device) - before).clamp(0, x.shape[dim] - 1)
        shape = [*grad.shape]
        shape[dim] = x.shape[dim]
        grad = grad.new_zeros(shape).index_add(dim, sources, grad)
    return grad


@_rule("masked_scatter_backward")
def _masked_scatter(grad: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    """The elements that the mask leaves out are scattered to one extra slot, which is then cut off."""
    count, mask = math.prod(shape), mask.expand(grad.shape).flatten()
    places = torch.where(mask, mask.cumsum(0) - 1, count)
    return grad.new_zeros(count + 1).scatter_add(0, places, grad.flatten())[:count].view(shape)


def _max_pool(count: int, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    """The last setting has each maximum's index in the last `count` dimensions, flattened."""
    zeros = grad.new_zeros(x.shape).flatten(-count)
    return zeros.scatter_add(-1, settings[-1].flatten(-count), grad.flatten(-count)).view(x.shape)


def _avg_pool(
    count: int,
    grad: Tensor,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    settings = (_per_dim(values, count) for values in (kernel, stride or kernel, padding))
    for dim, width, step, pad in zip(range(-count, 0), *settings):
        size, windows = x.shape[dim], []
        for start in range(-pad, grad.shape[dim] * step - pad, step):
            inside = range(max(start, 0), min(start + width, size))
            counted = min(start + width, size + pad) - start if counts_padding else len(inside)
            windows.append((inside, 1 if divisor else counted))
        grad = _spread(grad, dim, size, windows)
    return grad / divisor if divisor else grad


def _adaptive_avg_pool(count: int, grad: Tensor, x: Tensor) -> Tensor:
    for dim in range(-count, 0):
        size, parts = x.shape[dim], grad.shape[dim]
        spans = [range(part * size // parts, -(-(part + 1) * size // parts)) for part in range(parts)]
        grad = _spread(grad, dim, size, [(span, len(span)) for span in spans])
    return grad


def _spread(grad: Tensor, dim: int, size: int, windows: Sequence[Window]) -> Any:
    """Each position takes its share from every window that it lies in. Gathering is quicker than scattering."""
    sources: list[list[int]] = [[] for _ in range(size)]
    for number, (positions, _) in enumerate(windows):
        for position in positions:
            sources[position].append(number)
    divisors = _index_tensor([divisor or 1 for _, divisor in windows], grad.device).to(grad.dtype)
    shares = grad / divisors.view(-1, *[1] * (-dim - 1))
    shares = aten.constant_pad_nd(shares, [0, 0] * (-dim - 1) + [0, 1])  # A zero, for positions in fewer windows.
    layers = [
        [each[layer] if layer < len(each) else len(windows) for each in sources]
        for layer in range(max([1, *map(len, sources)]))
    ]
    taken = [shares.index_select(dim, _index_tensor(layer, grad.device)) for layer in layers]
    return functools.reduce(torch.add, taken)


for _count in (2, 3):
    _max_pools = ("max_pool{}d_with_indices", "adaptive_max_pool{}d", "fractional_max_pool{}d")
    _rule(*(f"{name.format(_count)}_backward" for name in _max_pools))(functools.partial(_max_pool, _count))
    _rule(f"avg_pool{_count}d_backward")(functools.partial(_avg_pool, _count))
    _rule(f"_adaptive_avg_pool{_count}d_backward")(functools.partial(_adaptive_avg_pool, _count))
