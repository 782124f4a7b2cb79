"""linalg or StableHLO, compiled to native code by IREE."""

from __future__ import annotations

import functools
import os
import threading
from dataclasses import dataclass
from typing import Any, Sequence

import iree.compiler.version
import iree.runtime as rt
import numpy
import torch
from torch import Tensor

from hal.plugin import Workspace
from hal_mhlo.mlir.crashes import run_mlir_tool
from hal_mhlo.runtimes.runtime import ALIGNMENT
from hal_mhlo.runtimes.schedule import Code, Run

_FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",
    # Reductions in transformers need more than the default.
    "--iree-llvmcpu-stack-allocation-limit=1048576",
]
_CONTROL = ("stablehlo.while", "stablehlo.if", "scf.while", "scf.if")
# IREE moves allocations past the structured loops that use them, and then rejects its own program.
_AS_JUMPS = "--iree-preprocessing-pass-pipeline=builtin.module(util.func(convert-scf-to-cf))"
_TYPES = rt.HalElementType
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
class _Buffer:
    view: Any
    owner: Tensor | None = None


class IreeRuntime:
    """Calls take turns, because a context is not safe for threads; each call uses every core."""

    def __init__(self, code: Code, device: str, results: Sequence[Tensor]) -> None:
        self.code = code
        instance, self._device = _open_device()
        self._execute = code.schedule.joined([_loaded(instance, self._device, part) for part in code.parts])
        self._results = results
        self._turn = threading.Lock()

    @staticmethod
    def build(workspace: Workspace, modules: Sequence[Any], device: str) -> list[bytes]:
        """Compile linalg, or StableHLO."""
        return [_compiled(workspace, module) for module in modules]

    def upload(self, tensor: Tensor) -> Any:
        """A buffer over a contiguous tensor's memory."""
        tensor = tensor.cpu()
        if tensor.data_ptr() % ALIGNMENT:
            tensor = tensor.clone()
        memory = torch.as_strided(tensor, (tensor.numel(),), (1,)).view(torch.uint8).numpy()
        buffer = self._device.allocator.import_host_allocation(
            memory, rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT
        )
        return _Buffer(rt.HalBufferView(buffer, list(tensor.shape), _ELEMENT_TYPES[tensor.dtype]), tensor)

    def upload_copy(self, tensor: Tensor) -> Any:
        """A buffer over a copy."""
        return self.upload(tensor.clone())

    def execute(self, resident: list[Any], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run to the end."""
        views = self._invoke(resident + [self.upload(tensor) for tensor in inputs])
        return [self.download(_Buffer(view), like) for view, like in zip(views, self._results)]

    def execute_buffers(self, buffers: list[Any]) -> list[Any]:
        """Run to the end. IREE may hand an argument back as a result, which is then copied."""
        spans = [(b.owner.data_ptr(), b.owner.data_ptr() + b.owner.nbytes) for b in buffers if b.owner is not None]
        results = []
        for view, like in zip(self._invoke(buffers), self._results):
            address = _bytes(view, like).ctypes.data
            borrowed = any(start <= address < end for start, end in spans)
            results.append(self.upload(self.download(_Buffer(view), like)) if borrowed else _Buffer(view))
        return results

    def download(self, buffer: Any, like: Tensor, last_use: bool = False) -> Tensor:
        """A copy, since a result may be an argument's own buffer."""
        memory = torch.from_numpy(_bytes(buffer.view, like).copy())
        return (memory & 1 if like.dtype == torch.bool else memory).view(like.dtype).view(like.shape)

    def _invoke(self, buffers: list[Any]) -> Sequence[Any]:
        with self._turn:
            return self._execute([buffer.view for buffer in buffers])


def _compiled(workspace: Workspace, module: Any) -> bytes:
    from hal_mhlo.mlir import patches

    patches.narrow_scatter_indices(module)
    patches.store_gathered_tables(module)
    (workspace.path / "program.mlir").write_text(str(module))
    (main,) = patches.operations(module, "func.func")
    names = {each.operation.name for each in main.regions[0].blocks[0]}
    dialect = "stablehlo" if any(name.startswith("stablehlo.") for name in names) else "none"
    dialect = "tm_tensor" if patches.operations(module, "tm_tensor.scatter") else dialect
    tool = os.path.join(os.path.dirname(iree.compiler.version.__file__), "_mlir_libs", "iree-compile")
    command = [tool, "program.mlir", "-o", "program.vmfb", f"--iree-input-type={dialect}", *_FLAGS]
    command += [_AS_JUMPS] if names.intersection(_CONTROL) else []
    run_mlir_tool(workspace, "iree-compile", command)
    return (workspace.path / "program.vmfb").read_bytes()


def _loaded(instance: Any, device: Any, code: bytes) -> Run:
    module = rt.VmModule.copy_buffer(instance, code)
    context = rt.VmContext(instance, [rt.create_hal_module(instance, device), module])
    main = module.lookup_function("main")

    def run(views: list[Any]) -> list[Any]:
        arguments, returned = rt.VmVariantList(len(views)), rt.VmVariantList(1)
        for view in views:
            arguments.push_ref(view)
        context.invoke(main, arguments, returned)
        return [returned.get_as_object(index, rt.HalBufferView) for index in range(len(returned))]

    return run


def _bytes(view: Any, like: Tensor) -> Any:
    return view.map().asarray([like.nbytes], numpy.dtype("uint8"))


@functools.lru_cache(maxsize=None)
def _open_device() -> tuple[Any, Any]:
    return rt.VmInstance(), rt.get_device("local-task")
