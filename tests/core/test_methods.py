"""The model's own methods, with forward compiled."""

import functools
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

    def skips_forward(self, x):
        return self.layer(x) if isinstance(self, Base) else None

    def skips_forward_unseen(self, x):
        return project(self, x)


@pytest.mark.filterwarnings("error::hal.HalWarning")
@pytest.mark.parametrize("name", ["encode", "by_forward", "by_rows", "by_helper", "by_name", "by_thread", "stream"])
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
    for name in ("skips_forward", "skips_forward_unseen"):
        with pytest.raises(hal.HalError, match="uncompiled model") as raised:
            getattr(fast, name)(X)
        assert raised.value.code == "uncompiled-method"


def test_weights_that_it_uses_outside_forward_are_reported(traced):
    model = Model()
    with pytest.warns(hal.HalWarning, match="outside forward, in PyTorch: linear"):
        assert_close(hal.compile(model, backend=traced).partly(X), model.partly(X))


def test_the_model_s_hooks_run_once_and_never_where_eager_would_skip_them(traced):
    model = Model()
    model.register_forward_hook(lambda module, args, result: result * 2)
    fast = hal.compile(model, backend=traced)
    assert_close(fast.encode(X), model.encode(X))
    with pytest.raises(hal.HalError, match="skips the model's hooks"):
        fast.by_forward(X)
