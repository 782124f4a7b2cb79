"""Python's signal handlers during calls and compilations. The backend sends each signal, so no test depends on time."""

import ctypes
import functools
import importlib
import io
import random
import signal
import sys
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hal
from hal import stages
from hal.frontend.isolation import isolated
from support.plugins import Interpreted, Traced

X = torch.ones(2, 4)


def exits(number, frame):
    del number, frame
    sys.exit(3)


def times_out(*arguments):
    raise TimeoutError("the alarm")


def times_out_once(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise TimeoutError("the alarm")


def raises(kind, number, frame):
    raise kind


HANDLERS = pytest.mark.parametrize(
    ("handler", "raised"),
    [
        (exits, SystemExit),
        (times_out, TimeoutError),
        (times_out_once, TimeoutError),
        (functools.partial(raises, IndexError), IndexError),
    ],
)


@pytest.fixture(autouse=True)
def restored_handler():
    before = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, before)


def running(actions, base=Traced):
    """An executable that does one of these at the start of each run."""

    class Acting(base):
        def run(self, inputs):
            if actions:
                actions.pop()()
            return super().run(inputs)

    return Acting


def terminate():
    signal.raise_signal(signal.SIGTERM)


def terminate_and_reword():
    try:
        terminate()
    except Exception as error:
        raise RuntimeError("the device failed") from error


@HANDLERS
@pytest.mark.parametrize("action", [terminate, terminate_and_reword])
def test_a_handler_s_exception_ends_a_call_as_itself(backend, handler, raised, action):
    model, actions = nn.Linear(4, 4).eval().requires_grad_(False), []
    fast = hal.compile(model, backend=backend(running(actions)), inputs=X)
    for _ in range(2):  # The first call of a signature takes another path than later ones.
        signal.signal(signal.SIGTERM, handler)
        actions.append(action)
        with pytest.raises(raised) as caught:
            fast(X)
        assert not isinstance(caught.value, hal.HalError)
        assert_close(fast(X), model(X))


@HANDLERS
@pytest.mark.parametrize("where", ["forward", "compiler", "compiler that swallows it"])
def test_a_handler_s_exception_ends_a_compilation_as_itself(backend, handler, raised, where):
    class Model(nn.Linear):
        def forward(self, x):
            if where == "forward":
                terminate()
            return super().forward(x)

    def build(request):
        routes.append(request.route)
        try:
            terminate()
        except BaseException:
            if where == "compiler":
                raise
        return Traced(request)

    routes = []
    signal.signal(signal.SIGTERM, handler)
    with pytest.raises(raised) as caught:
        hal.compile(Model(4, 4).eval(), backend=backend(build, routes=["a", "b"]), inputs=X)
    assert not isinstance(caught.value, hal.HalError) and "b" not in routes
    assert signal.getsignal(signal.SIGTERM) is (signal.SIG_IGN if handler is times_out_once else handler)


def test_a_handler_runs_once_and_lets_an_import_finish(backend, tmp_path, monkeypatch):
    def handler(*arguments):
        calls.append(arguments)
        sys.exit()

    calls = []
    (tmp_path / "slow_sdk.py").write_text("import signal\nsignal.raise_signal(signal.SIGTERM)\nWHOLE = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    signal.signal(signal.SIGTERM, handler)
    name = backend(lambda request: importlib.import_module("slow_sdk") and Traced(request))
    with pytest.raises(SystemExit):
        hal.compile(nn.Linear(4, 4).eval(), backend=name, inputs=X)
    assert sys.modules.pop("slow_sdk").WHOLE and len(calls) == 1


@pytest.mark.skipif(torch.__version__ < "2.6", reason="it needs graph capture")
@pytest.mark.parametrize("config", [{"training": True}, {"gradients": True}])
def test_a_handler_saves_a_checkpoint_while_a_new_size_is_traced(backend, config):
    class Model(nn.Linear):
        def forward(self, x):
            if type(x) is not torch.Tensor and len(x) == 3:
                terminate()
            return super().forward(x).square().mean()

    def save_and_exit(*arguments):
        torch.save(optimizer.state_dict()["state"], file)
        seen.extend([nn.Linear.forward(model, X), model(X).requires_grad, torch.compiler.is_compiling()])
        sys.exit()

    model, file, seen = Model(4, 1), io.BytesIO(), []
    optimizer = torch.optim.Adam(model.parameters())
    fields = {**config, "optimizer": optimizer} if "training" in config else config
    fast = hal.compile(model, backend=backend(Interpreted), **fields)
    loss = fast(X)
    if "gradients" in config:
        loss.backward()
        optimizer.step()
    signal.signal(signal.SIGTERM, save_and_exit)
    with pytest.raises(SystemExit):
        fast(torch.ones(3, 4))
    file.seek(0)
    state = optimizer.state_dict()["state"]
    assert type(state[0]["exp_avg"]) is torch.Tensor and state[0]["step"] == 1
    assert_close(torch.load(file), state)
    assert_close(seen, [nn.Linear.forward(model, X), True, False])


def test_a_handler_draws_from_the_caller_s_generators_and_the_compilation_goes_on():
    def draw():
        return random.random(), torch.rand(()).item()

    def seed():
        random.seed(5)
        torch.manual_seed(5)

    drawn = []
    signal.signal(signal.SIGTERM, lambda *arguments: drawn.append(draw()))
    seed()
    with isolated():
        private = [random.random()]
        terminate()
        private.append(random.random())
        assert not torch.is_grad_enabled()
    drawn.append(draw())
    seed()
    own = random.Random(0)
    assert drawn == [draw(), draw()] and private == [own.random(), own.random()]


@pytest.mark.parametrize("method", ["__enter__", "__exit__"])
@pytest.mark.parametrize("then", ["loops", "waits"])
def test_an_exception_lets_a_context_manager_finish_and_then_stops_endless_work(method, then):
    class Mode:
        def __enter__(self):
            self.act("__enter__")

        def __exit__(self, *exception):
            self.act("__exit__")

        def act(self, name):
            if name == method:
                terminate()
            finished.append(name)

    finished = []
    signal.signal(signal.SIGTERM, exits)
    with pytest.raises(SystemExit), isolated():
        with Mode():
            pass
        while then == "loops":
            finished.copy()
        threading.Event().wait()
    assert finished == ["__enter__", "__exit__"]


def test_every_handler_is_restored_though_the_first_raises_as_soon_as_it_is_back(monkeypatch):
    def swap(number, handler):
        real(number, handler)
        if handler is times_out:
            signal.raise_signal(number)

    real, before = stages._signal.signal, signal.signal(signal.SIGUSR1, times_out)
    signal.signal(signal.SIGTERM, exits)
    try:
        with monkeypatch.context() as patch, pytest.raises(TimeoutError), stages.uninterrupted():
            patch.setattr(stages._signal, "signal", swap)
        assert signal.getsignal(signal.SIGTERM) is exits
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's struct sigaction")
@pytest.mark.parametrize("block", [stages.interruptible, stages.uninterrupted])
def test_a_signal_still_restarts_system_calls(block):
    def restarts():
        action = (ctypes.c_uint32 * 64)()
        ctypes.CDLL(None).sigaction(signal.SIGTERM, None, action)
        return bool(action[34] & 0x10000000)  # SA_RESTART, in sa_flags.

    signal.signal(signal.SIGTERM, exits)
    assert not restarts()
    signal.siginterrupt(signal.SIGTERM, False)
    with block():
        assert restarts()
    assert restarts()


def test_a_second_signal_runs_the_handler_again_and_leaves_no_timer_behind(monkeypatch):
    class Finalized:
        def __del__(self):
            terminate()

    def handler(number, frame):
        handled.append(number)
        raise TimeoutError

    handled = []
    monkeypatch.setattr(stages, "POLL_SECONDS", 3600)
    signal.signal(signal.SIGTERM, handler)
    with pytest.raises(TimeoutError), stages.interruptible():
        Finalized(), Finalized()
    timers = [each for each in threading.enumerate() if isinstance(each, threading.Timer) and each.interval == 3600]
    for timer in timers:
        timer.cancel()
    assert (len(handled), timers) == (2, [])


def test_a_plugin_that_exits_by_itself_is_at_fault(backend):
    signal.signal(signal.SIGTERM, exits)
    actions = []
    fast = hal.compile(nn.Linear(4, 4).eval(), backend=backend(running(actions)), inputs=X)
    actions.append(sys.exit)
    with pytest.raises(hal.ExecutionError), torch.no_grad():
        fast(X)
    with pytest.raises(hal.CompileError):
        hal.compile(nn.Linear(4, 4).eval(), backend=backend(lambda request: sys.exit(), "other"), inputs=X)


def test_checking_the_model_for_changes_does_not_swallow_a_handler_s_exception(backend):
    class Scales(list):
        def __len__(self):
            if actions:
                actions.pop()()
            return super().__len__()

    class Model(nn.Module):
        def forward(self, x):
            return x * self.scales[0]

    model, actions = Model().eval(), []
    model.scales = Scales([2])
    fast = hal.compile(model, backend=backend(Traced), inputs=X)
    signal.signal(signal.SIGTERM, times_out)
    actions.append(terminate)
    with pytest.raises(TimeoutError):
        fast(X)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.6", reason="generation needs graph capture")
@pytest.mark.parametrize(("handler", "raised"), [(exits, SystemExit), (times_out, TimeoutError)])
@pytest.mark.parametrize("where", ["step", "finalizer"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_handler_s_exception_ends_a_generation_as_itself(backend, handler, raised, where):
    from support.generation import llama, prompt

    class Finalized:
        def __del__(self):
            terminate()

    def at_each_token(tokens, scores):
        actions.append(terminate) if where == "step" else Finalized()
        return scores

    actions, model, given = [], llama(num_hidden_layers=1), prompt(3)
    fast = hal.compile(model, backend=backend(running(actions, Interpreted)))
    assert_close(fast.generate(**given, max_new_tokens=3), model.generate(**given, max_new_tokens=3))
    signal.signal(signal.SIGTERM, handler)
    with pytest.raises(raised):
        fast.generate(**given, max_new_tokens=3, logits_processor=[at_each_token])
