"""The options `poptorch` and `popart`: settings that go to the SDK as they are."""

from __future__ import annotations

import enum
import re
from typing import Any, Mapping

# hal must know these, to cut batches and to verify.
_HALS_OWN = {
    "deviceIterations": "device_iterations",
    "replicationFactor": "replication_factor",
    "inputReplicaGrouping": "replication_factor",
    "Training.gradientAccumulation": "gradient_accumulation_steps",
    "outputMode": "output_mode",
    "enableExecutableCaching": "executable_cache_dir",
    "cachePath": "executable_cache_dir",
    "enableEngineCaching": "executable_cache_dir",
    "_Popart.set": "popart",
    "useIpuModel": "device",
    "useOfflineIpuTarget": "device",
}
_TAKE_TEXT_AS_CODE = ("loadFromFile", "from_json")


def check_names(settings: Mapping[str, Any], are_methods: bool) -> None:
    """Raise `ValueError` for one that a config may not set."""
    for name in settings:
        if name in _HALS_OWN:
            raise ValueError(f"hal sets {name} itself, from {_HALS_OWN[name]}")
        if name in _TAKE_TEXT_AS_CODE:
            raise ValueError(f"{name} runs code, so give its settings here instead")
        if are_methods and not re.fullmatch(r"([A-Z][A-Za-z]*\.|_Popart\.)?[a-z][A-Za-z0-9]*", name):
            raise ValueError(f"{name!r:.100} is not the name of a method of poptorch.Options")


def as_json(name: str, value: Any) -> Any:
    """For an artifact. A member of one of PopTorch's enums is text, such as "SyncPattern.Full"."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if type(value).__module__ == "torch" and type(value).__name__ == "dtype":
        return str(value)
    if isinstance(value, (list, tuple)):
        return [as_json(name, item) for item in value]
    if isinstance(value, Mapping):
        return {key: as_json(name, item) for key, item in value.items()}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    raise ValueError(f"{name} is given a {type(value).__name__}")
