"""StableHLO on XLA."""

from __future__ import annotations

import atexit
import functools
import os
import pickle
import re
import threading
from typing import Any, Sequence

import jax
import torch
from jax._src.interpreters.pxla import global_aval_to_result_handler
from jax._src.xla_bridge import backends
from jaxlib import _jax, xla_client
from torch import Tensor
from torch._C import _from_dlpack, _to_dlpack
from torch.utils.dlpack import from_dlpack

from hal import CompilerCrashError, HalError
from hal.plugin import Workspace, keep_in_forked_child, schedulable_cpus
from hal_mhlo.devices.machine import Machine
from hal_mhlo.kernels.specs import HANDLER, KEEP_SUBNORMALS, KEEP_SUBNORMALS_IN_POOL, Kernels
from hal_mhlo.mlir.crashes import name_pass
from hal_mhlo.runtimes import xla_child
from hal_mhlo.runtimes.runtime import ALIGNMENT
from hal_mhlo.runtimes.schedule import Code

_SMALL_INPUTS = 2**16
_TRACE_PASSES = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "hlo_pass_pipeline=1"}
_POOL_PROGRAM = f"""func.func @main() -> tensor<i32> {{
    %done = stablehlo.custom_call @{KEEP_SUBNORMALS_IN_POOL}() {{api_version = 4 : i32, backend_config = {{}}}}
        : () -> tensor<i32>
    return %done : tensor<i32>
}}"""
_POOL_LOCK = threading.Lock()
"""`_POOL_PROGRAM` waits for all of a pool's threads at once, so two runs of it would deadlock."""


class XlaRuntime:
    """Calls jaxlib's DLPack functions directly: jax's public ones cost four times as much per call."""

    def __init__(self, code: Code, machine: Machine, results: Sequence[Tensor]) -> None:
        self.torch_device, self._on_cpu = machine.torch_device, machine.kind == "cpu"
        self._idle: list[tuple[list[Tensor], list[Any]]] = []
        self._host, self._device = _open_device("cpu", machine.threads), _open_device(machine.name, machine.threads)
        self._threads, self._kernels = machine.threads, _linked(code.kernels) if code.kernels else None
        if self._on_cpu:
            _keep_subnormals(self._device)
        self.programs = [_Program(self._device, part) for part in code.parts if part]
        self._execute = code.schedule.joined([program.run for program in self.programs])

    @staticmethod
    def build(workspace: Workspace, modules: Sequence[Any], machine: Machine, kernels: Kernels) -> Code:
        """Compile StableHLO. XLA compiles only where the device is, so for a target it stays text."""
        texts = [text_of(module, machine) for module in modules]
        return Code(texts) if machine.is_target else compile_texts(workspace, texts, machine.name, kernels)

    def launch(self, number: int) -> Any:
        """See `hal_mhlo.kernels.team`."""
        assert self._kernels is not None
        return self.upload(torch.tensor([self._kernels.address(number), self._threads], device="cpu"))

    def upload(self, tensor: Tensor) -> Any:
        """A buffer for a contiguous tensor."""
        # Without this switch, which is local to the thread, 64-bit values are narrowed.
        with jax.enable_x64(True):
            return self._buffer(tensor)

    def upload_copy(self, tensor: Tensor) -> Any:
        """XLA writes in place only to memory of its own. A small tensor goes to an accelerator without a wait."""
        if not self._on_cpu and tensor.nbytes <= _SMALL_INPUTS:
            return self.upload_snapshot(tensor)
        with jax.enable_x64(True):
            buffer = self._buffer(tensor)
            is_borrowed = self._on_cpu or tensor.device == self.torch_device
            return jax.device_put(buffer, may_alias=False).block_until_ready() if is_borrowed else buffer

    def upload_snapshot(self, tensor: Tensor) -> Any:
        """The host does not wait for the transfer, which may be queued behind earlier runs."""
        with jax.enable_x64(True):
            if self._on_cpu:  # There every run finishes before it returns.
                return self._buffer(tensor)
            if tensor.device != self.torch_device:
                return self._buffer(tensor.to("cpu", copy=True), wait=False)
            buffer = jax.device_put(self._buffer(tensor), may_alias=False)
            from_dlpack(buffer)  # PyTorch's stream now waits for the copy, before it can write to the tensor.
            return buffer

    def execute(self, resident: list[Any], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run to the end. Small inputs are copied into buffers that are kept, which is quicker than making new ones."""
        try:
            copies, buffers = self._idle.pop()
        except IndexError:  # Each running thread needs its own.
            if not self._on_cpu or sum(tensor.nbytes for tensor in inputs) > _SMALL_INPUTS:
                return self._execute_large(resident, inputs)
            with torch.inference_mode(False):
                copies = [torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") for tensor in inputs]
            buffers = [*map(self.upload, copies)]
        for copy, tensor in zip(copies, inputs):
            copy.copy_(tensor)
        results = [*map(_tensor, self._execute(resident + buffers))]
        self._idle.append((copies, buffers))
        return results

    def execute_buffers(self, buffers: list[Any], wait: bool) -> list[Any]:
        """An argument that the program aliases to a result is donated.

        The CPU always runs to the end. Its programs read inputs, lent weights and kernels that XLA does not own.
        """
        with jax.enable_x64(True):
            results = self._execute(buffers)
            return [result.block_until_ready() for result in results] if wait or self._on_cpu else list(results)

    def download(self, buffer: Any, like: Tensor, last_use: bool = False, stays: bool = False) -> Tensor:
        """A copy, if a later call may write to the buffer."""
        with jax.enable_x64(True):
            if stays:
                return from_dlpack(buffer if last_use else jax.device_put(buffer, may_alias=False))
            tensor = _tensor(buffer if self._on_cpu else self._to_host(buffer))
        return tensor.clone() if self._on_cpu and not last_use else tensor

    def peek(self, buffer: Any) -> Tensor | None:
        """While the tensor lives, XLA does not write to the buffer in place."""
        return _tensor(buffer) if self._on_cpu else None

    def _execute_large(self, resident: list[Any], inputs: Sequence[Tensor]) -> list[Tensor]:
        with jax.enable_x64(True):
            results = self._execute(resident + [self._buffer(tensor) for tensor in inputs])
            if any(tensor.device == self.torch_device for tensor in inputs):
                return [*map(from_dlpack, results)]  # PyTorch's stream waits for them, and the host does not.
            return [*map(_tensor, results if self._on_cpu else map(self._to_host, results))]

    def _buffer(self, tensor: Tensor, wait: bool = True) -> Any:
        if 1 in tensor.shape:  # Such a dimension may have any stride, from which XLA would infer another layout.
            tensor = tensor.view(-1).view(tensor.shape)
        if tensor.device == self.torch_device:
            tensor = tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor.detach()
            with torch.cuda.device_of(tensor):  # XLA's stream waits for PyTorch's current one on that device.
                return jax.dlpack.from_dlpack(tensor, self._device)
        buffer = _jax.dlpack_managed_tensor_to_buffer(_to_dlpack(tensor.cpu()), self._host, None)
        if self._on_cpu:
            return buffer
        buffer = jax.device_put(buffer, self._device, may_alias=False)
        return buffer.block_until_ready() if wait else buffer

    def _to_host(self, buffer: Any) -> Any:
        return jax.device_put(buffer, self._host, may_alias=False)


class _Program:
    """One loaded executable."""

    def __init__(self, device: Any, code: bytes) -> None:
        devices, options = xla_client.DeviceList((device,)), xla_child.compile_options(device)
        self.executable = device.client.deserialize_executable(code, devices, options)
        self._handlers: list[Any] | None = None

    def run(self, buffers: list[Any]) -> Any:
        """The first call's results say how to wrap later ones, which XLA would otherwise work out in Python."""
        if self._handlers is not None:
            return self.executable.execute_sharded(buffers).consume_with_handlers(self._handlers)
        with jax.enable_x64(True):
            results = self.executable.execute(buffers)
            self._handlers = [global_aval_to_result_handler(each.aval, each.sharding, True) for each in results]
        return results


@functools.lru_cache(maxsize=None)
def _open_device(name: str, threads: int) -> Any:
    device = xla_child.open_device(name, threads)
    # Opening an accelerator starts all of jax's own clients, its CPU's among them.
    for client in [device.client] if name == "cpu" else backends().values():
        keep_in_forked_child(client)
    return device


@functools.lru_cache(maxsize=None)
def _keep_subnormals(device: Any) -> None:
    """Once for each CPU client, before its first program. See `hal_mhlo.kernels.subnormals`."""
    for name in (KEEP_SUBNORMALS, KEEP_SUBNORMALS_IN_POOL):
        xla_child.register_handler(name)
    devices, options = xla_client.DeviceList((device,)), xla_child.compile_options(device)
    program = device.client.compile_and_load(_POOL_PROGRAM, devices, options)
    _visit_pool(program, os.getpid())
    # A pool's thread may be the last to let go of a call's tensors, just after the call has returned. That takes the
    # GIL, and aborts the process if Python has begun to shut down. So wait for the pool before then.
    atexit.register(_visit_pool, program, os.getpid())


def _visit_pool(program: Any, process: int) -> None:
    """Return once each of the pool's threads has finished its earlier work. A forked child has no such threads."""
    if os.getpid() == process:
        with _POOL_LOCK:
            program.execute([])[0].block_until_ready()


def _linked(kernels: bytes) -> Any:
    from hal_mhlo.kernels.llvm import Library

    xla_child.register_handler(HANDLER)
    return Library(kernels)


def _tensor(buffer: Any) -> Tensor:
    """A tensor over a host buffer's memory. This waits until the buffer is ready."""
    return _from_dlpack(_jax.buffer_to_dlpack_managed_tensor(buffer))


def text_of(module: Any, machine: Machine, with_places: bool = False) -> bytes:
    """What XLA is to compile. It edits the module."""
    from hal_mhlo.mlir import patches

    patches.absorb_widening(module)
    if machine.kind == "cpu":
        patches.call_first(module, KEEP_SUBNORMALS)
    else:
        patches.keep_full_precision(module)
    return bytes(module.operation.get_asm(enable_debug_info=with_places, binary=True))


def optimized_text(code: Code, machine: Machine) -> str:
    """The HLO of a program that is not segmented, after XLA's passes."""
    executable = _Program(_open_device(machine.name, machine.threads), code.parts[0]).executable
    return str(executable.hlo_modules()[0].to_string())


def compile_texts(workspace: Workspace, texts: Sequence[bytes], device: str, kernels: Kernels = ()) -> Code:
    """Compile in a child process; or in this one, if it holds a device that is open to one process at a time."""
    sources = [workspace.path / f"program-{number}.mlir" for number in range(len(texts))]
    for source, text in zip(sources, texts):
        source.write_bytes(text)
    if kernels:
        (workspace.path / xla_child.KERNELS).write_bytes(pickle.dumps(kernels))
    command, environment = xla_child.command("compile", device, *(source.name for source in sources))
    try:
        printed = workspace.run("XLA", command, environment)
    except CompilerCrashError as crash:
        try:
            workspace.run("XLA", command, {**environment, **_TRACE_PASSES})
        except HalError as again:
            for compiler_pass in re.findall(r"HLO pass ([\w-]+)$", getattr(again, "stderr", ""), re.M)[-1:]:
                name_pass(crash, compiler_pass)
        raise
    if xla_child.HELD in printed:
        return Code([xla_child.compile_text(_open_device(device, 0), text.decode()) for text in texts])
    code = Code([source.with_suffix(".xla").read_bytes() for source in sources])
    code = code._replace(cores=schedulable_cpus() if device == "cpu" else None)
    return code._replace(kernels=(workspace.path / xla_child.KERNELS).read_bytes()) if kernels else code
