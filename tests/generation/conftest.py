import pytest

from hal import plugin
from support.generation import OnDevice, llama
from support.plugins import register


@pytest.fixture(scope="module")
def device():
    """A backend with handles, for all of a module's tests: an export takes seconds."""
    name = register(OnDevice, "on-device", thread_safe=True)
    yield name
    plugin.unregister(name)


@pytest.fixture(scope="module")
def model():
    return llama()
