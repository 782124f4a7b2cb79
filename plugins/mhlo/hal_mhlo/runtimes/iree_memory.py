"""Moving tensors to and from IREE's buffers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import iree.runtime as rt
import numpy
import torch
from torch import Tensor
from torch._C import _to_dlpack
from torch.utils.dlpack import from_dlpack

from hal.plugin import keep_in_forked_child
from hal_mhlo.runtimes.runtime import ALIGNMENT

_TYPES, _MEMORY, _USAGE = rt.HalElementType, rt.MemoryType, rt.BufferUsage
_ELEMENT_TYPES = {
    torch.float64: _TYPES.FLOAT_64,
    torch.float32: _TYPES.FLOAT_32,
    torch.float16: _TYPES.FLOAT_16,
    torch.bfloat16: _TYPES.BFLOAT_16,
    torch.int64: _TYPES.INT_64,
    torch.int32: _TYPES.INT_32,
    torch.int16: _TYPES.INT_16,
    torch.int8: _TYPES.INT_8,
    torch.bool: _TYPES.BOOL_8,
}


@dataclass
class Buffer:
    """`owner` is the tensor whose memory it uses, if any."""

    view: Any
    owner: Tensor | None = None

    def __post_init__(self) -> None:
        if self.owner is None:  # The memory is the device's, which a forked child shares with its parent.
            keep_in_forked_child(self)


class HostMemory:
    """The CPU's memory. Programs read tensors in place."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def upload(self, tensor: Tensor) -> Buffer:
        """A buffer for a contiguous tensor."""
        tensor = _aligned(tensor.cpu())
        buffer = self._device.allocator.import_host_allocation(
            _bytes(tensor).numpy(), _MEMORY.DEVICE_LOCAL, _USAGE.DEFAULT
        )
        return Buffer(_view(buffer, tensor), tensor)

    def download(self, view: Any, like: Tensor, stays: bool = False) -> Tensor:
        """A copy."""
        return _typed(torch.from_numpy(_mapped(view, like).copy()), like)

    def address(self, view: Any, like: Tensor) -> int:
        """The buffer's address, to compare with those of tensors that could share its memory."""
        return int(_mapped(view, like).ctypes.data)


class DeviceMemory:
    """A GPU's memory. Tensors of the same GPU pass by DLPack, and all others are copied."""

    def __init__(self, device: Any, shared: torch.device | None) -> None:
        self._device, self._shared = device, shared

    def upload(self, tensor: Tensor) -> Buffer:
        """A buffer for a contiguous tensor."""
        if tensor.device != self._shared:
            memory = _bytes(tensor.cpu()).numpy()
            buffer = self._device.allocator.allocate_buffer_copy(
                _MEMORY.DEVICE_LOCAL, _USAGE.DEFAULT, self._device, memory
            )
            return Buffer(_view(buffer, tensor))
        tensor = _aligned(tensor)
        _finish(tensor)
        imported = self._device.from_dlpack_capsule(_to_dlpack(_bytes(tensor)))
        return Buffer(_view(imported.get_buffer(), tensor), tensor)

    def download(self, view: Any, like: Tensor, stays: bool = False) -> Tensor:
        """A copy: on the host, unless it `stays` on the GPU."""
        if stays:
            memory = self._exported(view, like).clone()
            _finish(memory)
            return _typed(memory, like)
        source, done = view.get_buffer(), self._device.create_semaphore(0)
        staging = self._device.allocator.allocate_buffer(
            _MEMORY.HOST_LOCAL | _MEMORY.DEVICE_VISIBLE, _USAGE.TRANSFER | _USAGE.MAPPING_SCOPED, source.byte_length()
        )
        self._device.queue_copy(source, staging, [], [(done, 1)])
        done.wait(1)
        return _typed(torch.from_numpy(_mapped(staging, like).copy()), like)

    def address(self, view: Any, like: Tensor) -> int:
        """See `HostMemory.address`."""
        return self._exported(view, like).data_ptr()

    def _exported(self, view: Any, like: Tensor) -> Tensor:
        flat = rt.HalBufferView(view.get_buffer(), [like.nbytes], _TYPES.UINT_8)
        place = torch.empty(0, device=self._shared).__dlpack_device__()
        return from_dlpack(self._device.create_dlpack_capsule(flat, *place))


def _finish(tensor: Tensor) -> None:
    """IREE works on streams of its own, so PyTorch's must first be done with memory that passes between them."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def _bytes(tensor: Tensor) -> Tensor:
    return torch.as_strided(tensor, (tensor.numel(),), (1,)).view(torch.uint8)


def _typed(memory: Tensor, like: Tensor) -> Tensor:
    return (memory & 1 if like.dtype == torch.bool else memory).view(like.dtype).view(like.shape)


def _view(buffer: Any, like: Tensor) -> Any:
    return rt.HalBufferView(buffer, list(like.shape), _ELEMENT_TYPES[like.dtype])


def _mapped(buffer: Any, like: Tensor) -> Any:
    return buffer.map().asarray([like.nbytes], numpy.dtype("uint8"))
