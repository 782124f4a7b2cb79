"""hal's own kernels against eager, with the tiles of every kind of CPU. LLVM makes this CPU's code for each."""

import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from llvmlite import binding
from torch.nn import functional as F
from torch.testing import assert_close

from hal.conformance.case import expect
from hal_mhlo.expansions import convolving
from hal_mhlo.fusing import attention, images, products, rows
from hal_mhlo.kernels import formulas, llvm, specs, team
from hal_mhlo.kernels.formulas import row_mask
from hal_mhlo.kernels.specs import AVX2, AVX512, NEON, PLAIN, UNCHANGED, Axis, Rows, Step, View
from support.chains import CHAINS, values_along
from support.commands import run_python
from support.kernels import run_kernel
from support.lowering import lowered, randn

CPUS = st.sampled_from([AVX2, AVX512, AVX512._replace(streams=1), NEON, PLAIN])
few = settings(max_examples=25)


@pytest.fixture(autouse=True, scope="module")
def small_ones_too():
    with pytest.MonkeyPatch.context() as patch:
        for module in (attention, convolving, products):
            patch.setattr(module, "LEAST_WORK", 0)
        patch.setattr(products, "LEAST_WEIGHTS", 0)
        patch.setattr(images, "_LEAST_WORK", 0)
        patch.setattr(rows, "LEAST_ELEMENTS", 0)
        yield


def checked(function, *inputs, cpu=AVX2, **options):
    result = lowered(function, *inputs, kernels=cpu, **options)
    expect(result.results, list(function(*inputs)))
    return result


def integers(*shape):
    return (randn(*shape) * 50).clamp(-127, 127).to(torch.int8)


def sizes(*edges):
    return st.one_of(st.integers(1, 20), st.sampled_from(edges))


@pytest.mark.slow
@settings(max_examples=50)
@given(
    CPUS,
    st.tuples(sizes(64, 201, 403), sizes(64, 385, 1030), sizes(64, 97, 530)),
    st.sampled_from(["packed", "lent", "computed", "bfloat16", "int8", "int8 and 16-bit activations"]),
    st.booleans(),
)
def test_a_product_with_its_bias_activation_and_residual_is_one_kernel(cpu, shape, kind, is_transposed):
    def layer(x, residual, weights, scale, bias):
        weights = weights.float().T if is_transposed else weights.float()
        return [F.gelu(x @ (weights * scale if "int8" in kind else weights) + bias) + residual]

    (height, depth, width), rounds = shape, "16-bit" in kind
    weights = (integers if "int8" in kind else randn)(*((width, depth) if is_transposed else (depth, width)))
    inputs = (
        randn(height, depth) / depth**0.5,
        randn(height, width),
        weights.bfloat16() if kind == "bfloat16" else weights,
    )
    options = {"weights": 2 if kind == "computed" else 3, "lent": kind == "lent", "quantized": rounds}
    result = checked(layer, *inputs, randn(width).abs() / 50, randn(width), cpu=cpu, **options)
    assert result.kernels == ["Rounding"] * (rounds and cpu.multiplies_pairs) + ["Product"]
    assert not result.shapes("add") and (kind != "packed" or result.specs[0].packed)


@few
@given(CHAINS, CHAINS)
def test_kernels_read_through_any_rearrangement_and_keep_what_others_need(before, after):
    def chain(x):
        x = values_along(before, x)[-1]
        values = values_along(after, x @ randn(x.shape[-1], 18))
        return [values[-1], values[1]]

    assert "Product" in checked(chain, randn(2, 4, 18)).kernels


@pytest.mark.parametrize("leaks", [False, True])
def test_rows_that_a_mask_discards_are_skipped_unless_something_else_reads_them(leaks):
    def layer(x, mask, weights):
        product = x @ weights + 1
        return [torch.where(mask, product, 0).tanh() + (product if leaks else 1)]

    mask = (torch.arange(60) % 30 < 11)[:, None]
    (spec,) = checked(layer, randn(60, 400), mask, randn(400, 40) / 20, weights=1).specs
    assert (row_mask(spec.formula) is None) == leaks


@pytest.mark.parametrize("height", [1, 9])
def test_sums_of_int8_do_not_overflow_and_nothing_that_is_not_finite_is_lost(height):
    def layer(x, weights, scale):
        return [F.linear(x, weights.float() * scale)]

    weights, scale = torch.tensor([[127], [-128]], dtype=torch.int8).repeat(1, 5000), torch.ones(2, 1)
    for first, rest in [(-1.0, -1.0), (1e32, 1e32), (1e-30, 0.0), (0.0, 0.0), (math.inf, 1.0), (math.nan, 1.0)]:
        x = torch.full((height, 5000), rest).index_fill(1, torch.tensor([700]), first)
        (got,), (wanted,) = (
            lowered(layer, x, weights, scale, weights=2, kernels=AVX2, quantized=True).results,
            layer(x, weights, scale),
        )
        assert torch.equal(got.isfinite(), wanted.isfinite())
        assert_close(got[got.isfinite()], wanted[got.isfinite()], rtol=1e-4, atol=0)


def test_a_product_of_two_int8_matrices_is_a_kernel_too():
    result = checked(lambda a, b: [torch._int_mm(a, b.T).float()], integers(20, 300), integers(24, 300), weights=1)
    assert result.kernels == ["Rounding", "Product"]


def test_bfloat16_is_left_to_a_cpu_that_multiplies_it():
    x, weights = randn(9, 40).bfloat16().float(), randn(40, 30).bfloat16().float()
    for cpu, kernels in ((AVX512, ["Product"]), (AVX512._replace(multiplies_bfloat16=True), [])):
        assert checked(lambda x, w: [x @ w], x, weights, cpu=cpu, weights=1, bfloat16=True).kernels == kernels


pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


@few
@given(CPUS, pairs, pairs, pairs, pairs, st.sampled_from([(3, 5, 1), (24, 20, 2), (37, 37, 37)]), st.booleans())
def test_convolutions(cpu, taps, stride, padding, dilation, channels, is_int8):
    def layer(x, weights, scale, bias):
        weights = weights.float() * scale if is_int8 else weights
        return [F.conv2d(x, weights, bias, stride, [margin - 1 for margin in padding], dilation, groups).relu()]

    inputs, outputs, groups = channels
    weights = (integers if is_int8 else randn)(outputs, inputs // groups, *taps)
    tensors = randn(2, inputs, 8, 11), weights, randn(outputs, 1, 1, 1), randn(outputs)
    result = checked(layer, *tensors, cpu=cpu, weights=3, quantized=is_int8)
    assert result.kernels[-1] == ("Stencil" if groups == inputs else "Product")


@settings(max_examples=8)
@given(CPUS, st.integers(15, 23), st.integers(15, 23), st.integers(0, 2), st.sampled_from([(32, 33), (41, 272)]))
def test_winograd(cpu, height, width, padding, channels):
    tensors = randn(2, channels[0], height, width), randn(channels[1], channels[0], 3, 3), randn(channels[1])
    result = checked(lambda x, w, b: [F.conv2d(x, w, b, padding=padding).relu()], *tensors, cpu=cpu, weights=2)
    assert result.kernels == ["ToTiles", "Product", "FromTiles"] and result.specs[-1].formula != UNCHANGED


@few
@given(CPUS, pairs, pairs, st.booleans(), st.sampled_from([8, 45, 300]), st.sampled_from([F.max_pool2d, F.avg_pool2d]))
def test_pooling(cpu, taps, stride, ceil_mode, channels, pool):
    x = randn(2, channels, 7, 10)
    x[0, :3, 2, 3] = torch.tensor([math.nan, math.inf, -math.inf])
    result = checked(lambda x: [pool(x, taps, stride, [n // 2 for n in taps], ceil_mode=ceil_mode)], x, cpu=cpu)
    assert result.kernels == ["Stencil"]


@pytest.mark.slow
@few
@given(
    CPUS,
    st.tuples(sizes(131), sizes(257, 600), st.sampled_from([1, 20, 64]), st.sampled_from([1, 20, 64])),
    st.sampled_from(["none", "causal", "boolean", "additive", "a cache", "the lowest float"]),
    st.sampled_from([1, 2, 4]),
)
def test_attention(cpu, shape, masking, shared):
    def attend(query, key, value, mask):
        mask = None if masking in ("none", "causal") else mask
        heads = [x.transpose(1, 2) for x in (query, key, value)]
        op, options = (
            torch.ops.aten.scaled_dot_product_attention.default,
            {"is_causal": masking == "causal", "enable_gqa": True},
        )
        return [
            query.tracer.apply(op, [*heads, mask], options) if hasattr(query, "tracer") else op(*heads, mask, **options)
        ]

    queries, keys, depth, width = shape
    mask = randn(2, 1, queries, keys)
    mask = mask if masking == "additive" else (mask > -0.5) & (torch.arange(queries)[:, None] != 3)
    if masking in ("a cache", "the lowest float"):
        mask = mask & (torch.arange(keys) < keys // 2) & (torch.arange(keys) > keys // 8)
        mask = mask if masking == "a cache" else torch.where(mask, 0, torch.finfo(torch.float32).min)
    tensors = randn(2, queries, 4, depth), randn(2, keys, shared, depth), randn(2, keys, shared, width) + 1, mask
    assert checked(attend, *tensors, cpu=cpu).kernels == ["Attention"]


def test_causal_attention_averages_in_rows_that_see_only_padding():
    op, x = torch.ops.aten.scaled_dot_product_attention.default, randn(2, 2, 70, 8)
    mask = torch.where(torch.arange(70) < 40, torch.finfo(torch.float32).min, 0).expand(2, 1, 1, 70)
    result = lowered(lambda x, mask: [x.tracer.apply(op, [x, x, x, mask], {"is_causal": True})], x, mask, kernels=AVX2)
    expect(result.results, [op(x, x, x, mask + torch.full((70, 70), -math.inf).triu(1))])


@few
@given(CPUS, st.integers(5, 20), sizes(64, 530), sizes(97), st.sampled_from(["float32", "bfloat16", "int8"]))
def test_in_a_decode_step_a_row_s_product_has_the_same_bits_in_any_batch(cpu, height, depth, width, dtype):
    weights = integers(width, depth) if dtype == "int8" else randn(width, depth).to(getattr(torch, dtype))
    options = {"cpu": cpu, "weights": 1, "lent": True, "decodes": True, "quantized": dtype == "int8"}
    assume(depth > 1 and width > 1)
    x = randn(height, depth) / 50
    whole, last = (checked(lambda x, w: [x @ w.float().T], rows, weights, **options) for rows in (x, x[-1:]))
    assert torch.equal(whole.results[0][-1:], last.results[0]) and whole.kernels[-1] == "Product"


@few
@given(
    CPUS,
    st.lists(st.integers(0, 4), min_size=1, max_size=4),
    sizes(70),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_attention_reads_its_rows_of_a_cache_where_they_lie(cpu, slots, capacity, dtype):
    def attend(query, cache, new, slots):
        cache = cache.flatten(0, 2).index_put((slots[:1] * capacity,), new).view(cache.shape)
        operands, op = [query, *[cache.index_select(0, slots)] * 2], torch.ops.aten.scaled_dot_product_attention.default
        return [query.tracer.apply(op, operands, {}) if hasattr(query, "tracer") else op(*operands)]

    inputs = [randn(*shape).to(dtype) for shape in [(len(slots), 2, 3, 8), (5, 2, capacity, 8), (1, 8)]]
    result = checked(attend, *inputs, torch.tensor(slots), cpu=cpu)
    assert result.kernels == ["Attention"] and not result.shapes("index_select")


@few
@given(CPUS, sizes(64), st.lists(st.integers(0, 6), min_size=2, max_size=5))
def test_rows_of_16_bits_are_written_in_place(cpu, columns, indices):
    rows, expected = torch.randint(999, (len(indices), columns)).short(), torch.full((7, columns), -77).short()
    operands = expected, torch.tensor(indices), rows
    written = run_kernel(specs.Writing(*rows.shape), cpu, operands, expected)
    for index, row in zip(indices, rows):
        expected[index] = row
    assert torch.equal(written, expected)


NORMS = {
    "layer": lambda x, w: F.layer_norm(x + 100, w.shape, w, w),
    "rms": lambda x, w: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w,
    "softmax": lambda x, w: torch.where(w > 1, -math.inf, x * 40).softmax(-1),
}


@few
@given(CPUS, sizes(700), st.integers(16, 70), st.sampled_from(sorted(NORMS)), st.sampled_from([0, math.nan]))
def test_norms_and_softmax(cpu, height, width, name, special):
    x = randn(2, height, width)
    x[1, 0, -1] = special
    assume((randn(width) <= 1).any())
    assert checked(lambda x, w: [NORMS[name](x, w)], x, randn(width), cpu=cpu, weights=1).kernels == ["Rows"]


@pytest.mark.parametrize("name", ["exp", "sigmoid", "tanh", "erf"])
def test_functions_are_within_three_units_in_the_last_place(name):
    sizes = torch.cat(
        [torch.logspace(-37, 38, 20_000), torch.linspace(0, 110, 200_000), torch.tensor([math.inf, math.nan])]
    )
    x = torch.cat([sizes, -sizes])
    formula = Step("load", (View(0, "float32", ((), (), (Axis(len(x), 1),))),)), Step(name, (0,))
    got, exact = run_kernel(Rows((1, 1, len(x)), formula), AVX2, [x], x), getattr(x.double(), name)()
    assert_close(got, exact.float(), rtol=3 * 2**-23, atol=2e-38, equal_nan=True)


@pytest.mark.parametrize(
    ("cpu", "triple", "name", "instructions"),
    [
        (AVX2, "x86_64-linux-gnu", "haswell", ["vfmadd", "vpmaddwd"]),
        (AVX512, "x86_64-linux-gnu", "skylake-avx512", ["vfmadd", "vpmaddwd", "zmm"]),
        (NEON, "aarch64-linux-gnu", "neoverse-n1", ["fmla"]),
        (PLAIN, "x86_64-linux-gnu", "x86-64", ["mulps"]),
    ],
)
def test_each_kind_of_cpu_gets_its_own_instructions(cpu, triple, name, instructions):
    def layers(x, floats, int8, scale):
        return [F.linear(x @ floats, int8.float() * scale)]

    class Listing:
        """A target machine whose object file is its assembly."""

        def __getattr__(self, attribute):
            return (
                (lambda module: machine.emit_assembly(module).encode())
                if attribute == "emit_object"
                else getattr(machine, attribute)
            )

    binding.initialize_all_targets(), binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(name)
    result = checked(
        layers, randn(12, 64), randn(64, 64), integers(64, 64), randn(64, 1), cpu=cpu, weights=3, quantized=True
    )
    module = llvm.kernel_module([(spec, 3) for spec in result.specs], cpu)
    assert all(each.encode() in llvm.machine_code(module, Listing()) for each in instructions)
    assert b"sched_yield" in llvm.machine_code(team.team_module(), machine)


def test_kernels_have_the_operators_that_lowering_puts_in_formulas():
    assert (formulas.OPERATORS.keys(), formulas.REDUCTIONS.keys()) == (specs.POINTWISE, specs.REDUCING)


def test_lowering_and_loading_import_no_llvmlite():
    assert run_python("import sys, hal_mhlo.compiling; print('llvmlite' in sys.modules)").out == "False\n"
