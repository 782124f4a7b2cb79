"""What is installed, and which devices it can reach."""

from __future__ import annotations

import functools
import json
import sys
from importlib import import_module, metadata
from typing import Sequence

from hal import HalError, UnavailableError
from hal.plugin import Device, Workspace, summarize

# For each part: the module, a name that a real install has, and the distribution.
_PARTS = {
    "torch-mlir": [("torch_mlir.ir", "Context", "torch-mlir")],
    "xla": [("jax", "enable_x64", "jax")],
    "iree": [
        ("iree.compiler.version", "VERSION", "iree-base-compiler"),
        ("iree.runtime", "VmContext", "iree-base-runtime"),
    ],
}
_PROBE_SECONDS = 15
_LIST_ACCELERATORS = """
import jax, json
names = [(d.client.platform_version.split()[-2:], d) for d in jax.local_devices() if d.platform != "cpu"]
print(json.dumps([["rocm" if "rocm" in v else d.platform.replace("gpu", "cuda"), d.device_kind] for v, d in names]))
"""


def devices() -> list[Device]:
    """Accelerators that jax has a plugin for, then the CPU."""
    if sys.version_info < (3, 11):
        raise UnavailableError(
            f"torch-mlir, jax and IREE need Python 3.11 or later, and this is {sys.version.split()[0]}",
            code="sdk-version",
            help="install hal on a newer Python",
        )
    require("torch-mlir")
    assert_any_runtime(["xla", "iree"])
    return [*_accelerators(), Device("cpu", description="this machine's CPU")]


def assert_any_runtime(runtimes: Sequence[str]) -> None:
    """Raise the first runtime's trouble, unless one of them works."""
    failures = []
    for runtime in runtimes:
        try:
            return require(runtime)
        except UnavailableError as error:
            failures.append(error)
    raise failures[0]


def require(part: str) -> None:
    """Raise unless the part imports, telling a missing package from a broken one."""
    for module, attribute, distribution in _PARTS[part]:
        try:
            getattr(import_module(module), attribute)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
                raise UnavailableError(
                    f"{distribution} is not installed", code="sdk-missing", help=f"pip install {distribution}"
                ) from error
            raise UnavailableError(
                f"{distribution} is installed, but does not import: {summarize(error)}",
                code="sdk-broken",
                help=f"pip install --force-reinstall {distribution}",
            ) from error


@functools.lru_cache(maxsize=None)
def _accelerators() -> tuple[Device, ...]:
    """Asked in a child process, because jax claims a device's memory when it first looks at it."""
    if not metadata.entry_points(group="jax_plugins") and not any(metadata.distributions(name="libtpu")):
        return ()
    try:
        with Workspace(_PROBE_SECONDS) as workspace:
            command = [sys.executable, "-c", _LIST_ACCELERATORS]
            printed = workspace.run("jax", command, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    except HalError as error:
        reason = f"jax's accelerator plugin does not start: {error.message}"
        return (
            Device(
                "accelerator",
                "unavailable",
                reason,
                help="see why with: python -c 'import jax; jax.devices()'",
            ),
        )
    found = json.loads(printed.splitlines()[-1])
    return tuple(Device(f"{kind}:{index}", description=model) for index, (kind, model) in enumerate(found))
