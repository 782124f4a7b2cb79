"""Targets: other machines to compile for."""

from __future__ import annotations

import re

from hal import ConfigError
from hal.plugin import Target
from hal_mhlo.devices.machine import Machine

TARGETS = (
    Target("aarch64[:CPU]", "cpu", "64-bit Arm; CPU is LLVM's name, as in aarch64:cortex-a76"),
    Target("riscv64[:CPU]", "cpu", "64-bit RISC-V (RV64GC), as in riscv64:spacemit-x60"),
    Target("x86_64[:CPU]", "cpu", "x86-64; without a CPU such as x86_64:x86-64-v3, no AVX is used"),
    Target("cuda:sm_NN", "cuda", "NVIDIA GPUs of this compute capability or a later one, as in cuda:sm_80"),
    Target("rocm:gfxNNN", "rocm", "AMD GPUs of exactly this architecture, as in rocm:gfx942"),
    Target("vulkan", "vulkan", "Any GPU with Vulkan 1.3; no float64"),
    Target("metal", "metal", "Apple's GPUs; no float64"),
)
_CPU = r"(:[a-z0-9][a-z0-9._-]{0,39})?"
_SUFFIXES = {"cuda": r":sm_([6-9][0-9]|[1-9][0-9]{2})", "rocm": r":gfx[0-9a-f]{3,4}", "vulkan": "", "metal": ""}


def target_machine(name: str) -> Machine:
    """The core has already checked the part of the name before the colon."""
    family, _, detail = name.partition(":")
    target = next(each for each in TARGETS if each.family == family)
    if not re.fullmatch(family + _SUFFIXES.get(family, _CPU), name):
        help = f"write {target.name}: {target.description}"
        raise ConfigError(f"the mhlo backend has no target {name!r}", code="unknown-target", help=help, stage="config")
    if target.device in ("vulkan", "metal"):
        return Machine(name, family, ("iree",), lacks=frozenset({"float64"}), is_target=True)
    return Machine(name, target.device, ("iree", "xla"), name if target.device == "cpu" else detail, is_target=True)
