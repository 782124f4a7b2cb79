"""Facts about this machine: how many CPUs the process may use, their kind, and the installed packages."""

from __future__ import annotations

import functools
import hashlib
import os
import platform
import re
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import Iterator

_PROCESS = Path("/proc/self")
_MODEL_FIELDS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part", "isa", "uarch", "cpu")
"""The fields of /proc/cpuinfo that name the CPU's model on x86, Arm, RISC-V and POWER."""
_INSTRUCTION_SETS = {
    "flags": r"pni|s?sse.*|avx.*|amx.*|apx.*|fma4?|f16c|xop|bmi[12]|abm|tbm|adx|popcnt|movbe|cx16|lahf_lm"
    r"|3dnowprefetch|v?aes|v?pclmulqdq|gfni|sha_ni",
    "Features": r"fp|fphp|asimd.*|sve.*|sme.*|e?bf16|i8mm|f8.*|fcma|frint|faminmax|jscvt|flagm2?|lut|atomics|lse128"
    r"|i?lrcpc.*|uscat|mops|cssc|hbc|crc32|aes|pmull|sha[0-9]+|sm[34]",
}
"""By field, x86's and then Arm's: the flags that compilers use. The rest change with the kernel and the microcode."""


def schedulable_cpus() -> int:
    """The CPUs on which this process's threads can be scheduled."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cpus() -> int:
    """The CPUs that this process can keep busy. A container sees all of its host's cores, whatever its quota."""
    return within_quota(schedulable_cpus())


def within_quota(threads: int) -> int:
    """At most so many threads. More than the quota allows would spend it early, and the kernel would pause them all."""
    return min(threads, _cpu_quota() or threads)


@functools.lru_cache(maxsize=None)
def _cpu_quota() -> int | None:
    """The tightest quota, in whole CPUs and at least one. None if there is no quota, or no cgroups."""
    quotas = []
    with suppress(OSError):
        quotas = [quota for folder in _cgroup_folders() if (quota := _quota_of(folder)) is not None]
    return max(1, min(quotas)) if quotas else None


def _cgroup_folders() -> Iterator[Path]:
    """The folders of this process's cgroups and of their ancestors, whose quotas bind it too."""
    groups = {}
    for line in _lines("cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _lines("mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        if (own := groups.get(filesystem.partition(" ")[0])) is None:
            continue
        # A container mounts only a subtree, `root`, of the hierarchy that names its cgroup.
        root, mount_point = mount.split(" ")[3:5]
        for each in (own, *own.parents):
            with suppress(ValueError):  # This ancestor lies above the subtree.
                yield Path(mount_point, each.relative_to(root))


def _lines(name: str) -> list[str]:
    return os.fsdecode((_PROCESS / name).read_bytes()).splitlines()


def _quota_of(folder: Path) -> int | None:
    """Version 2 of cgroups has the quota and its period in one file, and version 1 in two. "max" and -1 mean none."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError):
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            return int(quota) // int(period) if quota.isdigit() else None
    return None


def installed(*distributions: str) -> dict[str, str]:
    """The version of each of these distributions that is installed."""
    versions = {}
    for name in distributions:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


@functools.lru_cache(maxsize=None)
def host_cpu() -> str:
    """The system and the CPU, with a digest of the model and the instruction sets that compilers generate code for."""
    return f"{platform.system()} {platform.machine()} {hashlib.sha256(repr(_cpu_facts()).encode()).hexdigest()[:12]}"


def _cpu_facts() -> list[str]:
    if platform.system() == "Darwin":  # A Mac's chip, as in "Apple M2 Pro", fixes its instruction sets.
        return [subprocess.getoutput("/usr/sbin/sysctl -n machdep.cpu.brand_string")]
    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:  # With no way to tell two CPUs apart, code is good for this machine alone.
        return [platform.processor(), platform.node()]
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    facts = [fields.get(name, "") for name in _MODEL_FIELDS]
    for name, pattern in _INSTRUCTION_SETS.items():
        facts += sorted(flag for flag in fields.get(name, "").split() if re.fullmatch(pattern, flag))
    return facts
