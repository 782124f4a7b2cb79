"""The `mhlo` backend: torch-mlir's StableHLO and linalg lowerings, run by XLA or IREE."""

from __future__ import annotations

import os
from typing import Any, Callable, Iterator, Mapping

from hal import ConfigError
from hal.plugin import Backend, Device, Executable, Finding, Request, Toolchain, hookimpl, host_cpu, installed
from hal_mhlo import availability
from hal_mhlo.options import ROUTES, MhloOptions, device_of, routes_for

__all__ = ["MhloOptions"]


@hookimpl
def hal_backend() -> Backend:
    return Backend(
        name="mhlo",
        description="torch-mlir to StableHLO or linalg, run by XLA or IREE",
        aliases=("stablehlo",),
        options=MhloOptions,
        precisions=("float32", "bfloat16", "float16"),
        mixed_precisions=("bfloat16",),
        device_kinds=("cpu", "cuda", "rocm", "tpu"),
        ir_stages=("torch", "stablehlo", "mhlo", "linalg"),
        fallback=True,
        thread_safe=True,
    )


@hookimpl
def hal_devices() -> list[Device]:
    return availability.devices()


@hookimpl
def hal_validate_config(request: Request) -> Iterator[Finding]:
    options, device = request.options, request.config.device
    if (options.lowering, options.runtime) == ("linalg", "xla"):
        yield ConfigError(
            'lowering="linalg" cannot run on runtime="xla", which reads only StableHLO',
            code="invalid-value",
            help='use runtime="iree", or lowering="stablehlo"',
        )
    elif device is not None and not routes_for(options, device):
        yield ConfigError(
            f'runtime="iree" runs on the CPU only, not on {device}',
            code="invalid-value",
            help='use device="cpu", or runtime="xla"',
        )


@hookimpl
def hal_assert_available(request: Request) -> None:
    device = device_of(request)
    if not routes_for(request.options, device):
        raise ConfigError(
            f'runtime="iree" runs on the CPU only, and the default device here is {device}',
            code="invalid-value",
            help='add device="cpu"',
        )
    availability.assert_any_runtime([ROUTES[name].runtime for name in routes_for(request.options, device)])


@hookimpl
def hal_routes(request: Request) -> list[str]:
    return routes_for(request.options, device_of(request))


@hookimpl
def hal_decompositions() -> dict[Any, None]:
    from hal_mhlo.lowering.interpreter import kept_whole

    return dict.fromkeys(kept_whole())


@hookimpl
def hal_dry_run(request: Request) -> None:
    from hal_mhlo.lowering.interpreter import lower_request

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
    versions = installed("torch-mlir", "jaxlib", "iree-base-compiler", "iree-base-runtime")
    flags = {"XLA_FLAGS": os.environ["XLA_FLAGS"]} if os.environ.get("XLA_FLAGS") else {}
    accelerator = request.device.description if request.device and request.device.name != "cpu" else None
    return Toolchain({**versions, **flags}, accelerator or host_cpu())


@hookimpl
def hal_load(request: Request, files: Mapping[str, bytes]) -> Executable:
    from hal_mhlo.compiling import load_request

    return load_request(request, files)
