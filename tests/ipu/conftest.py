import importlib.util
import os
import sys
from pathlib import Path

import pytest

from hal_ipu.availability import import_poptorch

REAL_SDK = importlib.util.find_spec("poptorch") is not None


@pytest.fixture
def double_on_path(monkeypatch, tmp_path):
    """The stand-in for PopTorch, not yet imported, on a machine with eight IPUs."""
    monkeypatch.syspath_prepend(Path(__file__).with_name("double"))
    monkeypatch.setenv("FAKE_IPUS", "8")
    monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("RDMAV_FORK_SAFE", raising=False)
    real = _forget_poptorch()
    yield
    _forget_poptorch()
    sys.modules.update(real)
    os.environ.pop("RDMAV_FORK_SAFE", None)


@pytest.fixture
def double(double_on_path):
    return import_poptorch()


@pytest.fixture(params=["double", *[pytest.param("sdk", marks=pytest.mark.sdk)] * REAL_SDK])
def poptorch(request):
    """The stand-in; and the real SDK too, where it is installed."""
    return request.getfixturevalue("double") if request.param == "double" else import_poptorch()


@pytest.fixture
def no_sdk(monkeypatch):
    monkeypatch.setitem(sys.modules, "poptorch", None)


def _forget_poptorch():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "poptorch"}
