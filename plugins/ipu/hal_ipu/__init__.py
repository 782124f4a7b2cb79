"""The `ipu` backend: Graphcore IPUs through PopTorch, with mistakes caught before the long compile."""

from __future__ import annotations

import math
from typing import Any, Iterator, Mapping

from hal.plugin import Backend, Batching, Device, Executable, Finding, Request, Toolchain, hookimpl, installed
from hal_ipu import availability
from hal_ipu.config.graphcore import read_graphcore_config
from hal_ipu.config.options import IpuOptions
from hal_ipu.config.settings import settings_for
from hal_ipu.errors import IncompatibleIPUConfigError

__all__ = ["IncompatibleIPUConfigError", "IpuOptions"]


@hookimpl
def hal_backend() -> Backend:
    return Backend(
        name="ipu",
        description="Graphcore IPUs, through PopTorch",
        options=IpuOptions,
        precisions=("float32", "float16"),
        device_kinds=("ipu", "model", "offline", "emulator"),
        training=True,
        needs_model=True,
        timeout=math.inf,  # Poplar can take hours, and a limit could only discard its work afterwards.
    )


@hookimpl
def hal_devices() -> list[Device]:
    return availability.devices()


@hookimpl
def hal_read_config(source: str) -> dict[str, Any] | None:
    return read_graphcore_config(source)


@hookimpl
def hal_validate_config(request: Request) -> Iterator[Finding]:
    from hal_ipu.planning.validation import validate

    return validate(request)


@hookimpl
def hal_batching(request: Request) -> Batching | None:
    from hal_ipu.running.batches import batching_of

    return batching_of(settings_for(request.options, request.config.training))


@hookimpl
def hal_assert_available(request: Request) -> None:
    from hal_ipu.planning.validation import plan_of

    device = request.device.name if request.device else "ipu"
    if device != "emulator":
        availability.assert_available(device, lambda: plan_of(request).reserved_ipus, request.options.ipu_version)


@hookimpl
def hal_known_failures(request: Request) -> dict[str, str]:
    return {
        "op/integers/64_bits": "an IPU has 32-bit integers",
        "op/float64/*": "an IPU has no float64",
        "op/bfloat16/*": "an IPU has no bfloat16",
    }


@hookimpl
def hal_compile(request: Request) -> Executable:
    from hal_ipu.running.emulator import Emulator
    from hal_ipu.running.executor import PopTorchExecutable

    emulated = request.device is not None and request.device.name == "emulator"
    return Emulator(request) if emulated else PopTorchExecutable(request)


@hookimpl
def hal_toolchain(request: Request) -> Toolchain:
    device = request.device.name if request.device else "ipu"
    # What the offline target compiles is for the hardware.
    return Toolchain(installed("poptorch"), "ipu" if device == "offline" else device.partition(":")[0])


@hookimpl
def hal_load(request: Request, files: Mapping[str, bytes]) -> Executable:
    from hal_ipu.running.executor import PopTorchExecutable

    return PopTorchExecutable(request, files)
