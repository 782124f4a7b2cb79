import pytest

from hal import plugin
from support.devices import llvmpipe  # noqa: F401
from support.generation import OnDevice
from support.plugins import Interpreted, register


@pytest.fixture(scope="module")
def plain():
    """A backend that only runs graphs."""
    yield register(Interpreted, "plain", thread_safe=True)
    plugin.unregister("plain")


@pytest.fixture
def remote(backend):
    """One whose handles are good for one run. `OnDevice.seen` counts the transfers."""
    return backend(OnDevice, "remote")
