import os

import pytest
import torch

from support.plugins import Interpreted


@pytest.fixture
def graphs(backend):
    """A backend for fixed shapes that compiles at once. SIZES_BACKEND names a real one to run these tests on."""
    return os.environ.get("SIZES_BACKEND") or backend(Interpreted, "graphs", thread_safe=True, fallback=True)


@pytest.fixture
def exports(monkeypatch):
    """A list with an item for each export."""
    made, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *args, **kwargs: (made.append(1), export(*args, **kwargs))[1])
    return made
