"""linalg or StableHLO, compiled to a machine's own code by IREE."""

from __future__ import annotations

import functools
import json
import os
import platform
import re
import tempfile
from typing import Any, Sequence

from hal import CompileError, ConfigError
from hal.plugin import Workspace
from hal_mhlo.devices.machine import SPIRV_VERSION, Machine
from hal_mhlo.kernels.specs import STOP_FLUSHING
from hal_mhlo.mlir.crashes import run_mlir_tool
from hal_mhlo.runtimes import spirv

_CONTROL = ("stablehlo.while", "stablehlo.if", "scf.while", "scf.if")
# IREE moves allocations past the structured loops that use them, and then rejects its own program.
_AS_JUMPS = "--iree-preprocessing-pass-pipeline=builtin.module(util.func(convert-scf-to-cf))"
# IREE copies a widening operation, such as where(mask, 1, 0), into each dispatch that uses it, and passes the result
# between threads with no barrier. This computes each element in the thread that needs it.
_INLINE_PRODUCERS = (
    "--iree-hal-preprocess-executables-with=builtin.module(hal.executable.variant(builtin.module(func.func("
    "iree-codegen-gpu-generalize-named-ops,iree-codegen-rematerialize-parallel-ops))))"
)
_LEAST_CPUS = {
    "aarch64": ("generic", ()),
    "riscv64": ("generic-rv64", tuple("mafdc")),
    "x86_64": ("x86-64", ("sse4.1",)),  # Without it, rounding a float64 calls a library that IREE does not link.
}
"""The oldest CPU of each family, with the instruction sets that all of its code takes for granted."""
_DETECTABLE = """
sse3 ssse3 sse4.1 sse4.2 avx fma f16c avx2 avx512f avx512cd avx512vl avx512dq avx512bw avx512ifma avx512vbmi
avx512vpopcntdq avx512vnni avx512vbmi2 avx512bitalg avx512bf16 avx512fp16 amx-tile amx-int8 amx-bf16
lse fullfp16 fp16fml dotprod i8mm bf16 sve sve2 v zvfhmin zvfh zvl256b
"""
"""The instruction sets that IREE can look for. Any other could end the process on arrival, so none is used."""
_PTX = (60, 70, 75, 80, 86)
"""IREE knows only some compute capabilities. NVIDIA's driver compiles their PTX for any later GPU."""
_COMPUTE = {"fp64": "float64", "fp32": "float32", "fp16": "float16"}
_COMPUTE |= {"int64": "int64", "int32": "int32", "int16": "int16", "int8": "int8"}
_STORAGE = {"b64": "int32", "b32": "int32", "b16": "int16", "b8": "int8"}
_ANY_SUBGROUP = 64
"""Where subgroups exchange nothing, their size only guides that of the workgroups."""
_TRIAL = """func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
    %y = arith.mulf %x, %x : tensor<8xf32>
    return %y : tensor<8xf32>
}"""
_TRIAL_SECONDS = 60


def compile_module(workspace: Workspace, module: Any, machine: Machine) -> bytes:
    """IREE's code for a parsed module, which it edits."""
    from hal_mhlo.mlir import patches

    patches.narrow_scatter_indices(module)
    patches.store_gathered_tables(module)
    if machine.runs_shaders:
        patches.store_shared_results(module)
        _allow_repeated_indices(module)
    (workspace.path / "program.mlir").write_text(str(module))
    (main,) = patches.operations(module, "func.func")
    names = {each.operation.name for each in main.regions[0].blocks[0]}
    dialect = "stablehlo" if any(name.startswith("stablehlo.") for name in names) else "none"
    dialect = "tm_tensor" if patches.operations(module, "tm_tensor.scatter") else dialect
    compiler = _command(_machine_flags(machine))
    command = [*compiler, f"--iree-input-type={dialect}", *[_AS_JUMPS] * bool(names.intersection(_CONTROL))]
    if machine.runs_shaders or machine.kind == "cpu":
        edit, flags = (spirv.corrected, [_INLINE_PRODUCERS]) if machine.runs_shaders else (_with_subnormals, [])
        text = run_mlir_tool(workspace, "iree-compile", [*command, *flags, "--compile-to=executable-targets"])
        (workspace.path / "program.mlir").write_text(edit(text, machine))
        command = [*compiler, "--compile-from=executable-targets"]
    if machine.kind == "vulkan":
        command += _shader_dump_flags()
    run_mlir_tool(workspace, "iree-compile", [*command, "-o", "program.vmfb"])
    return (workspace.path / "program.vmfb").read_bytes()


@functools.lru_cache(maxsize=None)
def instruction_sets(target: Machine) -> list[str]:
    """The instruction sets that code for a target's CPU may use. Raises for an unknown CPU, which LLVM would ignore."""
    with Workspace(_TRIAL_SECONDS) as workspace:
        (workspace.path / "program.mlir").write_text(_TRIAL)
        family, _, cpu = target.architecture.partition(":")
        flags = _cpu_flags(family, cpu) if cpu else _machine_flags(target)
        try:
            text = workspace.run("iree-compile", [*_command(flags), "--compile-to=executable-targets"])
        except CompileError as error:
            if error.code != "compiler-failed":
                raise
            text = ""
    features = re.search(r'cpu_features = "(.*?)"', text)
    names = [name for name in re.findall(r"\+([^,]+)", features[1] if features else "") if "reserve" not in name]
    if not text or (cpu and not names and "generic" not in cpu):
        help = "use LLVM's name for a processor that IREE supports; `hal devices --targets` has examples"
        raise ConfigError(f"IREE has no target {target.name!r}", code="unknown-target", help=help, stage="config")
    return [name for name in names if name in _DETECTABLE.split()]


def _allow_repeated_indices(module: Any) -> None:
    """torch-mlir declares the indices of a write unique, and threads with the same index would then race."""
    from torch_mlir import ir

    from hal_mhlo.mlir import patches

    for scatter in patches.operations(module, "tm_tensor.scatter"):
        scatter.attributes["unique_indices"] = ir.BoolAttr.get(False, module.context)


def _with_subnormals(code: str, machine: Machine) -> str:
    """Start each function of CPU code by turning off flush-to-zero, which IREE's runtime always turns on."""
    family = machine.architecture.partition(":")[0] if machine.is_target else platform.machine()
    if family not in STOP_FLUSHING:
        return code
    assembly, constraints = STOP_FLUSHING[family]
    prologue = f"""%one_word = llvm.mlir.constant(1 : i64) : i64
        %spare_word = llvm.alloca %one_word x i64 : (i64) -> !llvm.ptr
        llvm.inline_asm has_side_effects {json.dumps(assembly)}, "{constraints}" %spare_word : (!llvm.ptr) -> ()
    """
    return re.sub(r"llvm\.func @\w*dispatch.* \{\n", lambda header: header[0] + prologue, code)


def _shader_dump_flags() -> list[str]:
    """If HAL_SHADER_DIR is set, each program's shaders are kept in a new folder there, to be validated."""
    if not (root := os.environ.get("HAL_SHADER_DIR")):
        return []
    os.makedirs(root, exist_ok=True)
    return [f"--iree-hal-dump-executable-binaries-to={os.path.abspath(tempfile.mkdtemp(dir=root))}"]


def _command(flags: Sequence[str]) -> list[str]:
    import iree.compiler.version

    tool = os.path.join(os.path.dirname(iree.compiler.version.__file__), "_mlir_libs", "iree-compile")
    return [tool, "program.mlir", "--iree-input-demote-f64-to-f32=false", *flags]


def _machine_flags(machine: Machine) -> list[str]:
    if machine.kind == "cuda":
        capability = int(machine.architecture.removeprefix("sm_"))
        known = max((each for each in _PTX if each <= capability), default=capability)
        return ["--iree-hal-target-device=cuda", f"--iree-cuda-target=sm_{known}"]
    if machine.kind == "rocm":
        return ["--iree-hal-target-device=hip", f"--iree-rocm-target={machine.architecture}"]
    if machine.kind == "metal":  # As source, since only a Mac has the tools for more.
        return ["--iree-hal-target-device=metal", "--iree-metal-compile-to-metallib=false"]
    if machine.kind == "vulkan":
        # A command buffer that is kept for later calls gives wrong results from its second run on.
        return [f"--iree-hal-target-device={_vulkan_device(machine)}", "--iree-hal-indirect-command-buffers=false"]
    if not machine.is_target:
        return _cpu_flags(None, "host")
    family, _, named = machine.architecture.partition(":")
    return _cpu_flags(family, _LEAST_CPUS[family][0], instruction_sets(machine) if named else ())


def _cpu_flags(family: str | None, cpu: str, features: Sequence[str] = ()) -> list[str]:
    """The flags for a CPU; with no family, for this machine's CPU."""
    flags = [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        "--iree-llvmcpu-stack-allocation-limit=1048576",  # Reductions in transformers need more than the default.
        f"--iree-llvmcpu-target-cpu={cpu}",
    ]
    if family:
        flags.append(f"--iree-llvmcpu-target-triple={family}-unknown-linux-gnu")
        flags += ["--iree-llvmcpu-target-abi=lp64d"] * (family == "riscv64")
        features = [*_LEAST_CPUS[family][1], *features]
    return flags + [f"--iree-llvmcpu-target-cpu-features=+{',+'.join(features)}"] * bool(features)


def _vulkan_device(machine: Machine) -> str:
    """The device's own features and limits. A vendor's target would assume those of other hardware."""
    limits = machine.workgroups
    compute, storage = (
        "|".join(name for name, dtype in table.items() if dtype not in machine.lacks) for table in (_COMPUTE, _STORAGE)
    )
    processor = (
        f"compute = {compute}, storage = {storage}, subgroup = {'shuffle|arithmetic' if limits.subgroup else 'none'},"
        f" subgroup_size_choices = [{limits.subgroup or _ANY_SUBGROUP}], max_workgroup_sizes = {_int32(limits.sizes)},"
        f" max_thread_count_per_workgroup = {limits.threads}, max_workgroup_memory_bytes = {limits.memory},"
        f" max_workgroup_counts = {_int32(limits.counts)}"
    )
    target = f'#iree_gpu.target<arch = "", features = "spirv:v{SPIRV_VERSION},cap:Shader", wgp = <{processor}>>'
    code = f'#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", {{iree_codegen.target_info = {target}}}>'
    return f'#hal.device.target<"vulkan", [{code}]>'


def _int32(values: tuple[int, ...]) -> list[int]:
    return [min(value, 2**31 - 1) for value in values]
