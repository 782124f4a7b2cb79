"""The model's own methods, with forward compiled."""

import copy
import functools
import gc
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hal

X = torch.randn(3, 4)


def logged(method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        return method(*args, **kwargs)

    return wrapper


def apply(model, x):
    return model(x)


def project(model, x):
    return model.layer(x)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(4, 2), 0
        self.eval()

    def forward(self, x):
        return self.layer(x)

    def encode(self, x):
        return self(x)


class Model(Base):
    @torch.no_grad()
    @logged
    def encode(self, x):
        self.to("cpu").eval()
        self.calls += 1
        return super().encode(x.to(self.layer.weight))

    def by_forward(self, x):
        return self.forward(x)

    def by_rows(self, x):
        return torch.cat([self.encode(row[None]) for row in x])

    def by_helper(self, x):
        return apply(self, x)

    def by_name(self, x):
        return getattr(self, "by_forward")(x)  # noqa: B009

    def by_thread(self, x):
        results = []
        thread = threading.Thread(target=lambda: results.append(self(x)))
        thread.start()
        thread.join()
        return results[0]

    def stream(self, x):
        yield from map(self, [x])

    def partly(self, x):
        return self(x) + self.layer(x)

    def tied(self, x):
        return self(x) @ self.layer.weight.T.T

    def stream_skips_forward(self, x, compiled=False):
        yield self(x) if compiled else self.layer(x)

    def by_class(self, x):
        return type(self).forward(self, x)

    def copy(self):
        return copy.deepcopy(self)

    by_partial = functools.partialmethod(by_forward)

    def skips_forward(self, x):
        return self.layer(x) if isinstance(self, Base) else None

    def skips_forward_unseen(self, x):
        return project(self, x)


@pytest.mark.filterwarnings("error::hal.HalWarning")
@pytest.mark.parametrize(
    "name", ["encode", "by_forward", "by_rows", "by_helper", "by_name", "by_thread", "by_class", "by_partial", "stream"]
)
def test_a_method_runs_with_forward_compiled(name, traced):
    model = Model()
    fast = hal.compile(model, backend=traced)
    for _ in range(2):
        assert_close([*getattr(fast, name)(X)], [*getattr(model, name)(X)])
        assert fast.report.compilations == 1


def test_what_it_sets_is_set_on_the_model_which_stays_uncompiled(traced):
    model = Model()
    fast = hal.compile(model, backend=traced)
    fast.encode(X)
    assert (model.calls, type(model)) == (1, Model)
    model.encode(X[:1])
    assert fast.report.compilations == 1


def test_one_that_reaches_no_compiled_code_raises(traced):
    fast = hal.compile(Model(), backend=traced)
    assert not hasattr(fast, "skips_forward")
    for name in ("skips_forward", "skips_forward_unseen", "stream_skips_forward"):
        with pytest.raises(hal.HalError, match="uncompiled model") as raised:
            list(getattr(fast, name)(X))
        assert raised.value.code == "uncompiled-method"


@pytest.mark.parametrize("name", ["partly", "tied"])
def test_weights_that_it_uses_outside_forward_are_reported(name, traced):
    model = Model()
    with pytest.warns(hal.HalWarning, match="outside forward, in PyTorch"):
        assert_close(getattr(hal.compile(model, backend=traced), name)(X), getattr(model, name)(X))


def test_the_model_s_class_cannot_tell(traced):
    events = []

    class Registered(Model):
        def __init_subclass__(cls, key):
            events.append(key)

        def __del__(self):
            self.calls = "deleted"

    model = Registered()
    fast = hal.compile(model, backend=traced)
    fast.encode(X)
    gc.collect()
    assert (events, model.calls) == ([], 1)
    assert type(fast.copy()) is Registered


def test_forward_is_not_taken_for_a_call_that_does_more(traced):
    class Doubling(Model):
        def __call__(self, x):
            return super().__call__(x) * 2

    model = Doubling()
    fast = hal.compile(model, backend=traced)
    assert_close(fast.encode(X), model.encode(X))
    with pytest.raises(hal.HalError, match="calls forward directly"):
        fast.by_forward(X)


def test_the_model_s_hooks_run_once_and_never_where_eager_would_skip_them(traced):
    model = Model()
    model.register_forward_hook(lambda module, args, result: result * 2)
    fast = hal.compile(model, backend=traced)
    assert_close(fast.encode(X), model.encode(X))
    with pytest.raises(hal.HalError, match="skips the model's hooks"):
        fast.by_forward(X)
