"""Python state that a compiled call cannot replay is refused without a trace, and runs with fallback=True."""

import queue
import random
import time
import types

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hal
from support.effects import XS, history, snapshot, with_hook
from support.models import Function, Parts, mlp


def a_running_maximum():
    peaks = {}

    def hook(module, args, output):
        peaks[module.out_features] = torch.maximum(peaks.get(module.out_features, output.max()), output.max())

    return with_hook(hook, lambda: peaks)


def a_number_from_a_tensor():
    means = []
    return with_hook(lambda module, args, output: means.append(output.mean().item()), lambda: means)


def a_window():
    recent = []

    def hook(module, args, output):
        recent.append(output)
        del recent[:-3]

    return with_hook(hook, lambda: recent)


def every_third_call():
    def forward(self, x):
        self.calls += 1
        return -x if self.calls % 3 == 0 else x

    model = Parts(forward, calls=0)
    return model, lambda: model.calls


def the_first_batch_s_mean():
    def forward(self, x):
        self.start = self.start or [x.mean()]
        return x - self.start[0]

    model = Parts(forward, start=None)
    return model, lambda: model.start


def a_shared_tensor():
    totals = types.SimpleNamespace(sum=torch.zeros(()))
    return with_hook(lambda module, args, output: [totals.sum.add_(output.sum()), None][1], lambda: totals.sum)


def a_queue():
    waiting = queue.Queue()
    return with_hook(lambda module, args, output: waiting.put(output), lambda: [*waiting.queue])


def generators_of_its_own():
    python, array = random.Random(1), numpy.random.default_rng(1)
    return Function(lambda x: x * (2 if python.random() + array.random() > 1 else 1)), lambda: python.getstate()[1][-1]


def a_simple_queue():
    waiting = queue.SimpleQueue()
    return with_hook(lambda module, args, output: waiting.put(output), waiting.qsize)


def a_hook_that_removes_itself():
    model, outputs = mlp(), []

    def hook(module, args, output):
        outputs.append(output)
        handle.remove()

    handle = model[0].register_forward_hook(hook)
    return model, lambda: (outputs, len(model[0]._forward_hooks))


def a_list_that_is_flushed():
    waiting, flushed = [], []

    def hook(module, args, output):
        waiting.append(output.sum())
        if len(waiting) == 7:
            flushed.append(sum(waiting))
            waiting.clear()

    return with_hook(hook, lambda: (waiting, flushed))


def the_largest_batch():
    def forward(self, x):
        self.largest = max(self.largest, len(x))
        return x / self.largest

    model = Parts(forward, largest=0)
    return model, lambda: model.largest


def a_test_for_none():
    def forward(self, x):
        gain, self.last = 2 if self.last is None else 1, [x]
        return x * gain

    model = Parts(forward, last=[])
    return model, lambda: model.last


REFUSED = [
    *(a_simple_queue, a_hook_that_removes_itself, a_list_that_is_flushed, the_largest_batch, a_test_for_none),
    *(a_running_maximum, a_number_from_a_tensor, a_window, every_third_call, the_first_batch_s_mean),
    *(a_shared_tensor, a_queue, generators_of_its_own),
]


@pytest.mark.parametrize("make", REFUSED)
def test_what_cannot_be_replayed_is_refused_and_leaves_no_trace(make):
    model, seen = make()
    before = snapshot(seen())
    with pytest.raises(hal.CompileError, match="fallback=True"):
        hal.compile(model, backend="torch", inputs=XS[0])(XS[1])
    assert_close(snapshot(seen()), before)


@pytest.mark.parametrize("make", REFUSED)
def test_fallback_has_eager_s_effects(make):
    found = history(make, lambda model: hal.compile(model, backend="torch", inputs=XS[0], fallback=True))
    assert_close(found, history(make, lambda model: model))


def test_a_hook_that_reads_the_clock_is_refused(traced):
    times = []
    model, _ = with_hook(lambda *arguments: times.append(time.perf_counter_ns()), None)
    with pytest.raises(hal.CompileError, match="times"):
        hal.compile(model, backend=traced, inputs=XS[0])
    assert times == []


def test_a_table_of_the_first_call_s_integers_is_refused(traced):
    def forward(self, ids):
        self.first = self.first or [ids.sum()]
        return ids * self.first[0]

    with pytest.raises(hal.CompileError, match="first"):
        hal.compile(Parts(forward, first=None), backend=traced, inputs=torch.tensor([3]))


def test_a_global_hook_that_records_is_refused(traced):
    outputs = []
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: outputs.append(output)):  # noqa: SIM117
        with pytest.raises(hal.CompileError, match="outputs"):
            hal.compile(mlp(), backend=traced, inputs=XS[0])
    assert outputs == []


def test_an_input_that_is_passed_through_only_for_some_values_is_not_returned_for_others():
    model = Function(lambda x: x if x.abs().max() < 1e6 else x / 1e6)
    fast = hal.compile(model, backend="torch", inputs=XS[0], fallback=True)
    assert_close(fast(XS[0] * 1e9), model(XS[0] * 1e9))
