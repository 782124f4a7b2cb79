"""The hooks. A backend implements `hal_backend`, `hal_devices` and `hal_compile`; the rest are optional."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Iterable, Mapping

import pluggy

if TYPE_CHECKING:
    from hal.contract.executable import Executable
    from hal.contract.records import Backend, Batching, Device, Finding, Target, Toolchain
    from hal.contract.request import Request

CONTRACT_VERSION = 1
REQUIRED_HOOKS = ("hal_backend", "hal_devices", "hal_compile")

hookspec = pluggy.HookspecMarker("hal")
hookimpl = pluggy.HookimplMarker("hal")


@hookspec(firstresult=True)
def hal_backend() -> Backend | None:
    """Describe the backend. Import no SDK here: every hal command calls this."""


@hookspec(firstresult=True)
def hal_devices() -> Iterable[Device] | None:
    """List the devices, best first, and claim none. Raise `UnavailableError` if there are none.

    To choose one, the core reads no further than it must, so a generator may put off its slow probes.
    """


@hookspec(firstresult=True)
def hal_targets() -> Iterable[Target] | None:
    """List the kinds of machine for `Config.target`. The backend must be able to save and load its code."""


@hookspec(firstresult=True)
def hal_read_config(source: str) -> Mapping[str, Any] | None:
    """Return `Config` fields if `source` names a config in the vendor's own format, or else None."""


@hookspec
def hal_validate_config(request: Request) -> Iterable[Finding] | None:
    """Yield every error and warning about this config and model, and any table worth showing.

    This must work without the SDK. It runs before any input is known, with `request.inputs` as None,
    or with the examples; then again for each new input signature.
    """


@hookspec(firstresult=True)
def hal_batching(request: Request) -> Batching | None:
    """Say how the device splits a batch, if it does, so that eager references are run the same way."""


@hookspec
def hal_assert_available(request: Request) -> None:
    """Raise `UnavailableError`, with reason and remedy, unless this request can run here."""


@hookspec(firstresult=True)
def hal_routes(request: Request) -> Iterable[str] | None:
    """Name the ways to compile, best first. Each is tried as `request.route` until one verifies."""


@hookspec(firstresult=True)
def hal_decompositions() -> Mapping[Any, Callable[..., Any] | None] | None:
    """Changes to the Core ATen of `request.graph()`: for an operator, a decomposition, or None to keep it whole."""


@hookspec
def hal_dry_run(request: Request) -> None:
    """For `hal.check`: raise what `hal_compile` would, as far as that is known without slow work."""


@hookspec(firstresult=True)
def hal_known_failures(request: Request) -> Mapping[str, str] | None:
    """Conformance cases that fail with this config and device: wildcard patterns of names, each with why."""


@hookspec(firstresult=True)
def hal_compile(request: Request) -> Executable | None:
    """Compile `request.module` for the shapes and dtypes of `request.inputs`."""


@hookspec
def hal_anticipate(request: Request) -> Callable[[], None] | None:
    """Start on a request that is likely to be compiled next, with this very `graph()` and route.

    Return a function that drops what is left of that work. It is called whether or not the request comes.
    """


@hookspec(firstresult=True)
def hal_toolchain(request: Request) -> Toolchain | None:
    """Name the tools and the hardware that compiled code depends on. Saved code is loaded only where they are equal."""


@hookspec(firstresult=True)
def hal_load(request: Request, files: Mapping[str, bytes]) -> Executable | None:
    """Restore an executable from what its `save` gave, with the weights of `request.module`."""
