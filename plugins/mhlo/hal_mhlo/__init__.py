"""The `mhlo` backend: torch-mlir's StableHLO and linalg lowerings, run by XLA or IREE."""

from __future__ import annotations

import os
from typing import Any, Callable, Iterator, Mapping, Sequence

from hal import ConfigError
from hal.plugin import Backend, Device, Executable, Finding, Request, Target, Toolchain, hookimpl, host_cpu, installed
from hal_mhlo import availability
from hal_mhlo.devices import listing
from hal_mhlo.devices.targets import TARGETS
from hal_mhlo.options import MhloOptions, route_named, routes_for

__all__ = ["MhloOptions"]


@hookimpl
def hal_backend() -> Backend:
    return Backend(
        name="mhlo",
        description="torch-mlir to StableHLO or linalg, run by XLA or IREE",
        aliases=("stablehlo",),
        options=MhloOptions,
        precisions=("float32", "tf32", "bfloat16", "float16"),
        mixed_precisions=("bfloat16",),
        device_kinds=("cpu", *listing.ABSENT),
        ir_stages=("torch", "stablehlo", "mhlo", "linalg", "xla"),
        fallback=True,
        thread_safe=True,
        own_threads=True,
        resident_buffers=True,
        in_place_cache=True,
    )


@hookimpl
def hal_devices() -> Iterator[Device]:
    return listing.devices()


@hookimpl
def hal_targets() -> Sequence[Target]:
    return TARGETS


@hookimpl
def hal_validate_config(request: Request) -> Iterator[Finding]:
    options, machine = request.options, listing.machine_of(request)
    if (options.lowering, options.runtime) == ("linalg", "xla"):
        yield ConfigError(
            'lowering="linalg" cannot run on runtime="xla", which reads only StableHLO',
            code="invalid-value",
            help='use runtime="iree", or lowering="stablehlo"',
        )
    elif not routes_for(request):
        yield ConfigError(
            f"{machine.name} is reached by {machine.runtimes[0]} alone, which the options rule out",
            code="invalid-value",
            help='remove the options runtime and lowering, or use device="cpu"',
        )


@hookimpl
def hal_assert_available(request: Request) -> None:
    if request.device and request.device.status == "unavailable":  # Its row says why.
        return
    runtimes, machine = [route_named(name).runtime for name in routes_for(request)], listing.machine_of(request)
    availability.assert_any_runtime(runtimes or machine.runtimes, compiling=True)
    if machine.is_target and not availability.import_error("iree-compiler") and "iree" in runtimes:
        from hal_mhlo.runtimes.iree_compiler import instruction_sets

        instruction_sets(machine)


@hookimpl
def hal_routes(request: Request) -> list[str]:
    return routes_for(request)


@hookimpl
def hal_decompositions() -> dict[Any, None]:
    from hal_mhlo.frontend.pipeline import kept_whole

    return dict.fromkeys(kept_whole())


@hookimpl
def hal_known_failures(request: Request) -> dict[str, str]:
    if listing.machine_of(request).kind in ("cpu", "cuda", "rocm"):
        return {}
    return {"large/subnormals": "the device flushes subnormal numbers to zero"}


@hookimpl
def hal_dry_run(request: Request) -> None:
    from hal_mhlo.frontend.pipeline import lower_request

    lower_request(request)


@hookimpl
def hal_compile(request: Request) -> Executable:
    from hal_mhlo.compiling import compile_request

    return compile_request(request)


@hookimpl
def hal_anticipate(request: Request) -> Callable[[], None]:
    from hal_mhlo.compiling import begin_request

    return begin_request(request)


@hookimpl
def hal_toolchain(request: Request) -> Toolchain:
    import torch

    versions = installed("torch-mlir", "jaxlib", "iree-base-compiler", "iree-base-runtime")
    flags = {"XLA_FLAGS": os.environ["XLA_FLAGS"]} if os.environ.get("XLA_FLAGS") else {}
    machine = listing.machine_of(request)
    if machine.is_target:
        return Toolchain(installed("torch-mlir", "iree-base-compiler", "iree-base-runtime"), machine.name)
    if machine.kind == "cpu":
        return Toolchain({**versions, **flags}, host_cpu())
    found = listing.found_as(machine.name)
    drivers = {f"the driver for {each.machine.runtimes[0]}": each.driver for each in found}
    if machine.kind in ("cuda", "rocm") and torch.are_deterministic_algorithms_enabled():
        flags["deterministic algorithms"] = "on"
    return Toolchain({**versions, **flags, **drivers}, " ".join([machine.kind, *(f.description for f in found[:1])]))


@hookimpl
def hal_load(request: Request, files: Mapping[str, bytes]) -> Executable:
    from hal_mhlo.compiling import load_request
    from hal_mhlo.runtimes.cores import refuse_code_for_fewer_cores

    refuse_code_for_fewer_cores(request, files)
    return load_request(request, files)
