"""Padding never shows, whatever the model does along the padded dimensions."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import hal
from hal.sizes.plan import LENGTHS, steps_for_rows
from support.models import Parts

WIDTH = 4


def positions(x):
    return torch.arange(x.shape[1])


def attend(x, **options):
    return F.scaled_dot_product_attention(x[:, None], x[:, None] * 2, x[:, None] + 1, **options)


def through(layer):
    """A layer that takes [batch, channels, length]."""
    return lambda x: layer(x.transpose(1, 2)), layer


def image(x):
    """Both its sides vary, the first with the batch."""
    return x.permute(2, 0, 1)[None]


def flat_softmax(x):
    return x.reshape(-1, WIDTH).softmax(0).view(x.shape)


def in_place(x):
    x = x.clone()
    x[:, 0] = 0
    x[..., 1:3] += 1
    return x


# Each takes [batch, length, WIDTH].
PADDED = {
    "maximum": lambda x: (x.amax(1), x.max(1), x.min(), x.argmin(1), x.long().amin(0)),
    "mean": lambda x: (x.mean(1), x.mean(), x.sum(1) / x.shape[1], x.prod(1).tanh(), x.logsumexp(1), x.norm(dim=1)),
    "truth": lambda x: ((x > -9).all(1), (x.isnan()).any(), (x > 0).sum((0, 1))),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(0), flat_softmax(x)),
    "flip": lambda x: (x.flip(1), x.flip(0, 2), x.cumsum(1), x.flip(1).cumsum(1).flip(1)),
    "last element": lambda x: (x[:, -1], x[-1], x[:, -1:], x[:, x.shape[1] // 2 :], x[:, ::2], x[:, :1]),
    "batch statistics": lambda x: ((x - x.mean(0)) / (x.var(0, correction=0) + 1), torch.var_mean(x, (0, 1, 2))),
    "positions": lambda x: (x * positions(x)[:, None], x + torch.arange(len(x))[:, None, None]),
    "row numbers that are indexed": lambda x: x[:, 0, 0] + torch.arange(len(x))[torch.arange(len(x))],
    "a row more": lambda x: (x + 1, x.new_zeros(x.shape[0] + 1)),
    "lengths as values": lambda x: (torch.full((2,), x.shape[1]), x.shape[0] - x, positions(x) < x.shape[1] - 1),
    "rows meet": lambda x: (x[:, 0] @ x[:, 0].T, x.transpose(1, 2) @ x, x - x[:1]),
    "joining": lambda x: (torch.cat([x, x + 1, x[:, :1]], 1), torch.cat([x, x]), F.pad(x, (0, 0, 1, 2), value=3)),
    "indexing": lambda x: (x[torch.arange(len(x)), x[..., 0].argmax(1)], x[:, torch.tensor([-1, 0])]),
    "gathering": lambda x: x.gather(1, x.argmax(1, keepdim=True)) + x.index_select(0, torch.tensor([0])).sum(),
    "integer division": lambda x: 100 // (x.nan_to_num().abs().ceil().long()),
    "attention": lambda x: (attend(x), attend(x, is_causal=True), attend(x, attn_mask=x[:, None, None, :, 0] > 0)),
    "additive mask": lambda x: attend(x, attn_mask=x[:, None, None, :, 0] * 3),
    "strided convolution": through(nn.Sequential(nn.Conv1d(4, 4, 3, 2, 1), nn.GELU(), nn.Conv1d(4, 2, 3, 2, 2))),
    "transposed convolution": through(nn.ConvTranspose1d(4, 3, 4, 2, 1)),
    "group norm": through(nn.Sequential(nn.Conv1d(4, 8, 1), nn.GroupNorm(2, 8))),
    "pooling": lambda x: (F.max_pool2d(image(x), 3, 2, 1), F.avg_pool2d(image(x), 3, 2, 1)),
    "in place": in_place,
    "encoder": (None, nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True)),
}
EXACT = {
    "sort": lambda x: x.sort(1).values,
    "median": lambda x: x.median(1).values,
    "repeat": lambda x: x.repeat(1, 2, 1),
    "flattened": lambda x: x.flatten(0, 1),
    "flattened positions": lambda x: x.flatten(0, 1).cumsum(0).view(x.shape),
    "resampling": lambda x: F.interpolate(x.transpose(1, 2), size=5, mode="linear"),
    "fourier": lambda x: torch.fft.rfft(x, dim=1).abs(),
    "scale": lambda x: x * x.shape[1] ** -0.5,
}


def spoilt(function):
    """Padding is zeros, which this makes NaN, so that the least leak shows."""
    function, layer = function if isinstance(function, tuple) else (function, nn.Identity())
    return Parts(lambda self, x: (function or self.layer)(x / x.abs().sqrt()), layer=layer)


def check_drawn_sizes(model, fast, examples):
    @settings(max_examples=examples)
    @given(st.integers(1, 7), st.integers(1, 8), st.sampled_from([-1, 0, 1]))
    def check(batch, length, sign):
        x = torch.randn(batch, length, WIDTH)
        x = x.abs() * sign if sign else x
        with torch.no_grad():
            assert_close(fast(x), model(x), rtol=1e-3, atol=1e-4, equal_nan=True)

    fast(torch.randn(3, 7, WIDTH))
    check()


SLOW = ("encoder", "attention", "additive mask")


@pytest.mark.filterwarnings("error::hal.HalWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in PADDED]
)
def test_padding_does_not_show(name, graphs):
    model = spoilt(PADDED[name])
    fast = hal.compile(model, backend=graphs, dynamic=True, verify=False)  # Nothing is to rest on verification.
    check_drawn_sizes(model, fast, 25)
    fast(torch.randn(3, 7, WIDTH))
    assert fast.report.compilations <= 16
    assert "padded to a few sizes" in fast.report.dynamic["x[0]"]
    assert "padded to a few sizes" in fast.report.dynamic["x[1]"]


@pytest.mark.parametrize("name", EXACT)
def test_where_padding_could_show_each_size_is_compiled(name, graphs):
    model = spoilt(EXACT[name])
    fast = hal.compile(model, backend=graphs, dynamic=True, verify=False, inputs=torch.randn(3, 7, WIDTH))
    assert "each size is compiled, as padding could show" in fast.report.dynamic["x[1]"]
    check_drawn_sizes(model, fast, 8)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["maximum", "mean", "softmax", "flip", "last element", "batch statistics"])
def test_nor_does_it_show_in_compiled_code(name):
    model = spoilt(PADDED[name])
    fast = hal.compile(model, backend="mhlo", dynamic=True)

    @settings(max_examples=12)
    @given(st.integers(3, 4), st.integers(9, 16))
    def check(batch, length):
        x = -torch.rand(batch, length, WIDTH)
        assert_close(fast(x), model(x), rtol=1e-3, atol=1e-4)

    check()
    assert fast.report.compilations <= 2


def test_padding_that_only_rare_values_would_reveal_does_not_show(graphs):
    model = Parts(lambda self, x: torch.where(x[:, :1] == 12345, x.mean(1, keepdim=True), 0))
    fast = hal.compile(model, backend=graphs, dynamic=True, inputs=torch.randn(2, 5))
    x = torch.full((2, 7), 12345.0)
    assert_close(fast(x), x[:, :1])


def test_sizes_that_are_equal_by_chance_are_still_padded(graphs):
    model = Parts(lambda self, x, keys: (x.flatten(0, 1) @ keys.T).view(*x.shape[:2], -1).amax(1))
    fast = hal.compile(model, backend=graphs, dynamic=True)
    for batch, length, count in [(4, 8, 32), (4, 7, 30), (8, 5, 17)]:
        inputs = torch.randn(batch, length, WIDTH), torch.randn(count, WIDTH)
        assert_close(fast(*inputs), model(*inputs))
    assert fast.report.compilations == 1


def test_an_index_into_the_padding_is_refused_as_in_eager(graphs):
    fast = hal.compile(Parts(lambda self, x, index: x[:, index]), backend=graphs, dynamic=True)
    x = torch.randn(2, 5)
    assert_close(fast(x, torch.tensor([4, -5])), x[:, [4, 0]])
    for index in (5, -6):
        with pytest.raises(hal.HalError, match=r"(?i)out of (bounds|range)"):
            fast(x, torch.tensor([0, index]))


@given(st.integers(1, 10**6))
def test_steps_waste_little(size):
    assert (
        size
        <= LENGTHS.round_up(size)
        == LENGTHS.round_up(LENGTHS.round_up(size))
        <= max(size * 1.25, min(size + 31, size * 2))
    )
    assert steps_for_rows(size)[-1] == 1
    assert all(-size % step <= size / 8 for step in steps_for_rows(size))
