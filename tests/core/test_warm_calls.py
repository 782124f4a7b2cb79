"""Calls that run or replay a model's Python stay right while another thread compiles."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hal
from hal._torch.tracing import OLDEST_FOR_GRAPHS, is_tracing
from hal.frontend import locking
from support.plugins import Interpreted

pytestmark = pytest.mark.skipif(torch.__version__ < OLDEST_FOR_GRAPHS, reason="nothing is traced")

X = torch.linspace(0.1, 1, 6).view(3, 2)
HUNG = 60
"""Seconds after which a test that has deadlocked fails. No passing test waits that long."""
_pause = ContextVar("pause", default=lambda: None)
"""hal does not look into a context variable, so it takes nothing that a pause does for an effect of the model."""


class Branching(nn.Module):
    def __init__(self, function=len):
        super().__init__()
        self.function = function
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.LayerNorm(2))
        self.eval()

    def forward(self, x):
        y = self.layers(x) * self.function(x)
        return self.layers(y) if x.sum() > 0 else y.cos()


class Pausing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.eval()

    def forward(self, x):
        _pause.get()()
        return self.layer(x)


class WatchedLock:
    """Stands for the compile lock, and tells when a thread has to wait for it."""

    def __init__(self):
        self._lock, self.waited = threading.RLock(), threading.Event()

    def __enter__(self):
        if not self._lock.acquire(blocking=False):
            self.waited.set()
            self._lock.acquire()

    def __exit__(self, *exception):
        self._lock.release()


@pytest.fixture
def lock(monkeypatch):
    monkeypatch.setattr(locking, "_compile_lock", watched := WatchedLock())
    return watched


@pytest.fixture
def start(lock):
    """Calls a model in another thread, and returns a future once the call has ended or waits for the compile lock."""

    def start(fast, x=X):
        lock.waited = stopped = threading.Event()
        future = pool.submit(torch.no_grad()(lambda: fast(x)))
        future.add_done_callback(lambda _: stopped.set())
        assert stopped.wait(HUNG)
        return future

    with ThreadPoolExecutor(32) as pool, torch.no_grad():
        yield start


@pytest.fixture
def config(backend):
    return {"backend": backend(Interpreted, fallback=True)}


def recording(model, seen):
    model.layer.register_forward_hook(lambda layer, inputs, result: seen.append(result))
    return model


def test_effects_are_replayed_while_the_compile_lock_is_held(config, lock, start):
    fast = hal.compile(recording(Pausing(), seen := []), config, inputs=X)
    with lock:
        call = start(fast)
        assert call.done()
    assert_close(seen, [call.result()])


def compile_with_pauses(model, config, pause):
    """`pause` runs in each of hal's runs of the model."""
    token = _pause.set(pause)
    try:
        return hal.compile(model, config, inputs=X)
    finally:
        _pause.reset(token)


def test_a_write_that_no_verified_call_made_outlives_another_model_s_compilation(config, start):
    alerts, calls = [], []
    alert = torch.compiler.disable(lambda x: (x.max() > 100 and alerts.append("large")) or 1)
    fast = hal.compile(Branching(alert), config, fallback=True)
    fast(X)
    compile_with_pauses(recording(Pausing(), alerts), config, lambda: calls or calls.append(start(fast, X * 1000)))
    calls[0].result(HUNG)
    assert alerts == ["large"]


@pytest.mark.parametrize("breaks", [False, True], ids=["replayed", "graph breaks"])
@pytest.mark.parametrize("traced", [False, True], ids=["in an eager run", "in a trace"])
def test_a_compilation_undoes_no_effect_of_another_model_s_call(config, start, breaks, traced):
    seen, calls = [], []
    model = Branching(torch.compiler.disable(lambda x: seen.append(x) or 1)) if breaks else recording(Pausing(), seen)
    fast = hal.compile(model, config, fallback=breaks)
    fast(X)

    def pause():
        if is_tracing() == traced and not calls:
            calls.append(start(fast))

    compile_with_pauses(recording(Pausing(), seen), config, pause)
    calls[0].result(HUNG)
    assert [type(each) for each in seen] == [torch.Tensor] * 2


@pytest.mark.filterwarnings("ignore:.*training mode")
def test_calls_with_graph_breaks_race_against_compilations_of_the_same_modules(config):
    model = Branching().train()
    fast = hal.compile(model, config, fallback=True, inputs=X)
    inputs = [X, -X, X[:2]]
    with torch.no_grad():
        expected, of_layers = [copy.deepcopy(model).eval()(x) for x in inputs], copy.deepcopy(model).eval().layers(X)

    @torch.no_grad()
    def call():
        for _ in range(20):
            assert_close([fast(x) for x in inputs], expected)

    with ThreadPoolExecutor(3) as pool, torch.no_grad():
        calls = [pool.submit(call) for _ in range(3)]
        for _ in range(3):
            assert_close(hal.compile(model.layers, config, inputs=X)(X), of_layers)
        [each.result(HUNG) for each in calls]
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
