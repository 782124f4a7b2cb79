"""Helpers for tensors: their strides and memory, resizing them, and comparing them."""

from __future__ import annotations

import math
import mmap
from operator import attrgetter
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from hal._torch.eager import storage_address, tree_flatten

_CHECKSUM_WIDTH = 1021
"""A prime, so that the checksum's columns do not line up with a tensor's own."""

type_of = attrgetter("shape", "dtype", "device", "layout")
"""Gives what a signature records of a tensor."""


class Strides(NamedTuple):
    """A tensor's strides, as far as they decide which reshapes of it are views."""

    order: tuple[int, ...]
    """The dimensions, outermost first."""
    gaps: tuple[int, ...] = ()
    """The dimensions whose strides skip memory, as after slicing."""
    expanded: tuple[int, ...] = ()


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions, outermost first. Permuted so, a dense tensor is contiguous."""
    dims = list(range(tensor.dim()))
    return dims if tensor.is_contiguous() else sorted(dims, key=lambda dim: -tensor.stride()[dim])


def strides_of(tensor: Tensor) -> Strides | None:
    """The tensor's `Strides`, or None if it is contiguous."""
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return None
    steps, order = tensor.stride(), memory_order(tensor)
    gaps, expanded, dense = [], [], 1
    for dim in (dim for dim in reversed(order) if tensor.shape[dim] > 1):
        if steps[dim] == 0:
            expanded.append(dim)
            continue
        if steps[dim] != dense:
            gaps.append(dim)
        dense = steps[dim] * tensor.shape[dim]
    return Strides(tuple(order), tuple(gaps), tuple(expanded))


def laid_out(tensor: Tensor, strides: Strides | None) -> Tensor:
    """The same values with these strides, by operators that a tracer can follow."""
    if strides is None:
        return tensor
    shape, order = tensor.shape, strides.order
    for dim in strides.expanded:
        tensor = tensor.narrow(dim, 0, 1)
    tensor = tensor.permute(order).contiguous()
    gaps = sorted(order.index(dim) + 1 for dim in strides.gaps)
    for gap in reversed(gaps):  # Stack two copies; selecting the first then leaves a gap.
        tensor = torch.stack([tensor, tensor], gap).contiguous()
    for gap in gaps:
        tensor = tensor.select(gap, 0)
    return tensor.permute([order.index(dim) for dim in range(len(order))]).expand(shape)


def resized(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """An example of another shape, with the tensor's values cut short or repeated."""
    for dim, size in enumerate(shape):
        if size != tensor.shape[dim]:
            tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])
    return tensor


def padded(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A contiguous tensor of this shape, with zeros after the values in each dimension."""
    if tensor.shape == tuple(shape):
        return tensor.contiguous()
    result = tensor.new_zeros(tuple(shape))
    result[tuple(map(slice, tensor.shape))] = tensor
    return result


def blank(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros, which on the host take no memory until they are written."""
    size = math.prod(shape) * torch.empty(0, dtype=dtype).element_size()
    with torch.inference_mode(False):
        if device.type != "cpu" or size < mmap.PAGESIZE:
            return torch.zeros(tuple(shape), dtype=dtype, device=device)
        return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(tuple(shape))


def plain(tensor: Tensor) -> Tensor:
    """The tensor as executables take it: contiguous, with no gradient and no lazy sign or conjugate."""
    return tensor if is_plain(tensor) else tensor.detach().contiguous().resolve_conj().resolve_neg()


def without_history(tensor: Tensor) -> Tensor:
    """The tensor, detached if it would keep an autograd graph alive."""
    return tensor if tensor.grad_fn is None else tensor.detach()


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor has ordinary memory of its own: it is not sparse, quantized or a wrapper subclass."""
    return tensor.layout == torch.strided and not tensor.is_quantized and not inner_names(tensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether executables can take the tensor as it is."""
    return tensor.is_contiguous() and not (tensor.requires_grad or tensor.is_neg() or tensor.is_conj())


def storage_of(tensor: Tensor) -> int:
    """The address of the tensor's storage; 0 if it has none, as an empty, sparse or meta tensor."""
    try:
        return storage_address(tensor)
    except (RuntimeError, NotImplementedError):
        return 0


def view_of(tensor: Tensor) -> Any:
    """A key that is equal for tensors that read the same memory in the same way."""
    if not (storage := storage_of(tensor)):
        return id(tensor)
    start = storage + tensor.storage_offset() * tensor.element_size()
    return start, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def inner_names(tensor: Tensor) -> list[str]:
    """The attributes in which a wrapper subclass, such as a quantized weight, keeps its tensors."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [name for name in names if isinstance(getattr(tensor, name), Tensor)]


def find_leaves(value: Any, kind: type = Tensor) -> list[Any]:
    """The tensors, or the values of another `kind`, inside nested containers."""
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, kind)]


def tensors_in(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """The tensor and all that it wraps, by dotted name."""
    found = {name: tensor}
    for key in inner_names(tensor):
        found.update(tensors_in(f"{name}.{key}", getattr(tensor, key)))
    return found


def leaves_of(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """The ordinary tensors inside a wrapper subclass, by dotted name. For any other tensor, just itself."""
    return {path: part for path, part in tensors_in(name, tensor).items() if not inner_names(part)}


def span_of(tensor: Tensor) -> range:
    """The addresses from the tensor's first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel()))


def spec_of(tensor: Any) -> str:
    """A tensor's dtype and shape, as in a config's `inputs`."""
    device = "" if tensor.device.type == "cpu" else f" on {tensor.device}"
    return f"{name_of_dtype(tensor.dtype)}[{','.join(map(str, tensor.shape))}]{device}"


def name_of_dtype(dtype: torch.dtype) -> str:
    """Such as "float32"."""
    return str(dtype).replace("torch.", "")


def agree(first: Sequence[Tensor], second: Sequence[Tensor], tolerance: float = 1e-6) -> bool:
    """Whether two runs of the same code gave the same tensors."""

    def same(a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        a, b = a.to_dense(), b.to_dense()
        if torch.equal(a, b):
            return True
        return (a.is_floating_point() or a.is_complex()) and torch.allclose(a, b, tolerance, 0.0, equal_nan=True)

    return len(first) == len(second) and all(map(same, first, second))


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Whether two contiguous tensors on one device have the same type and the same bytes."""
    if type_of(first) != type_of(second):
        return False
    words = [_words(tensor) for tensor in (first, second)]
    return torch.equal(*(words if words[0].dtype == words[1].dtype else (each.view(torch.uint8) for each in words)))


def checksum(tensor: Tensor) -> int:
    """A hash of the tensor's bytes, at the speed of memory and on any device.

    The bytes are laid out as a table, and the sums of its rows and of its columns are hashed. So the hash also changes
    when values only move.
    """
    memory = plain(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    memory = memory.clone() if memory.storage_offset() % 8 else memory
    whole = len(memory) - len(memory) % (8 * _CHECKSUM_WIDTH)
    parts = [memory[whole:]]
    if whole:
        table = memory[:whole].view(torch.int64).view(-1, _CHECKSUM_WIDTH)
        parts += [table.sum(dim).view(torch.uint8) for dim in (0, 1)]
    return hash(torch.cat(parts).cpu().numpy().tobytes())


def _words(tensor: Tensor) -> Tensor:
    """The tensor's bytes; as 64-bit words if possible, which compare several times faster."""
    memory = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return memory if len(memory) % 8 or memory.storage_offset() % 8 or not len(memory) else memory.view(torch.int64)
