"""Whether the packages that the backend needs are installed, and import."""

from __future__ import annotations

import os
import re
from importlib import import_module
from typing import Sequence

from hal import UnavailableError
from hal.plugin import summarize

# For each part: the module, a name that a real install has, and the distribution.
_PARTS = {
    "torch-mlir": ("torch_mlir.ir", "Context", "torch-mlir"),
    "xla": ("jax", "enable_x64", "jax"),
    "kernels": ("llvmlite.binding", "JITLibraryBuilder", "llvmlite"),
    "iree": ("iree.runtime", "VmContext", "iree-base-runtime"),
    "iree-compiler": ("iree.compiler.version", "VERSION", "iree-base-compiler"),
}
_COMPILERS = {"xla": "kernels", "iree": "iree-compiler"}
"""The other part that each runtime needs in order to compile."""
_OLDEST_TORCH = "2.7"
JAX_VERSIONS = ("0.10.2", "0.12")
"""The first that works, and the first that is not known to. hal's kernels read XLA's FFI structures at fixed offsets,
and its calls use private names of jax and jaxlib."""


def assert_any_runtime(runtimes: Sequence[str], compiling: bool = False) -> None:
    """Raise the first runtime's error, unless one of them imports."""
    if compiling:
        require("torch-mlir")
    failures = []
    for runtime in runtimes:
        failure = import_error(runtime) or (import_error(_COMPILERS[runtime]) if compiling else None)
        if failure is None:
            return
        failures.append(failure)
    raise failures[0]


def require(part: str) -> None:
    """Raise unless the part imports."""
    if error := import_error(part):
        raise error


def import_error(part: str) -> UnavailableError | None:
    """Why the part cannot be used, telling a missing package from a broken one."""
    if part == "torch-mlir" and (unsupported := _why_nothing_compiles()):
        return unsupported
    module, attribute, distribution = _PARTS[part]
    try:
        getattr(import_module(module), attribute)
    except Exception as cause:
        if isinstance(cause, ModuleNotFoundError) and f"{module}.".startswith(f"{cause.name}."):
            message, code, help = "is not installed", "sdk-missing", "pip install"
        else:
            message = f"is installed, but does not import: {summarize(cause)}"
            code, help = "sdk-broken", "pip install --force-reinstall"
        error = UnavailableError(f"{distribution} {message}", code=code, help=f"{help} {distribution}")
        error.__cause__ = cause
        return error
    return _why_jax_is_unsupported() if part == "xla" else None


def _why_jax_is_unsupported() -> UnavailableError | None:
    oldest, too_new = JAX_VERSIONS
    for name in ("jax", "jaxlib"):
        version = import_module(name).__version__
        if not _release(oldest) <= _release(version) < _release(too_new):
            return UnavailableError(
                f"mhlo runs XLA with {name} from {oldest} and before {too_new}, and this is {name} {version}",
                code="sdk-version",
                help=f'pip install "jax>={oldest},<{too_new}"',
            )
    return None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", version)[:3]]


def _why_nothing_compiles() -> UnavailableError | None:
    """The error for a system or a torch that cannot compile. An artifact's native code still runs there."""
    import torch

    if not hasattr(os, "killpg"):
        message = "mhlo compiles only on a POSIX system, since its compilers run in process groups"
        return UnavailableError(message, code="sdk-version", help='compile on Linux or in WSL, or use backend="torch"')
    if torch.__version__ < _OLDEST_TORCH:
        message = f"mhlo needs torch {_OLDEST_TORCH} or later to compile, not {torch.__version__}"
        return UnavailableError(message, code="sdk-version", help='upgrade torch, or use backend="torch"')
    return None
