"""What hal reads of the machine: the CPU's identity, and a container's quota."""

import platform
import subprocess
from pathlib import Path

import pytest

from hal import host

X86 = "vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 85\nmicrocode\t: 0x1\nflags\t\t: fpu sse2 avx2 fma hle\n"
ARM = "Features\t: fp asimd evtstrm asimddp sve\nCPU implementer\t: 0x41\nCPU part\t: 0xd40\n"
RISCV = "isa\t\t: rv64imafdcv\nmmu\t\t: sv39\nuarch\t\t: spacemit,x60\n"


def identity(monkeypatch, cpuinfo):
    with monkeypatch.context() as patch:
        patch.setattr(platform, "system", lambda: "Linux")
        patch.setattr(Path, "read_text", lambda path: cpuinfo)
        return host.host_cpu.__wrapped__()


@pytest.mark.parametrize(
    ("cpuinfo", "old", "new", "matters"),
    [
        (X86, " hle", " md_clear flush_l1d arch_capabilities user_shstk smep sme", False),
        (X86, "avx2 fma", "fma avx2", False),
        (X86, "0x1", "0x2", False),
        (X86, " avx2", "", True),
        (X86, " fma", " fma avx512_vnni", True),
        (X86, "85", "106", True),
        (ARM, "evtstrm", "cpuid ssbs paca bti", False),
        (ARM, " sve", "", True),
        (ARM, "0xd40", "0xd0c", True),
        (RISCV, "sv39", "sv48", False),
        (RISCV, "dcv", "dc", True),
    ],
)
def test_the_cpu_is_named_by_what_code_depends_on(cpuinfo, old, new, matters, monkeypatch):
    assert (identity(monkeypatch, cpuinfo) != identity(monkeypatch, cpuinfo.replace(old, new))) == matters


def test_a_mac_is_named_by_its_chip_and_not_by_its_host_name(monkeypatch):
    def mac(name, chip):
        monkeypatch.setattr(platform, "node", lambda: name)
        monkeypatch.setattr(subprocess, "getoutput", lambda command: chip)
        return host.host_cpu.__wrapped__()

    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert mac("home", "Apple M2") == mac("office", "Apple M2") != mac("office", "Apple M4")


V2, V1 = "cgroup2 cgroup2 rw", "cgroup cgroup rw,cpu,cpuacct"


def v1_files(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("cgroup", "root", "filesystem", "files", "quota"),
    [
        ("0::/", "/", V2, {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", "/", V2, {"cpu.max": "max 100000\n"}, None),
        ("0::/", "/", V2, {"cpu.max": "50000 100000\n"}, 1),
        ("0::/pod/app", "/", V2, {"pod/cpu.max": "175000 50000\n", "pod/app/cpu.max": "max 100000\n"}, 3),
        ("0::/pod/app", "/", V2, {"pod/cpu.max": "800000 100000\n", "pod/app/cpu.max": "400000 100000\n"}, 4),
        ("0::/pod/app", "/", V2, {"other/cpu.max": "100000 100000\n"}, None),
        ("3:cpuset:/x\n2:cpu,cpuacct:/docker/1f\n0::/", "/docker/1f", V1, v1_files(".", 300000), 3),
        ("2:cpu,cpuacct:/job/a:b", "/", V1, {**v1_files("job", 200000), **v1_files("job/a:b", -1)}, 2),
        ("2:cpu,cpuacct:/", "/", V1, v1_files(".", -1), None),
    ],
)
def test_the_quota_is_the_tightest_of_a_cgroup_and_its_ancestors(
    cgroup, root, filesystem, files, quota, tmp_path, monkeypatch
):
    mounts = f"20 1 0:1 / / rw - ext4 /dev/vda rw\n30 20 0:2 {root} {tmp_path} rw shared:9 - {filesystem}\n"
    for name, text in {**files, "self/cgroup": cgroup, "self/mountinfo": mounts}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "_PROCESS", tmp_path / "self")
    assert host._cpu_quota.__wrapped__() == quota


def test_a_system_without_cgroups_has_no_quota(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_PROCESS", tmp_path)
    assert host._cpu_quota.__wrapped__() is None
