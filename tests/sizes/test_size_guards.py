"""A symbolic graph serves no size that the tracer has ruled out, however the tracer came to do so."""

import pytest
import torch
from torch.fx.experimental.symbolic_shapes import constrain_range, statically_known_true
from torch.testing import assert_close

import hal
from hal.graph.capture import symbols
from support.models import Parts


def check(model, graphs, *shapes):
    fast = hal.compile(model, backend=graphs, dynamic=True, verify=False, inputs=torch.randn(shapes[0]))
    for shape in shapes:
        x = torch.randn(shape)
        assert_close(fast(x), model(x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x * 2 if x.shape[1] % 3 else x + 1,
        lambda self, x: x * 2 if x.shape[1] > x.shape[0] else x + 1,
        lambda self, x: x * 2 if x.shape[1] == x.shape[0] + 3 else x + 1,
        lambda self, x: x * 2 if x.shape[1] == 5 else x + 1,
    ],
    ids=["a guard", "a guard on two sizes", "a size that replaces another", "a number that replaces a size"],
)
def test_guards_hold_though_the_tracer_adds_them_unseen(forward, graphs, monkeypatch):
    watch = symbols.watch_size_guards
    monkeypatch.setattr(symbols, "watch_size_guards", lambda size, note: watch(size, lambda guard: None))
    check(Parts(forward), graphs, (2, 5), (2, 6), (7, 4), (3, 7))


@pytest.mark.parametrize(("least", "most", "outside"), [(2, 8, 12), (5, 1000, 3)], ids=["upper", "lower"])
def test_a_range_holds_though_it_has_no_guard(least, most, outside, graphs):
    def forward(self, x):
        size = x.shape[0]
        if isinstance(size, torch.SymInt) and size.node.hint != outside:
            constrain_range(size, min=least, max=most)
        return x * 2 if statically_known_true(size >= least) and statically_known_true(size <= most) else x + 1

    check(Parts(forward), graphs, (6,), (7,), (outside,))


def test_a_bound_that_rests_on_sizes_of_2_or_more_holds_where_a_size_is_1(graphs):
    """From rows + columns <= 12 the tracer infers rows <= 10, and then needs no guard for the second branch."""

    def forward(self, x):
        rows, columns = x.shape
        return x * 2 if rows + columns <= 12 and rows <= 10 else x + 1

    check(Parts(forward), graphs, (3, 4), (3, 1), (11, 1))


def test_a_squeeze_of_a_size_that_is_1_is_followed(graphs):
    check(Parts(lambda self, x: x / x.squeeze().shape[0]), graphs, (2, 5), (1, 5), (3, 1))
