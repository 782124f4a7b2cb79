"""The caller's context: autocast, the default dtype, strides, repeats, gradients and random numbers."""

import contextlib
import random
import threading

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import hal
from hal.frontend.tensors import laid_out, strides_of
from support.models import Function, Parts, mlp

X = torch.linspace(-1, 1, 8).view(2, 4)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_autocast_and_the_default_dtype_get_variants_where_they_show():
    model, counting = mlp(), Function(lambda ids: ids / 3 + torch.ones(4))
    fast, fast_counting = (hal.compile(each, backend="torch") for each in (model, counting))
    for context in (contextlib.nullcontext(), torch.autocast("cpu"), default_dtype(torch.float64)):
        with context, torch.no_grad():
            for _ in range(2):
                assert_close((fast(X), fast_counting(X.long())), (model(X), counting(X.long())))
    assert (fast.report.compilations, fast_counting.report.compilations) == (2, 2)  # One context shows in each.


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    tensor = torch.arange(float(numpy.prod(shape))).view(shape).permute(draw(st.permutations(range(len(shape)))))
    tensor = tensor[
        tuple(slice(draw(st.integers(0, size - 1)), None, draw(st.integers(1, 2))) for size in tensor.shape)
    ]
    return tensor.expand([draw(st.sampled_from([1, 3])) if size == 1 else size for size in tensor.shape])


def can_view(tensor, start, end):
    with contextlib.suppress(RuntimeError):
        return tensor.view(*tensor.shape[:start], -1, *tensor.shape[end:]) is not None
    return False


@settings(max_examples=500)
@given(views())
def test_a_copy_that_is_laid_out_has_the_same_values_and_views(tensor):
    copy = laid_out(tensor.contiguous(), strides_of(tensor))
    assert copy.equal(tensor) and copy.is_contiguous() == tensor.is_contiguous()
    spans = [(start, end) for end in range(tensor.dim() + 1) for start in range(end)]
    assert [can_view(copy, *span) for span in spans] == [can_view(tensor, *span) for span in spans]


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: torch.cat([x, x], 3)[..., :4],
    "every other row": lambda x: torch.cat([x, x])[::2],
}


@pytest.mark.parametrize("function", [lambda x: x.flatten(1).relu_(), lambda x: x * x.is_contiguous()])
def test_strides_that_show_behave_as_in_eager(traced, function):
    fast = hal.compile(Function(function), backend=traced)
    for layout in [*LAYOUTS.values()] * 2:
        x = torch.randn(2, 3, 4, 4)
        mine, theirs = layout(x.clone()), layout(x.clone())
        assert_close((fast(mine), mine), (function(theirs), theirs))


def test_strides_and_repeats_that_do_not_show_share_one_variant(traced):
    x = torch.randn(2, 3, 4, 4)
    fast = hal.compile(Function(torch.mul), backend=traced, inputs=(x, x), recompile=False)
    for layout in LAYOUTS.values():
        for arguments in ([layout(x)] * 2, [layout(x), x + 1]):
            assert_close(fast(*arguments), torch.mul(*arguments))


@pytest.mark.parametrize("shows", [True, False])
def test_strides_and_repeats_meet_state(traced, shows):
    def step(self, x, y):
        self.total += x.T @ y * (1 + (shows and x.is_contiguous()))
        return self.total * 1

    model, eager = (Parts(step, total=torch.zeros(4, 4).t()) for _ in range(2))
    strided = X.t().contiguous().t()
    fast = hal.compile(model, backend=traced, inputs=(strided, X))
    for arguments in [(strided, X), (X, X), (strided, strided), (X, strided)] * 2:
        assert_close((fast(*arguments), model.total), (eager(*arguments), eager.total))


def test_a_repeat_that_python_can_tell_is_followed(traced):
    def function(a, b):
        return a - b * (2 if a is b else 1)

    zeros = torch.zeros(2, 4)
    fast = hal.compile(Function(function), backend=traced, inputs=(zeros, zeros))
    for arguments in [(X, X), (X, X.clone()), (X, X.view_as(X))] * 2:
        assert_close(fast(*arguments), function(*arguments))


def draw():
    return torch.rand(()).item(), random.random(), numpy.random.rand()


def seed():
    torch.manual_seed(1), random.seed(1), numpy.random.seed(1)


DRAWING = {
    "none": lambda self, x: x + 1,
    "torch": lambda self, x: nn.functional.dropout(x + torch.randn(4), training=True)[torch.randperm(2)],
    "layer drop": lambda self, x: x + (random.random() + numpy.random.rand() < 0),
    "reseeding": lambda self, x: (torch.manual_seed(5), x + torch.rand_like(x))[1],
}


@pytest.mark.parametrize("name", DRAWING)
@pytest.mark.parametrize("choice", ["torch", "auto"])
def test_another_thread_draws_the_numbers_that_it_would_have(monkeypatch, site, name, choice):
    monkeypatch.setenv("HAL_DISABLE_PLUGINS", "mhlo,ort" + ",torch" * (choice == "auto"))
    site.backend("acme")
    hal.devices()
    stop, seen = threading.Event(), []

    def loop():
        while not stop.wait(0.0005):
            seen.append(draw())

    seed()
    thread = threading.Thread(target=loop)
    thread.start()
    try:
        while len(seen) < 20:
            hal.compile(Parts(DRAWING[name]), backend=choice, inputs=X, cache=False)
    finally:
        stop.set()
        thread.join()
    seen.append(draw())
    seed()
    assert seen == [draw() for _ in seen]
