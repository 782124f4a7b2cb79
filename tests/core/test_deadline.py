"""`timeout` bounds all of a compilation. Each hang here is endless, so no test needs a clock."""

import contextlib
import importlib
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import hal
from hal import deadline, plugin
from hal.frontend.isolation import isolated
from support.models import Function, mlp

X = torch.ones(2, 4)


def spin(*_):
    while True:
        with contextlib.suppress(Exception):
            X.sin()


def tool(request, script):
    with plugin.Workspace(request.timeout) as workspace:
        workspace.run("cc", ["sh", "-c", script])


class Eager(plugin.Executable):
    def __init__(self, request):
        self.module = request.module

    def run(self, inputs):
        return self.module(*inputs)


class Endless(Eager):
    run = spin


def process_state():
    modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    patched = random.random, torch.random.default_generator, nn.Module.__getattribute__, sys.stderr
    return modes, patched, torch.is_grad_enabled(), signal.getsignal(signal.SIGALRM), set(threading.enumerate())


def lower_in_a_workspace(request):
    with plugin.Workspace(request.timeout), plugin.stage("lower"):
        spin()


@pytest.mark.parametrize(
    ("stage", "function", "build"),
    [("eager", spin, Eager), ("lower", torch.sin, lower_in_a_workspace), ("verify", torch.sin, Endless)],
)
def test_the_stage_is_named_and_nothing_is_left_behind(backend, monkeypatch, tmp_path, stage, function, build):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    routes = []
    name = backend(lambda request: routes.append(request.route) or build(request), routes=["a", "b"])
    before = process_state()
    with pytest.raises(hal.CompileTimeoutError, match=f"at the {stage} stage") as caught:
        hal.compile(Function(function), backend=name, inputs=X, timeout=0.4)
    assert (caught.value.stage, caught.value.backend) == (stage, name) and "b" not in routes
    assert process_state() == before and not list(tmp_path.iterdir())
    assert hal.compile(mlp(), backend="torch", inputs=X).report.verified


def test_it_holds_off_the_main_thread_and_for_the_first_look_at_a_strided_call():
    fast = hal.compile(Function(spin), backend="torch", timeout=0.1)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(hal.CompileTimeoutError, match="eager"):
            pool.submit(fast, X.t()).result(60)
        assert pool.submit(hal.compile, mlp(), backend="torch", inputs=X).result(60).report.verified


@pytest.mark.parametrize("then", [spin, Eager, lambda request: 1 / 0], ids=["hangs", "succeeds", "fails"])
def test_a_plugin_cannot_swallow_it(backend, monkeypatch, then):
    monkeypatch.setattr(deadline, "_CLEANUP_SECONDS", 0.2)

    def build(request):
        try:
            spin()
        except BaseException:
            return then(request)

    with pytest.raises(hal.CompileTimeoutError, match="did not finish"):
        hal.compile(mlp(), backend=backend(build, routes=["a", "b"]), inputs=X, timeout=0.2)


def test_an_import_and_a_cleanup_are_left_to_end(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import time\nfor _ in range(20): time.sleep(0.01)")
    monkeypatch.syspath_prepend(tmp_path)
    ended = []
    with pytest.raises(hal.CompileTimeoutError), deadline.Deadline(0.1, "acme"), contextlib.ExitStack() as stack:
        stack.callback(ended.append, "cleanup")
        stack.callback(importlib.import_module, "slow_to_import")
    assert ended and sys.modules.pop("slow_to_import")


def test_changing_the_allowance_runs_no_python_code_that_an_interruption_could_split():
    """`Condition.notify` is such code: stopped halfway, it leaves the watcher asleep for ever."""
    limit, called = deadline.Deadline(600, "acme"), []
    with limit:
        sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_name) if event == "call" else None)
        try:
            limit.allow(600)
        finally:
            sys.setprofile(None)
    assert called == ["allow"]


def test_tools_share_one_allowance(backend):
    def build(request):
        while True:
            with contextlib.suppress(Exception):
                tool(request, "sleep 0.1")

    with pytest.raises(hal.CompileTimeoutError):
        hal.compile(mlp(), backend=backend(build), inputs=X, timeout=0.4)


def test_a_route_whose_tool_hangs_gives_way_to_one_with_a_fresh_allowance(backend):
    routes = []

    def build(request):
        routes.append(request.route)
        tool(request, "sleep 600" if request.route == "slow" else "sleep 0.05")
        return Eager(request)

    fast = hal.compile(mlp(), backend=backend(build, routes=["slow", "quick"]), inputs=X, timeout=1)
    assert "that the compilation had left" in fast.report.rejected_routes["slow"]
    fast(X[:1])
    assert routes == ["slow", "quick", "quick"]


def test_blocks_in_turn_share_the_time_and_the_time_between_is_free():
    limit = deadline.Deadline(0.2, "acme")
    with limit:
        pass
    time.sleep(0.21)
    with limit:
        pass
    with pytest.raises(hal.CompileTimeoutError):
        while True:
            with limit:
                time.sleep(0.02)


def test_auto_skips_the_routes_that_would_repeat_the_work(site, monkeypatch):
    monkeypatch.setenv("HAL_DISABLE_PLUGINS", "mhlo,torch,ort")
    routes = "@hookimpl\ndef hal_routes(request): return ['a', 'b']\n"
    site.backend("stuck", routes + "def alter(*_):\n    while True: str()")
    with pytest.raises(hal.CompileError, match=r"(?s)stuck/a on chip: compile-timeout.*stuck/b on chip: skipped"):
        hal.compile(Function(torch.sin), backend="auto", inputs=X, timeout=0.4)


def test_waiting_for_another_thread_does_not_count():
    with ThreadPoolExecutor(1) as pool:
        with isolated():
            waiting = pool.submit(hal.compile, Function(torch.sin), backend="torch", inputs=X, timeout=1)
            time.sleep(1.1)
        assert waiting.result(60).report.verified


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it needs torch.export")
def test_export_works_again_after_it_was_stopped(backend):
    name = backend(lambda request: request.graph() and Eager(request))
    hal.compile(mlp(), backend=name, inputs=X)
    model, before = Function(lambda x: x if type(x) is torch.Tensor else spin()), process_state()
    with pytest.raises(hal.CompileTimeoutError, match="export"):
        hal.compile(model, backend=name, inputs=X, timeout=0.5)
    assert process_state() == before and hal.compile(mlp(), backend=name, inputs=X).report.verified
