"""Properties of the lowering, with its primitives run by PyTorch; the conformance suite runs them natively."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import hal
from hal.conformance.case import Function, expect
from hal_mhlo.options import ROUTES
from support.lowering import agrees, lowered, randn

small = st.integers(1, 4)
NUMBERS = st.floats(-1e6, 1e6, width=32, allow_subnormal=False) | st.sampled_from([float("nan"), float("inf"), -0.0])


@given(st.integers(-(2**62), 2**62), st.integers(-50, 50).filter(bool))
def test_integer_division(a, b):
    agrees(lambda a, b: (a // b, a % b, a.fmod(b)), torch.tensor([a]), torch.tensor([b]))


@given(st.integers(3, 9), small, small, st.integers(0, 2), st.integers(1, 2), st.booleans(), st.booleans())
def test_pooling_windows(size, kernel, stride, padding, dilation, ceil, count_padding):
    assume(2 * padding <= kernel and dilation * (kernel - 1) < size)
    x = randn(1, 2, size, size + 1).round()
    agrees(lambda x: F.max_pool2d(x, kernel, stride, padding, dilation, ceil, return_indices=True), x)
    agrees(lambda x: [F.avg_pool2d(x, kernel, stride, padding, ceil, count_padding)], x)


@given(st.lists(NUMBERS, min_size=2, max_size=40), st.booleans(), st.booleans(), st.sampled_from(sorted(ROUTES)))
@settings(max_examples=30)
def test_sorting_is_stable_and_puts_nan_last(values, descending, wide, route):
    x = torch.tensor(values * 2, dtype=torch.float64 if wide else torch.float32)
    agrees(lambda x: x.sort(stable=True, descending=descending), x, route=route)
    count = max(len(x) // 8, 1)
    picked = lowered(lambda x: x.topk(count, largest=descending), x, route=route).results
    expect(picked, [part[:count] for part in x.sort(stable=True, descending=descending)])


@given(st.lists(NUMBERS, min_size=1, max_size=8), small, st.integers(0, 70), st.booleans(), st.randoms())
@settings(max_examples=30)
def test_the_top_of_a_long_row_is_the_start_of_its_stable_order(values, count, extra, largest, random):
    x = randn(2, 256 * count + extra).round() + random.choice([-10, 0, 10])
    for value in values * 2:
        x[random.randrange(2), random.choice([-1, random.randrange(x.shape[1])])] = value
    picked = lowered(lambda x: x.topk(count, largest=largest), x).results
    expect(picked, [part[:, :count] for part in x.sort(stable=True, descending=largest)])


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-2, 2), min_size=1, max_size=20), st.booleans())
@settings(max_examples=20)
def test_sorting_integers(values, descending):
    agrees(lambda x: (*x.sort(stable=True, descending=descending), x.mode().values), torch.tensor(values))


@given(st.integers(1, 9), st.integers(1, 20), st.sampled_from(["nearest", "nearest-exact", "bilinear", "bicubic"]))
def test_interpolation(size, new, mode):
    agrees(lambda x: [F.interpolate(x, (new, 5), mode=mode)], randn(1, 2, size, 4))


@given(st.lists(NUMBERS, min_size=2, max_size=8, unique=True))
@settings(max_examples=20)
def test_functions_that_are_spelt_out_for_iree(values):
    x = torch.tensor(values)
    agrees(lambda x: (x.sin(), x.cos(), x.atan2(x.flip(0)), x.pow(x.flip(0).round())), x, route="linalg-iree")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["erfc", "erfinv", "lgamma", "digamma"])
def test_special_functions(name, dtype):
    x = torch.cat([torch.linspace(-9.03, 9, 200), torch.linspace(-1, 1, 41), torch.tensor([1e-8, 1e4])]).to(dtype)
    (result,) = lowered(lambda x: [getattr(x, name)()], x).results
    rtol = 2e-5 if dtype == torch.float32 else 1e-9
    torch.testing.assert_close(result, getattr(x.double(), name)().to(dtype), rtol=rtol, atol=0, equal_nan=True)


def test_random_operators_follow_torchs_seed():
    model, x = (
        Function(lambda x: (x + torch.randn_like(x), torch.randn_like(x.t()), F.dropout(x, 0.5), torch.rand(3))),
        torch.ones(8, 9),
    )
    compiled = hal.compile(model, inputs=x)
    results = []
    for run in (compiled, model):
        torch.manual_seed(7)
        results.append([run(x), run(x)])
    expect(*results)


def test_cond_guards_only_the_branch_that_is_taken():
    def function(x, i):
        return torch.cond(i.max() < 3, lambda x, i: x[i] * 2, lambda x, i: x[i % 3] + 1, (x, i))

    compiled, x = hal.compile(Function(function), verify=False), torch.arange(3.0)
    assert [compiled(x, torch.tensor(i)).tolist() for i in ([0, 2], [4, 5])] == [[0, 4], [2, 3]]
    with pytest.raises(IndexError):
        compiled(x, torch.tensor([-9, 0]))
