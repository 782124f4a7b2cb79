"""One call takes a PyTorch model to an accelerator: the same answers, or exactly why not."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hal.errors import (
    ArtifactError,
    BackendNotFoundError,
    CompileError,
    CompilerCrashError,
    CompileTimeoutError,
    ConfigError,
    ExecutionError,
    HalError,
    HalWarning,
    IncompatibleConfigError,
    InputError,
    ModelLoadError,
    PluginError,
    UnavailableError,
    UnsupportedOperatorError,
    VerificationError,
)
from hal.pickles import add_old_modules

if TYPE_CHECKING:
    from hal.api.checking import CheckReport, check
    from hal.api.compiling import compile, load
    from hal.api.configuring import read_config
    from hal.api.engine import Engine, TokenStream
    from hal.api.module import CompiledModel
    from hal.config.schema import Config
    from hal.contract.records import Device
    from hal.integrations.dynamo import dynamo_backend
    from hal.registry.discovery import devices, targets
    from hal.report import Report

__version__ = "0.2.0"

__all__ = [
    "ArtifactError",
    "BackendNotFoundError",
    "CheckReport",
    "CompileError",
    "CompileTimeoutError",
    "CompiledModel",
    "CompilerCrashError",
    "Config",
    "ConfigError",
    "Device",
    "Engine",
    "ExecutionError",
    "HalError",
    "HalWarning",
    "IncompatibleConfigError",
    "InputError",
    "ModelLoadError",
    "PluginError",
    "Report",
    "TokenStream",
    "UnavailableError",
    "UnsupportedOperatorError",
    "VerificationError",
    "check",
    "compile",
    "devices",
    "dynamo_backend",
    "load",
    "read_config",
    "targets",
]

# Imported on first use, so that `import hal` loads neither torch nor any plugin.
_LAZY = {
    "CheckReport": "hal.api.checking",
    "CompiledModel": "hal.api.module",
    "Config": "hal.config.schema",
    "Device": "hal.contract.records",
    "Engine": "hal.api.engine",
    "Report": "hal.report",
    "TokenStream": "hal.api.engine",
    "check": "hal.api.checking",
    "compile": "hal.api.compiling",
    "devices": "hal.registry.discovery",
    "dynamo_backend": "hal.integrations.dynamo",
    "load": "hal.api.compiling",
    "read_config": "hal.api.configuring",
    "targets": "hal.registry.discovery",
}

add_old_modules()


def __getattr__(name: str) -> Any:
    if name == "lightning":
        return import_module("hal.lightning")
    if name not in _LAZY:
        raise AttributeError(f"module 'hal' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
