"""Compiling kernels' specs to machine code, and linking the code into this process."""

from __future__ import annotations

import functools
import itertools
import re
from typing import Any, Callable, Sequence

from llvmlite import binding, ir

from hal_mhlo.kernels import images, specs, team
from hal_mhlo.kernels.arithmetic import rounding_kernel
from hal_mhlo.kernels.attention import attention_kernel
from hal_mhlo.kernels.formulas import rows_kernel
from hal_mhlo.kernels.language import ADDRESS, INDEX, NOTHING, Pointer, function
from hal_mhlo.kernels.products import product_kernel
from hal_mhlo.kernels.specs import Cpu, Spec
from hal_mhlo.kernels.subnormals import subnormals_module
from hal_mhlo.kernels.writing import writing_kernel

_WRITERS: dict[type, Callable[..., int]] = {
    specs.Product: product_kernel,
    specs.Rounding: rounding_kernel,
    specs.Rows: rows_kernel,
    specs.Attention: attention_kernel,
    specs.Stencil: images.stencil_kernel,
    specs.ToTiles: images.to_tiles_kernel,
    specs.FromTiles: images.from_tiles_kernel,
    specs.Writing: writing_kernel,
}
_library_numbers = itertools.count()


def kernel_module(kernels: Sequence[tuple[Spec, int]], cpu: Cpu) -> Any:
    """For each kernel, the module has a record `hal_kernel_N`: the kernel's function, and its number of tasks."""
    module = ir.Module()
    for number, (spec, operands) in enumerate(kernels):
        with function(module, f"task_{number}", NOTHING, ADDRESS, INDEX) as (addresses, task):
            buffers = [Pointer(Pointer(addresses, ADDRESS)[index], INDEX) for index in range(operands + 1)]
            tasks = _WRITERS[type(spec)](spec, cpu, buffers, task)
        fields = ir.Constant.literal_struct([module.globals[f"task_{number}"], INDEX(tasks)])
        ir.GlobalVariable(module, fields.type, f"hal_kernel_{number}").initializer = fields
    return module


def machine_code(module: Any, machine: Any = None) -> bytes:
    """An object file, for this machine unless another is given. The code comes vectorised and unrolled already."""
    machine = machine or _host()
    parsed = binding.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))


class Library:
    """An object file, linked into this process. The code stays loaded for as long as this object lives."""

    def __init__(self, code: bytes) -> None:
        names = sorted({name.decode() for name in re.findall(rb"hal_\w+(?=\0)", code)})
        library = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in names:
            library.export_symbol(name)
        self.symbols = library.link(_linker(), f"hal_{next(_library_numbers)}")

    def address(self, number: int) -> int:
        """The address of a kernel's record."""
        return int(self.symbols[f"hal_kernel_{number}"])


@functools.lru_cache(maxsize=None)
def _handlers(make_module: Callable[[], Any]) -> Library:
    return Library(machine_code(make_module()))


def handler(name: str) -> int:
    """The address of one of the handlers that `specs` names. Each is compiled once for the process."""
    return int(_handlers(team.team_module if name == specs.HANDLER else subnormals_module).symbols[name])


def _host() -> Any:
    binding.initialize_native_target(), binding.initialize_native_asmprinter(), binding.initialize_native_asmparser()
    features = binding.get_host_cpu_features().flatten()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(binding.get_host_cpu_name(), features, reloc="pic", codemodel="small")


@functools.lru_cache(maxsize=None)
def _linker() -> Any:
    return binding.create_lljit_compiler(_host(), use_jit_link=True)
