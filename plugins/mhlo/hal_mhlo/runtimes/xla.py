"""StableHLO on XLA."""

from __future__ import annotations

import functools
import os
import re
import sys
from typing import Any, Sequence

import jax
import torch
from jaxlib import _jax, xla_client
from torch import Tensor
from torch._C import _from_dlpack, _to_dlpack

from hal import CompilerCrashError, HalError
from hal.plugin import Workspace
from hal_mhlo.mlir.crashes import name_pass
from hal_mhlo.runtimes import xla_child
from hal_mhlo.runtimes.schedule import Code

_open_device = functools.lru_cache(maxsize=None)(xla_child.open_device)
_SMALL_INPUTS = 2**16
_TRACE_PASSES = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "hlo_pass_pipeline=1"}


class XlaRuntime:
    """Calls jaxlib's DLPack functions directly: jax's public ones cost four times as much per call."""

    def __init__(self, code: Code, device: str, results: Sequence[Tensor]) -> None:
        self.code = code
        self._idle: list[tuple[list[Tensor], list[Any]]] = []
        self._on_cpu = device == "cpu"
        self._host, self._device = _open_device("cpu"), _open_device(device)
        self.programs = [_Program(self._device, part) for part in code.parts]
        self._execute = code.schedule.joined([program.run for program in self.programs])

    @staticmethod
    def build(workspace: Workspace, modules: Sequence[Any], device: str) -> list[bytes]:
        """Compile StableHLO."""
        from hal_mhlo.mlir import patches

        for module in modules:
            patches.absorb_widening(module)
            if device != "cpu":
                patches.keep_full_precision(module)
        texts = list(map(str, modules))
        if device.startswith("tpu"):  # Only one process at a time can open a TPU.
            return [xla_child.compile_text(_open_device(device), text) for text in texts]
        return _compile_in_child(workspace, texts, device)

    def upload(self, tensor: Tensor) -> Any:
        """A buffer for a contiguous tensor."""
        # Without this switch, which is local to the thread, 64-bit values are narrowed.
        with jax.enable_x64(True):
            return self._buffer(tensor)

    def upload_copy(self, tensor: Tensor) -> Any:
        """XLA writes in place only to memory of its own."""
        with jax.enable_x64(True):
            buffer = self._buffer(tensor)
            return jax.device_put(buffer, may_alias=False).block_until_ready() if self._on_cpu else buffer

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

    def execute_buffers(self, buffers: list[Any]) -> list[Any]:
        """Run to the end. An argument that the program aliases to a result is used up."""
        with jax.enable_x64(True):
            return [result.block_until_ready() for result in self._execute(buffers)]

    def download(self, buffer: Any, like: Tensor, last_use: bool = False) -> Tensor:
        """A copy, if a later call may write to the buffer."""
        with jax.enable_x64(True):
            tensor = _tensor(buffer if self._on_cpu else jax.device_put(buffer, self._host))
        return tensor.clone() if self._on_cpu and not last_use else tensor

    def _execute_large(self, resident: list[Any], inputs: Sequence[Tensor]) -> list[Tensor]:
        with jax.enable_x64(True):
            results = self._execute(resident + [self._buffer(tensor) for tensor in inputs])
            return [*map(_tensor, results if self._on_cpu else jax.device_put(results, self._host))]

    def _buffer(self, tensor: Tensor) -> Any:
        if 1 in tensor.shape:  # Such a dimension may have any stride, from which XLA would infer another layout.
            tensor = tensor.view(-1).view(tensor.shape)
        buffer = _jax.dlpack_managed_tensor_to_buffer(_to_dlpack(tensor.cpu()), self._host, None)
        return buffer if self._on_cpu else jax.device_put(buffer, self._device).block_until_ready()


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
            self._handlers = [_jax.array_result_handler(each.aval, each.sharding, True, True) for each in results]
        return results


def _tensor(buffer: Any) -> Tensor:
    """It waits until the buffer is ready."""
    return _from_dlpack(_jax.buffer_to_dlpack_managed_tensor(buffer))


def _compile_in_child(workspace: Workspace, texts: Sequence[str], device: str) -> list[bytes]:
    sources = [workspace.path / f"program-{number}.mlir" for number in range(len(texts))]
    for source, text in zip(sources, texts):
        source.write_text(text)
    # -P keeps the script's folder, whose modules are named like the SDKs, off the path.
    command = [sys.executable, "-P", xla_child.__file__, device, *(source.name for source in sources)]
    environment = {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry),
        "TF_CPP_MIN_LOG_LEVEL": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    try:
        workspace.run("XLA", command, environment)
    except CompilerCrashError as crash:
        try:
            workspace.run("XLA", command, {**environment, **_TRACE_PASSES})
        except HalError as again:
            for compiler_pass in re.findall(r"HLO pass ([\w-]+)$", getattr(again, "stderr", ""), re.M)[-1:]:
                name_pass(crash, compiler_pass)
        raise
    return [source.with_suffix(".xla").read_bytes() for source in sources]
