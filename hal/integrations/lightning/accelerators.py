"""The `Trainer`'s `accelerator` and `devices`, as a device of hal's."""

from __future__ import annotations

from typing import Any, Mapping

from lightning.pytorch.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator, MPSAccelerator

from hal.config.schema import Config
from hal.errors import ConfigError
from hal.jobs.auto import AUTO
from hal.registry.loading import registry

_KINDS = {CPUAccelerator: ("cpu",), CUDAAccelerator: ("cuda",), MPSAccelerator: ("mps", "metal")}
"""What backends call the devices of each accelerator."""


def with_device_of_trainer(config: Config, accelerator: Accelerator, given: Mapping[str, Any]) -> Config:
    """The config with the device that the `Trainer`'s arguments ask for, if they ask for any. Raises on a conflict."""
    is_counted = given["devices"] != "auto"
    devices = accelerator.get_parallel_devices(accelerator.parse_devices(given["devices"])) if is_counted else []
    if len(devices) > 1 or given["num_nodes"] > 1:
        help = "remove devices and num_nodes; for many processes, wrap a compiled model in DistributedDataParallel"
        raise ConfigError(
            "the strategy uses one device, but the Trainer asks for more", code="not-supported", help=help
        )
    names_index = isinstance(given["devices"], (list, tuple)) or "," in str(given["devices"])
    if (given["accelerator"] == "auto" and not names_index) or config.backend == AUTO:
        return config
    backend = registry().find(config.backend).backend
    kinds = next((kinds for cls, kinds in _KINDS.items() if isinstance(accelerator, cls)), ())
    kind = next((kind for kind in kinds if kind in backend.device_kinds), None)
    own_kind, _, own_index = (config.device or "").partition(":")
    # The CPU is also the host of any device that PyTorch's own tensors cannot be on.
    if isinstance(accelerator, CPUAccelerator) and (kind is None or own_kind not in ("", "cuda")):
        return config
    if kind is None:
        message = (
            f"the Trainer asks for {type(accelerator).__name__}, but the {backend.name} backend has no such device"
        )
        raise ConfigError(message, code="not-supported", help="remove accelerator, and give the strategy device=")
    index = str(devices[0].index) if names_index else own_index
    asked = f"{kind}:{index}" if index else kind
    if own_kind not in ("", kind) or own_index not in ("", index):
        message = f"the Trainer asks for {asked}, but the strategy's device is {config.device}"
        raise ConfigError(message, code="invalid-value", help="name the device in only one of the two")
    return config.model_copy(update={"device": asked})
