"""Calls race against new weights, refresh, close and Ctrl-C."""

import _thread
import contextlib
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import hal
from hal import plugin

X = torch.ones(2)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
        self.eval()

    def forward(self, x):
        return x * self.first, x * self.second


class Fragile(plugin.Executable):
    """It tears, or fails, if hal lets `refresh` or `close` overlap a call."""

    def __init__(self, request, log):
        self.log, self.closed = log, False
        log.append(self)
        self.refresh(request)

    def refresh(self, request):
        self.first = request.model.first.detach().clone()
        time.sleep(0.001)
        self.second = self.first.clone()
        return True

    def run(self, inputs):
        assert isinstance(inputs, list), "released plugins add their weights to it"
        first = self.first
        time.sleep(0.0002)
        assert not self.closed, "it ran while closed"
        return [inputs[0] * first, inputs[0] * self.second]

    def close(self):
        assert not self.closed
        self.closed = True


@contextlib.contextmanager
def alarms_as_ctrl_c():
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("thread_safe", [True, False])
def test_calls_race_against_new_weights_refresh_ctrl_c_and_close(backend, thread_safe):
    made, model, generator = [], Pair(), random.Random(0)
    name = backend(lambda request: Fragile(request, made), thread_safe=thread_safe)
    fast, published = hal.compile(model, backend=name, inputs=X, verify=False), [0]

    def serve():
        calls = 0
        with pytest.raises(hal.ExecutionError, match="was closed"):
            while True:
                least = published[0]
                first, second = fast(X)
                assert first.equal(second) and first[0] >= least
                calls += 1
        return calls

    with ThreadPoolExecutor(4) as pool, alarms_as_ctrl_c(), fast:
        servers = [pool.submit(serve) for _ in range(4)]
        for step in range(1, 31):
            if step % 3:
                fast.load_state_dict({"first": X * step, "second": X * step})
            else:
                model.first.data.fill_(step)
                fast.refresh()
            published[0] = step
            fast(X)
            for _ in range(5):
                with contextlib.suppress(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, generator.uniform(0.001, 0.003))
                    for _ in range(100):
                        fast(X)
                    signal.setitimer(signal.ITIMER_REAL, 0)
        fast.close()
        assert all(server.result(60) for server in servers)
    assert 10 < len(made) <= 11 + 4 and all(executable.closed for executable in made)


def test_a_running_call_ends_well_and_then_closes_and_others_do_not_wait_for_a_compilation(backend):
    made, entered, release = [], threading.Event(), threading.Event()

    def pause():
        entered.set()
        assert release.wait(60)

    def build(request):
        if len(request.inputs[0].shape) == 2:
            pause()
        return Fragile(request, made)

    fast = hal.compile(Pair(), backend=backend(build, thread_safe=True), inputs=X)
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(fast, X[None])
        assert entered.wait(60) and fast(X)[0].equal(X * 0)
        release.set(), compiling.result(60), entered.clear(), release.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time, "sleep", lambda seconds: pause())
            running = pool.submit(fast, X)
            assert entered.wait(60)
        fast.close()
        assert [executable.closed for executable in made] == [False, True]
        release.set()
        assert running.result(60)[0].equal(X * 0) and made[0].closed


@pytest.mark.parametrize("becomes", [None, RuntimeError])
def test_ctrl_c_that_a_compiler_swallows_or_rewords_still_stops_the_compilation(backend, sigint_handler, becomes):
    made = []

    def build(request):
        try:
            _thread.interrupt_main()
            time.sleep(5)
        except KeyboardInterrupt:
            if becomes:
                raise becomes("the compiler failed") from None
        return Fragile(request, made)

    with pytest.raises(KeyboardInterrupt):
        hal.compile(Pair(), backend=backend(build, routes=["a", "b"]), inputs=X)
    assert signal.getsignal(signal.SIGINT) is sigint_handler and all(executable.closed for executable in made)
    assert hal.compile(Pair(), backend="torch", inputs=X).report.verified
