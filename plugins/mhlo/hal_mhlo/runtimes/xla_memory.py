"""Moving tensors between PyTorch and one of XLA's devices.

These classes call jaxlib's functions directly: jax's public ones cost many times as much. Their callers turn on
`jax.enable_x64`, without which 64-bit values are narrowed.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import jax
import torch
from jaxlib import _jax
from torch import Tensor
from torch._C import _from_dlpack, _to_dlpack

from hal_mhlo.runtimes.runtime import ALIGNMENT

SMALL = 2**16
"""The most bytes that are quicker to copy than to wait for, or to wrap."""
_FEW_BYTES = 2**13
"""Enough for a step's token ids, or its checks."""
_DEFAULT_CUDA_STREAM = 1
"""DLPack's number for it."""


def wrap(tensor: Tensor, device: Any, stream: int | None = None) -> Any:
    """A buffer over a contiguous tensor's memory, which it keeps alive. It is ready after the work on `stream`."""
    if 1 in tensor.shape:  # Such a dimension may have any stride, from which XLA would infer another layout.
        tensor = tensor.view(-1).view(tensor.shape)
    return _jax.dlpack_managed_tensor_to_buffer(_to_dlpack(tensor), device, stream)


def unwrap(buffer: Any, stream: int | None = None) -> Tensor:
    """A tensor over a buffer's memory. The `stream` waits until the buffer is ready; or with none, the host does."""
    return _from_dlpack(_jax.buffer_to_dlpack_managed_tensor(buffer, stream))


def _transfer_to(device: Any) -> Callable[[Any], Any]:
    """A function that copies a buffer of another client to the device."""
    sharding = jax.sharding.SingleDeviceSharding(device)
    return lambda buffer: _jax.batched_device_put(buffer.aval, sharding, [buffer], [device], force_copy=True)


class HostMemory:
    """XLA's CPU, which reads PyTorch's tensors in place. Every run there ends before it returns."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def upload(self, tensor: Tensor) -> Any:
        return wrap(tensor.cpu(), self._device)

    def upload_copy(self, tensor: Tensor) -> Any:
        """XLA writes in place only to memory of its own."""
        return jax.device_put(self.upload(tensor), may_alias=False).block_until_ready()

    def upload_inputs(self, tensors: Sequence[Tensor], is_awaited: bool) -> list[Any]:
        return [*map(self.upload, tensors)]

    def download(self, buffer: Any, last_use: bool, stays: bool) -> Tensor:
        return unwrap(buffer) if last_use else unwrap(buffer).clone()

    def finish(self, results: Sequence[Any], last: int) -> None:
        """A program reads inputs, lent weights and kernels that XLA does not own."""
        for result in results:
            result.block_until_ready()


class DeviceMemory:
    """An accelerator that PyTorch cannot reach, so that every tensor passes through the host."""

    def __init__(self, device: Any, host: Any) -> None:
        self._device, self._host = device, host
        self._to_device, self._to_host = _transfer_to(device), _transfer_to(host)

    def upload(self, tensor: Tensor) -> Any:
        return self._send(tensor, may_wait=True)

    def upload_copy(self, tensor: Tensor) -> Any:
        return self._send(tensor, may_wait=True)

    def upload_inputs(self, tensors: Sequence[Tensor], is_awaited: bool) -> list[Any]:
        return [self._send(tensor, may_wait=is_awaited) for tensor in tensors]

    def download(self, buffer: Any, last_use: bool, stays: bool) -> Tensor:
        return unwrap(self._to_host(buffer))

    def finish(self, results: Sequence[Any], last: int) -> None:
        """Nothing to do: a run reads only copies."""

    def _send(self, tensor: Tensor, may_wait: bool) -> Any:
        """A transfer may be queued behind earlier runs. So as not to wait for it, copy the tensor on the host first."""
        waits = may_wait and tensor.nbytes > SMALL
        buffer = self._to_device(wrap(tensor.to("cpu", copy=not waits), self._host))
        return buffer.block_until_ready() if waits else buffer


class SharedMemory(DeviceMemory):
    """A GPU that PyTorch uses too. Tensors there pass in place, and the streams wait for one another, not the host.

    XLA lets go of a buffer as soon as its last run is queued. So keep a buffer over PyTorch's memory until `finish`.
    """

    def __init__(self, device: Any, host: Any, gpu: torch.device, is_segmented: bool) -> None:
        super().__init__(device, host)
        self._is_segmented = is_segmented
        self._gpu, self._streams = gpu, Streams(device, gpu)
        self._views: dict[int, tuple[int, Any]] = {}
        """By the input's place: the address that it had last, and a buffer over that memory which does not own it."""

    def upload(self, tensor: Tensor) -> Any:
        if not self._streams.are_open():
            return super().upload(tensor)
        return wrap(self._on_gpu(tensor), self._device, self._streams.after_torch())

    def upload_copy(self, tensor: Tensor) -> Any:
        """XLA writes in place only to memory of its own."""
        if not self._streams.are_open():
            return super().upload(tensor)
        borrowed = self.upload(tensor)
        copy = jax.device_put(borrowed, may_alias=False)
        self.finish([copy], 0)
        return copy

    def upload_inputs(self, tensors: Sequence[Tensor], is_awaited: bool) -> list[Any]:
        """An input that lies where it did in the last call, as a weight that trains does, is not wrapped again.

        The first input always is: through its buffer, the run waits for all that PyTorch has queued. A segment might
        not take that buffer, so a program in segments wraps every input.
        """
        if not tensors or not self._streams.are_open():
            return super().upload_inputs(tensors, is_awaited)
        own = [*map(self._on_gpu, tensors)]
        stream = self._streams.after_torch()
        buffers = []
        for place, (tensor, given) in enumerate(zip(own, tensors)):
            may_recur = place > 0 and tensor is given and not self._is_segmented
            buffers.append(self._view(place, tensor, stream) if may_recur else wrap(tensor, self._device, stream))
        return buffers

    def download(self, buffer: Any, last_use: bool, stays: bool) -> Tensor:
        if not stays:
            # PyTorch reads with one copy fewer, but its stream also waits for any later run that has been launched.
            by_torch = self._streams.are_open() and buffer.nbytes > _FEW_BYTES
            return self.download(buffer, True, True).to("cpu", copy=True) if by_torch else unwrap(self._to_host(buffer))
        return unwrap(buffer if last_use else jax.device_put(buffer, may_alias=False), self._streams.of_torch())

    def finish(self, results: Sequence[Any], last: int) -> None:
        """PyTorch's stream waits for the result that comes `last`, before it may reuse the inputs' memory."""
        if results and self._streams.are_open():
            unwrap(results[last], self._streams.of_torch())

    def _on_gpu(self, tensor: Tensor) -> Tensor:
        if tensor.device != self._gpu:  # Only pinned memory would be read after the transfer has returned.
            return tensor.to(self._gpu, non_blocking=not tensor.is_pinned())
        return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor

    def _view(self, place: int, tensor: Tensor, stream: int | None) -> Any:
        """As for PyTorch's own kernels, the order of its stream keeps the memory valid until the run has read it."""
        address, known = tensor.data_ptr(), self._views.get(place)
        if known is None or known[0] != address:
            memory: Any = torch._C._construct_storage_from_data_pointer(address, self._gpu, tensor.nbytes)
            view = tensor.new_empty(0).set_(memory, 0, tensor.shape, tensor.stride())
            known = self._views[place] = address, wrap(view, self._device, stream)
        return known[1]


class Streams:
    """The streams through which XLA and PyTorch wait for one another on a GPU, by their numbers in DLPack."""

    def __init__(self, device: Any, gpu: torch.device) -> None:
        self._device, self._gpu = device, gpu
        self._ready: Any = None

    def are_open(self) -> bool:
        """Whether PyTorch has begun to use a GPU. hal does not start that, as it takes memory."""
        return bool(torch.cuda.is_initialized())

    def of_torch(self) -> int | None:
        """PyTorch's current stream."""
        return torch.cuda.current_stream(self._gpu).cuda_stream or (0 if torch.version.hip else _DEFAULT_CUDA_STREAM)

    def after_torch(self) -> int | None:
        """One of XLA's streams, which now waits for all that PyTorch's current stream has queued."""
        if self._ready is None:
            self._ready = torch.cuda.ExternalStream(self._device.get_stream_for_external_ready_events(), self._gpu)
        self._ready.wait_stream(torch.cuda.current_stream(self._gpu))
        return int(self._ready.cuda_stream)
