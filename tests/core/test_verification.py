import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hal
from hal.conformance.case import Function
from hal.verify.tolerance import TOLERANCES, compare
from support.models import mlp


def compile_with(site, results, model=None, inputs="float32[8,4]", **config):
    site.backend("acme", f"import torch\ndef alter(results, inputs, request): return {results}")
    return hal.compile(model or mlp(), backend="acme", inputs=inputs, **config)


@pytest.mark.parametrize(
    ("results", "said"),
    [
        ("[results[0] * 1.01]", "differs"),
        ("[results[0] + 0.01 * results[0].abs().mean()]", "differs"),
        ("[results[0] * torch.nan]", "differs"),
        ("[results[0].double()]", "dtype"),
        ("[results[0][:1]]", "shape"),
        ("results * 2", "2 tensors"),
        ("request.module(*request.inputs)", "second input"),
    ],
)
def test_wrong_backend_fails(site, results, said):
    with pytest.raises(hal.VerificationError, match=said):
        compile_with(site, results)


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_tolerance_follows_the_output_scale(site, scale):
    model = Function(lambda x: x * scale)
    assert compile_with(site, "[results[0] * (1 + 1e-5)]", model).report.verified


@given(st.integers(-20, 20), st.sampled_from([0.0, -1e9, float("-inf")]), st.integers(0, 1000))
def test_one_percent_is_seen_at_any_scale_beside_masked_values(exponent, filler, seed):
    values = torch.randn(40, generator=torch.Generator().manual_seed(seed)) * 10.0**exponent
    if abs(filler) and exponent > 7:
        filler = float("-inf")
    padding = torch.full((200,), filler)
    expected, rtol = torch.cat([values, padding]), TOLERANCES[torch.float32]
    assert compare(torch.cat([values * 1.01, padding]), expected, rtol, None).wrong
    assert not compare(torch.cat([values * (1 + 1e-5), padding]), expected, rtol, None).wrong


def test_large_integers_must_be_exact(site):
    with pytest.raises(hal.VerificationError):
        compile_with(site, "[results[0] + 1]", Function(lambda x: x + 2**60), "int64[4]")


def test_user_tolerance_replaces_the_default(site):
    assert compile_with(site, "[results[0] * 1.01]", rtol=0.02).report.verified
    with pytest.raises(hal.VerificationError):
        hal.compile(mlp(), backend="acme", inputs="float32[8,4]", rtol=0.001, atol=0)


def test_a_more_precise_answer_than_eagers_passes(site):
    cancelling = Function(lambda x: (x + 3000) - 3000 - x * 0.999)
    assert compile_with(site, "[(inputs[0].double() * 0.001).float()]", cancelling).report.verified


def test_lower_precision_keeps_the_models_dtypes():
    model, x = mlp(), torch.randn(8, 4)
    compiled = hal.compile(model, backend="torch", device="cpu", inputs=x, precision="bfloat16")
    assert compiled.report.verified
    assert compiled(x).dtype == model[0].weight.dtype == torch.float32
    assert 0 < (compiled(x) - model(x)).abs().max() < 0.05


def test_second_input_that_eager_rejects_is_reported():
    def sorted_only(x):
        assert (x.diff() >= 0).all(), "unsorted"
        return x * 2

    report = hal.compile(Function(sorted_only), backend="torch", inputs=torch.arange(9)).report
    assert report.verified
    assert "skipped" in report.second_input
    assert "unsorted" in report.second_input


def test_model_that_is_random_in_eval_is_not_called_verified():
    state = torch.get_rng_state()
    model = Function(lambda x: nn.functional.dropout(x, training=True))
    report = hal.compile(model, backend="torch", inputs="float32[9]").report
    assert report.verified is None
    assert "random" in report.reason
    assert torch.get_rng_state().equal(state)


ITERATORS = [
    lambda: (number for number in itertools.count(1)),
    lambda: itertools.count(1),
    lambda: itertools.cycle([1, 2]),
]


@pytest.mark.parametrize("make", ITERATORS)
def test_state_in_an_iterator_is_followed_or_refused(traced, make, tmp_path):
    numbers, x = make(), torch.ones(2)
    model = Function(lambda x: x * next(numbers))
    with pytest.raises(hal.CompileError, match="python-state"):
        hal.compile(model, backend=traced, inputs=x)
    compiled = hal.compile(model, backend="torch", inputs=x)
    assert compiled.report.verified is None and "keeps state" in compiled.report.reason
    assert not torch.equal(compiled(x), compiled(x))
    with pytest.raises(hal.ArtifactError, match="iterator"):
        compiled.save(tmp_path / "model.hal")


def test_a_backend_that_runs_python_refuses_only_the_calls_whose_result_has_another_structure():
    model, x = Function(lambda x: (x + 1, "small" if x.abs().max() < 5 else "large")), torch.ones(8)
    compiled = hal.compile(model, backend="torch", inputs=x)
    assert compiled.report.verified and compiled(x * 2)[1] == "small"
    with pytest.raises(hal.CompileError, match="data-dependent"):
        compiled(x * 9)
