"""The rows of `hal devices`, and the machine that a request is for."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Iterator

from hal import UnavailableError
from hal.plugin import Device, Request
from hal_mhlo import availability
from hal_mhlo.devices import iree, pjrt
from hal_mhlo.devices.machine import HOST, Found, Machine, Probe
from hal_mhlo.devices.targets import target_machine

ABSENT = {
    "cuda": ("NVIDIA GPU", 'install NVIDIA\'s driver, and for XLA: pip install "jax[cuda13]"'),
    "rocm": ("AMD GPU with ROCm", "install ROCm, and for XLA its plugin for jax; or use the GPU as a vulkan device"),
    "tpu": ("TPU", 'on a TPU machine: pip install "jax[tpu]"'),
    "vulkan": ("device with Vulkan 1.3", "install the GPU's Vulkan driver, as with: apt install mesa-vulkan-drivers"),
    "metal": ("Metal device", "use a Mac, with iree-base-runtime installed"),
}
"""By kind of accelerator: what it is, and what to install."""


def devices() -> Iterator[Device]:
    """XLA's accelerators, the CPU, then IREE's GPUs, which are probed only if the caller reads that far."""
    if sys.version_info < (3, 11):
        raise UnavailableError(
            f"torch-mlir, jax and IREE need Python 3.11 or later, and this is {sys.version.split()[0]}",
            code="sdk-version",
            help="install hal on a newer Python",
        )
    availability.assert_any_runtime(HOST.runtimes)
    missing, accelerators = availability.import_error("torch-mlir"), pjrt.probe()
    names = {found.machine.name for found in accelerators.found}

    def row(found: Found) -> Device:
        device = Device(found.machine.name, description=found.description, memory=found.memory)
        if found.is_software:
            return replace(device, status="simulated", reason="it is software, on the CPU")
        return replace(device, status="run-only", reason=missing.message, help=missing.help) if missing else device

    yield from map(row, accelerators.found)
    if accelerators.fault:
        help = "see why with: python -c 'import jax; jax.devices()'; HAL_PROBE_TIMEOUT gives it more time"
        yield Device("accelerator", "unavailable", f"a plugin of jax does not start: {accelerators.fault}", help)
    yield row(Found(HOST, "this machine's CPU"))
    for kind, (noun, help) in ABSENT.items():
        gpus = _iree_probe(kind)
        yield from (row(found) for found in gpus.found if found.machine.name not in names)
        if not gpus.found and f"{kind}:0" not in names:
            fault = gpus.fault or (accelerators.fault if kind in ("cuda", "rocm", "tpu") else None)
            yield Device(kind, "unavailable", f"no {noun} was found" + (f": {fault}" if fault else ""), help)


def machine_of(request: Request) -> Machine:
    """The machine of a request's target or device. Of a device that is absent, only the name is known."""
    name = request.config.target or (request.device.name if request.device else request.config.device) or "cpu"
    if name == "cpu" or request.config.target:
        return target_machine(name) if request.config.target else HOST._replace(threads=request.threads)
    found, kind = found_as(name) if request.device else [], name.partition(":")[0]
    if not found:
        return Machine(name, kind, ("xla",) * (kind not in ("vulkan", "metal")) + ("iree",) * (kind in iree.DRIVERS))
    return found[-1].machine._replace(runtimes=tuple(each.machine.runtimes[0] for each in found))


def found_as(name: str) -> list[Found]:
    """A device as XLA sees it and as IREE does, for each that reaches it."""
    probes = pjrt.probe(), _iree_probe(name.partition(":")[0])
    return [found for probe in probes for found in probe.found if found.machine.name == name]


def _iree_probe(kind: str) -> Probe:
    return iree.probe(kind) if kind in iree.DRIVERS and not availability.import_error("iree") else Probe()
