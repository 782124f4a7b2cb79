import os
import sys

import pytest

import hal
from support.ipu import chain


def statuses():
    return {device.name: device.status for device in hal.devices() if device.backend == "ipu"}


def unavailable(**options):
    with pytest.raises(hal.UnavailableError) as caught:
        hal.compile(chain(4), backend="ipu", options=options)
    return caught.value


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    sys.modules.pop("gcipuinfo", None)


def test_without_the_sdk_only_the_emulator_is_there_and_is_never_the_default(no_sdk):
    assert statuses() == {
        "ipu": "unavailable",
        "model": "unavailable",
        "offline": "unavailable",
        "emulator": "simulated",
    }
    error = unavailable()
    assert (error.code, "wheel" in error.help) == ("sdk-missing", True)


@pytest.mark.parametrize(
    ("source", "code", "remedy"),
    [
        ("assert False, 'This version of PopTorch only works with torch==2.0.1'", "sdk-version", "2.0.1"),
        ("raise ImportError('Unable to import PopTorch') from OSError('libpoplar.so')", "sdk-not-enabled", "enable"),
        ("import pkg_resources_that_is_gone", "sdk-broken", "reinstall"),
        ("import os; os.abort()", "sdk-broken", "reinstall"),
    ],
)
def test_sdk_that_does_not_import(double_on_path, install, source, code, remedy):
    install("poptorch", source)
    error = unavailable()
    assert (error.code, remedy in error.help) == (code, True)


def test_no_ipu_and_too_few(machine, monkeypatch):
    error = unavailable(layers_per_ipu=[2, 2], replication_factor=8)
    assert (error.code, error.message) == ("too-few-devices", "the config needs 16 IPUs, but this machine has 8")
    monkeypatch.setenv("FAKE_IPUS", "0")
    assert unavailable().code == "no-device"
    assert statuses() == {
        "ipu": "unavailable",
        "model": "simulated",
        "offline": "compile-only",
        "emulator": "simulated",
    }


def test_all_busy(machine, install):
    install("gcipuinfo", "class gcipuinfo:\n    def getDevices(self): return [{'user process id': '1'}] * 8")
    error = unavailable()
    assert (error.code, error.message, statuses()["ipu"]) == ("device-busy", "all 8 IPUs are busy", "busy")


def test_this_processs_ipus_are_free_only_if_hal_holds_them(machine, install):
    users = "[{'user process id': str(os.getpid())}] * (held := sum(attached.values())) + [{}] * (8 - held)"
    source = f"class gcipuinfo:\n    def getDevices(self): return {users}"
    install("gcipuinfo", f"import os\nfrom ipu_machine import attached\n{source}")
    machine.attached["an executor of the caller's own"] = 6
    with hal.compile(chain(4), backend="ipu", inputs="float32[1,4]", options={"layers_per_ipu": [2, 2]}):
        assert hal.check(chain(4), backend="ipu", options={"layers_per_ipu": [2, 2]}).available
        assert unavailable(layers_per_ipu=[1] * 4).message == "6 of 8 IPUs are busy, and 4 are needed"


def test_probing_leaves_the_process_unchanged(double_on_path):
    hook = sys.excepthook
    (row,) = [device for device in hal.devices() if (device.backend, device.name) == ("ipu", "ipu")]
    assert (row.status, row.description) == ("ready", "8 x Mk2; PopTorch 3.4.0-double")
    assert ("poptorch" in sys.modules, "RDMAV_FORK_SAFE" in os.environ, sys.excepthook) == (False, False, hook)
