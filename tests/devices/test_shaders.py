"""The arithmetic that stands in for what shaders lack, run in PyTorch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from support.lowering import agrees, lowered, randn

SHADERS = {"route": "linalg-iree", "shaders": True}


def floats(**bounds):
    return st.lists(st.floats(allow_subnormal=False, **bounds), min_size=4, max_size=4)


@given(floats(width=32), floats(width=32))
@pytest.mark.slow
def test_the_remainder_is_exact(a, b):
    a, b = torch.tensor(a)[:, None], torch.tensor(b)
    (result,) = lowered(lambda a, b: [a.fmod(b)], a, b, **SHADERS).results
    assert_close(result, a.double().fmod(b.double()).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@given(floats(min_value=-800, max_value=800), floats())
def test_exp_and_log_in_float64(a, b):
    a, b = (torch.tensor(values, dtype=torch.float64) for values in (a, b))
    results = lowered(lambda a, b: [a.exp(), b.log()], a, b, **SHADERS).results
    assert_close(results, [a.exp(), b.log()], rtol=1e-14, atol=1e-320, equal_nan=True)


def test_sine_without_float64():
    x = torch.cat([randn(20000).clamp(-4, 4) * 2.0**bits for bits in (0, 5, 10, 15, 20)])
    found = lowered(lambda x: [x.sin(), x.cos()], x, has_float64=False, **SHADERS)
    assert all(node.meta["tensor_meta"].dtype != torch.float64 for node in found.nodes)
    assert_close(found.results, [x.sin(), x.cos()], rtol=0, atol=5e-7)


@given(*[st.tuples(st.integers(1, 3), st.integers(1, 3))] * 4, st.sampled_from([1, 2, 4]))
def test_a_convolution_as_a_product(taps, stride, padding, dilation, groups):
    def function(x, kernel):
        return [torch.conv2d(x, kernel, None, stride, [size - 1 for size in padding], dilation, groups)]

    agrees(function, randn(2, 4, 7, 8), randn(8, 4 // groups, *taps), **SHADERS)
