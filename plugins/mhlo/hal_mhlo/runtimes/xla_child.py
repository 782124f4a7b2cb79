"""Run as a script: compiles StableHLO with XLA, where a crash or a hang cannot harm the caller.

The parent imports `open_device` from here, so that both make the same client.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any


def open_device(name: str) -> Any:
    """XLA's device for a name such as "cpu" or "cuda:0"."""
    if name == "cpu":
        from jaxlib import xla_client

        # A client of hal's own leaves the user's jax as it was. Synchronous, so that inputs are free on return.
        return xla_client.make_cpu_client(asynchronous=False).local_devices()[0]
    import jax

    platform, _, index = name.partition(":")
    return jax.local_devices(backend=platform)[int(index)]


def compile_options(device: Any) -> Any:
    """Options that place a program on `device`."""
    import numpy
    from jaxlib import xla_client

    options = xla_client.CompileOptions()
    options.device_assignment = xla_client.DeviceAssignment.create(numpy.array([[device.id]]))
    return options


def compile_text(device: Any, text: str) -> bytes:
    """A serialized executable."""
    from jaxlib import xla_client

    executable = device.client.compile_and_load(text, xla_client.DeviceList((device,)), compile_options(device))
    return bytes(device.client.serialize_executable(executable))


def main(name: str, *sources: str) -> None:
    """Compile each file into one with the suffix .xla."""
    device = open_device(name)
    for source in map(Path, sources):
        source.with_suffix(".xla").write_bytes(compile_text(device, source.read_text()))
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
