"""What native code depends on, for `hal_toolchain` to report."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import platform
from importlib import metadata
from pathlib import Path

_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part")


def installed(*distributions: str) -> dict[str, str]:
    """The version of each of these distributions that is installed."""
    versions = {}
    for name in distributions:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


@functools.lru_cache(maxsize=None)
def host_cpu() -> str:
    """The system and the CPU, with a digest of its model and instruction sets."""
    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        facts = [line for line in lines if line.partition(":")[0].strip() in _CPU_FIELDS]
    except OSError:  # With no way to tell two CPUs apart, code is good for this machine alone.
        facts = [platform.processor(), platform.node()]
    return f"{platform.system()} {platform.machine()} {hashlib.sha256(repr(facts).encode()).hexdigest()[:12]}"
