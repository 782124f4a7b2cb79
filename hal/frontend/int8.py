"""`quantize="int8"`: weights as 8-bit integers, with a scale for each channel.

A quantized weight is a tensor subclass that dequantizes itself for each operator. So the quantized model runs in eager,
and a backend's graph has the integers and the scales as weights, with an ordinary multiplication of the two.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from hal._torch.eager import arguments_of, no_torch_function, tree_map, wrapper_tensor
from hal._torch.tracing import unwrap_in_control_flow
from hal.errors import ModelLoadError
from hal.frontend.library import model_library
from hal.frontend.shadow import Slot

aten = torch.ops.aten

_LARGEST = 127
_SHORTEST_CHANNEL = 8
_ROUNDED_AT_ONCE = 2**22
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Int8Weight(Tensor):
    """`integers * scale`, in the dtype of the weight that it stands for."""

    integers: Tensor
    scale: Tensor

    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls, integers: Tensor, scale: Tensor, dtype: torch.dtype) -> Int8Weight:
        weight: Int8Weight = wrapper_tensor(cls, integers, dtype)
        weight.integers, weight.scale = integers, scale
        return weight

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["integers", "scale"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], dtype: torch.dtype, *_: Any) -> Int8Weight:
        return Int8Weight(inner["integers"], inner["scale"], dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        # Any other copy or view is dequantized, since a write through a view of the wrapper would be lost.
        if op is aten.detach.default:
            return Int8Weight(op(first.integers), op(first.scale), first.dtype)
        if op is aten._to_copy.default and _only_moves(first, **kwargs):
            return Int8Weight(first.integers.to(kwargs["device"]), first.scale.to(kwargs["device"]), first.dtype)
        if op is aten.embedding.default and len(first.scale) == len(first):
            return (op(first.integers, args[1]).float() * op(first.scale, args[1])).to(first.dtype)
        for _, value, written in arguments_of(op, args, kwargs):
            if written and isinstance(value, Int8Weight):
                raise ModelLoadError("the model writes to a weight that is quantized", help="remove quantize")
        args, kwargs = tree_map(as_floats, (args, kwargs))
        return op(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Int8Weight:
        twin = Int8Weight(self.integers, self.scale, self.dtype)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _stable_hash_for_caching(self) -> str:
        return repr((self, self.integers.stride(), self.scale.shape, self.device))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Weight({list(self.shape)}, {self.dtype})"


def _only_moves(weight: Tensor, dtype: Any = None, device: Any = None, **rest: Any) -> bool:
    return dtype in (None, weight.dtype) and device not in (None, weight.device)


def as_floats(value: Any) -> Any:
    """Dequantize an `Int8Weight`, and return any other value unchanged."""
    return (value.integers.float() * value.scale).to(value.dtype) if isinstance(value, Int8Weight) else value


unwrap_in_control_flow(Int8Weight, as_floats)


def quantized(name: str, slot: Slot) -> Tensor:
    """The slot's tensor in int8, if it is a float parameter of two dimensions or more; or else unchanged."""
    weight: Tensor = slot.tensor
    dims = _dims_sharing_a_scale(slot)
    is_plain = type(weight) is nn.Parameter and weight.is_floating_point() and weight.layout == torch.strided
    if not is_plain or weight.is_meta or not dims:
        return weight
    weight = weight.detach()
    if not weight.numel() or torch.Size(weight.shape[dim] for dim in dims).numel() < _SHORTEST_CHANNEL:
        return weight
    return to_int8(name, weight, dims)


def to_int8(name: str, weight: Tensor, dims: list[int]) -> Int8Weight:
    """Quantize a weight, with one scale for all elements along `dims`."""
    scale = torch.maximum(weight.amax(dims, True), -weight.amin(dims, True)).float() / _LARGEST
    if not scale.isfinite().all():
        message = f"{name} holds a NaN, an infinity or a number past float32's range, which int8 cannot"
        raise ModelLoadError(message, help="remove quantize, or mend the weight", stage="load")
    scale.clamp_(min=torch.finfo(scale.dtype).tiny)
    integers, step = torch.empty_like(weight, dtype=torch.int8), max(_ROUNDED_AT_ONCE // weight[0].numel(), 1)
    for result, part, own in zip(integers.split(step), weight.split(step), scale.expand_as(weight).split(step)):
        result.copy_((part / own).round_())
    return Int8Weight(integers, scale, weight.dtype)


def _dims_sharing_a_scale(slot: Slot) -> list[int]:
    """The dimensions within one channel. None for a bias, a norm's weight, or a tensor broadcast over the batch."""
    rank, module = slot.tensor.dim(), slot.module
    if rank < 2 or (rank > 2 and len(slot.tensor) == 1) or "bias" in slot.key or hasattr(module, "normalized_shape"):
        return []
    if isinstance(module, _TRANSPOSED) or model_library().holds_weight_transposed(module):
        return [0] * (getattr(module, "groups", 1) == 1) + [*range(2, rank)]
    return [2] if rank == 3 and not isinstance(module, nn.Conv1d) else [*range(1, rank)]
