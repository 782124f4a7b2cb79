"""The `ipu` backend: Graphcore IPUs through PopTorch, with mistakes caught before the long compile."""

from __future__ import annotations

import functools
import math
from typing import Any, Iterator, Mapping

import hal
from hal.plugin import Backend, Batching, Device, Executable, Finding, Request, Toolchain, hookimpl, installed
from hal_ipu import availability
from hal_ipu.config.graphcore import read_graphcore_config
from hal_ipu.config.options import IpuOptions
from hal_ipu.config.settings import device_of, settings_for, settings_of, under_poprun
from hal_ipu.errors import IncompatibleIPUConfigError

__all__ = ["IncompatibleIPUConfigError", "IpuOptions", "loader_options"]


def loader_options(config: Any = None, **overrides: Any) -> Any:
    """The options for a `poptorch.DataLoader` whose batches suit this config. It takes one as `hal.compile` does."""
    from hal_ipu.sdk.options import batching_options

    resolved = hal.read_config(config, **{**overrides, "backend": "ipu"})
    settings = under_poprun(settings_for(IpuOptions(**resolved.options), resolved.training))
    return batching_options(availability.import_poptorch(), settings)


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
        switches_slowly=True,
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
    from hal_ipu.rehearsing.batches import explain_factor, join
    from hal_ipu.running.updates import update

    settings = settings_of(request)
    return Batching(
        settings.batch_factor,
        functools.partial(join, settings),
        explain_factor(settings),
        settings.iterations,
        functools.partial(update, max_grad_norm=request.options.max_grad_norm),
        settings.launch.processes if settings.launch else 1,
    )


@hookimpl
def hal_assert_available(request: Request) -> None:
    from hal_ipu.planning.planner import make_plan

    settings = settings_of(request)

    def needed() -> int:  # poprun has found the IPUs already.
        return 0 if settings.launch else make_plan(request.model, settings, request.training, None).reserved_ipus

    if device_of(request) != "emulator":
        availability.assert_available(device_of(request), needed, request.options.ipu_version)


@hookimpl
def hal_known_failures(request: Request) -> dict[str, str]:
    return {
        "op/integers/64_bits": "an IPU has 32-bit integers",
        "op/empty": "PopTorch takes no tensor without elements",
        "op/float64/*": "an IPU has no float64",
        "op/bfloat16/*": "an IPU has no bfloat16",
    }


@hookimpl
def hal_compile(request: Request) -> Executable:
    from hal_ipu.running.emulator import Emulator
    from hal_ipu.sdk.executable import PopTorchExecutable

    return Emulator(request) if device_of(request) == "emulator" else PopTorchExecutable(request)


@hookimpl
def hal_toolchain(request: Request) -> Toolchain:
    device = device_of(request)
    # What the offline target compiles is for the hardware.
    return Toolchain(installed("poptorch"), "ipu" if device == "offline" else device.partition(":")[0])


@hookimpl
def hal_load(request: Request, files: Mapping[str, bytes]) -> Executable:
    from hal_ipu.sdk.executable import PopTorchExecutable

    return PopTorchExecutable(request, files)
