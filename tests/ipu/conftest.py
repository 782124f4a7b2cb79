import importlib
import importlib.util
import os
import sys
from pathlib import Path

import pytest

from hal_ipu.availability import import_poptorch

REAL_SDK = importlib.util.find_spec("poptorch") is not None
DOUBLE = Path(__file__).with_name("double")


@pytest.fixture
def double_on_path(monkeypatch):
    """The stand-in for PopTorch, not yet imported, on a machine with eight IPUs."""
    monkeypatch.syspath_prepend(DOUBLE)
    monkeypatch.setenv("FAKE_IPUS", "8")
    monkeypatch.delenv("RDMAV_FORK_SAFE", raising=False)
    real = _forget("poptorch")
    yield
    _forget("poptorch")
    sys.modules.update(real)
    os.environ.pop("RDMAV_FORK_SAFE", None)


@pytest.fixture
def machine(double_on_path):
    """What lies beneath the stand-in, for a test to look at."""
    import_poptorch()
    machine = importlib.import_module("ipu_machine")
    machine.reset()
    return machine


@pytest.fixture(params=["double", *[pytest.param("sdk", marks=pytest.mark.sdk)] * REAL_SDK])
def poptorch(request):
    """The stand-in; and the real SDK too, where it is installed."""
    if request.param == "double":
        request.getfixturevalue("machine")
    return import_poptorch()


@pytest.fixture(params=["ipu", "emulator"])
def device(request, poptorch):
    """For a rule that shows in results."""
    return request.param


@pytest.fixture
def poprun(machine, monkeypatch):
    monkeypatch.syspath_prepend(DOUBLE / "poprun")
    yield
    _forget("popdist")


@pytest.fixture
def no_sdk(monkeypatch):
    monkeypatch.setitem(sys.modules, "poptorch", None)


def _forget(package):
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}
