"""A compilation does not disturb other threads. Each model's forward waits for such a thread while it is traced."""

import io
import logging
import math
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import hal
from hal._torch.tracing import OLDEST_FOR_GRAPHS, is_tracing
from support.plugins import Interpreted

pytestmark = pytest.mark.skipif(torch.__version__ < OLDEST_FOR_GRAPHS, reason="nothing is traced")

LOGGER = logging.getLogger("torch.fx.experimental.symbolic_shapes")


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class Pausing(nn.Module):
    """A layer that is used twice makes export wrap each module that is looked up, in any thread."""

    during_trace = staticmethod(lambda: None)

    def __init__(self):
        super().__init__()
        self.first = self.second = nn.Linear(2, 2)
        self.eval()

    def forward(self, x):
        if is_tracing():
            Pausing.during_trace()
        return self.second(self.first(x))


def observe(stderr, records):
    """What this thread can tell about the process."""
    printed, logged, model = stderr.getvalue().count("request"), len(records), nn.Sequential(nn.Linear(2, 2))
    print("request", file=sys.stderr)
    LOGGER.warning("a record")
    try:
        warnings.warn("an error, by the filters", stacklevel=1)
        warned = False
    except UserWarning:
        warned = True
    model.child = model[0]
    return {
        "printed": stderr.getvalue().count("request") - printed,
        "logged": len(records) - logged,
        "warned": warned,
        "level": LOGGER.getEffectiveLevel(),
        "tracing": (torch.compiler.is_compiling(), getattr(torch.compiler, "is_exporting", bool)()),
        "libraries": (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled),
        "fused attention": torch.backends.cuda.flash_sdp_enabled(),
        "builtins": (max(torch.tensor([1, 3])).item(), repr(math.pow(2, 2))),
        "modules": (type(model.child), model(torch.ones(2)).shape),
        "seeded": torch.rand(1, generator=torch.manual_seed(3)).item(),
    }


@pytest.fixture
def observer(monkeypatch):
    stderr, records = io.StringIO(), []
    handler = logging.Handler()
    handler.emit = records.append
    monkeypatch.setattr(LOGGER, "handlers", [handler])
    monkeypatch.setattr(LOGGER, "propagate", False)
    warnings.filterwarnings("error", "an error, by the filters")
    return stderr, lambda: observe(stderr, records)


@pytest.mark.parametrize("config", [{}, {"gradients": True}], ids=["export", "joint graph"])
def test_another_thread_cannot_tell_that_a_model_is_traced(backend, monkeypatch, observer, config):
    (stderr, look), others, own = observer, [], []
    monkeypatch.setattr(sys, "stderr", stderr)
    usual, filters = in_another_thread(look), list(warnings.filters)

    def during_trace():
        others.append(in_another_thread(look))
        print("chatter", file=sys.stderr)
        warnings.warn("an error, by the filters", stacklevel=1)
        own.append(torch.compiler.is_compiling())

    monkeypatch.setattr(Pausing, "during_trace", during_trace)
    assert hal.compile(Pausing(), backend=backend(Interpreted), inputs=torch.ones(3, 2), **config).report.verified
    assert others and others == [usual] * len(others)
    assert all(own) and "chatter" not in stderr.getvalue()
    assert sys.stderr is stderr and look() == usual and all(each in warnings.filters for each in filters)


def test_settings_that_another_thread_makes_during_a_trace_are_kept(backend, monkeypatch):
    stream = io.StringIO()

    def change_settings():
        sys.stderr, torch.backends.mkldnn.enabled = stream, False
        warnings.filterwarnings("error", "set during the trace")

    monkeypatch.setattr(sys, "stderr", sys.stderr)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    monkeypatch.setattr(Pausing, "during_trace", lambda: in_another_thread(change_settings))
    hal.compile(Pausing(), backend=backend(Interpreted), inputs=torch.ones(3, 2))
    assert sys.stderr is stream and not torch.backends.mkldnn.enabled
    with pytest.raises(UserWarning):
        warnings.warn("set during the trace", stacklevel=1)


def test_another_thread_s_torch_compile_goes_on_running_its_graph(backend, monkeypatch):
    runs = []
    function = torch.compile(lambda x: x + 1, backend=lambda graph, inputs: lambda x: runs.append(x) or graph(x))
    in_another_thread(lambda: function(torch.ones(2)))
    monkeypatch.setattr(Pausing, "during_trace", lambda: in_another_thread(lambda: function(torch.ones(2))))
    hal.compile(Pausing(), backend=backend(Interpreted), inputs=torch.ones(3, 2))
    assert len(runs) == 2


def test_another_thread_cannot_tell_that_dynamo_is_tracing(backend, monkeypatch, observer):
    class Branching(nn.Module):
        def forward(self, x):
            return x.sin() if x.sum() > 0 else x.cos()

    def build(request):
        others.append(in_another_thread(look))
        return Interpreted(request)

    (stderr, look), others = observer, []
    monkeypatch.setattr(sys, "stderr", stderr)
    usual = in_another_thread(look)
    hal.compile(Branching().eval(), backend=backend(build, fallback=True), fallback=True)(torch.ones(2))
    assert others and others == [usual] * len(others)


def test_a_branch_may_use_the_builtins_that_export_replaces(backend):
    class Clipped(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x * max(2, 3), lambda x: x * min(2, 3), (x,))

    fast = hal.compile(model := Clipped().eval(), backend=backend(Interpreted))
    assert torch.equal(fast(torch.ones(3)), model(torch.ones(3)))
