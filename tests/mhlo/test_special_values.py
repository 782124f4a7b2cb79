"""NaN, infinities, huge numbers and subnormal ones go where they go in eager, on every path that size selects."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import hal
from hal.conformance.case import Subject, expect
from hal.conformance.cases import large
from hal_mhlo.kernels.specs import AVX2, AVX512, NEON, Attention
from support.generation import llama, prompt
from support.lowering import agrees, lowered, randn
from support.models import Function

NOT_FINITE = [math.nan, math.inf, -math.inf]
TINY = torch.finfo(torch.float32).tiny


def executables(fast):
    return [variant.executable for variant in fast._own.variants.table.variants.values()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kernels", "in_xla"),
    [
        ("reductions", set(), "reduce("),
        ("products", {"Product", "Rows"}, "__ynn_fusion"),
        ("windows", {"ToTiles", "FromTiles", "Stencil"}, "reduce("),
        ("attention", {"Attention"}, "custom-call("),
        ("attention", None, "while("),
        ("subnormals", {"ToTiles", "Product", "FromTiles", "Rows"}, "__ynn_fusion"),
    ],
)
def test_the_large_conformance_cases_reach_the_paths_that_size_selects(name, kernels, in_xla):
    subject = Subject({"backend": "mhlo", "route": "stablehlo-xla", "options": {"kernels": kernels is not None}})
    next(case for case in large.CASES if case.name == f"large/{name}").run(subject)
    (executable,) = executables(*subject.compiled)
    assert {type(spec).__name__ for spec, _ in executable._interface.kernels} == (kernels or set())
    assert in_xla in executable._runtime.programs[0].executable.hlo_modules()[0].to_string()


def test_large_reductions_keep_a_nan():
    model = Function(lambda x: (x.min(), x.amax(0), x.argmax(1), F.hardtanh(x).sum(), x.double().relu().mean(1)))
    x = randn(8, 1024)
    fast = hal.compile(model, inputs=x, route="stablehlo-xla")
    x[5, 700] = math.nan
    expect(fast(x), model(x))


def test_the_best_of_a_long_row_is_its_first_nan_or_the_first_of_equals():
    x = randn(6, 9000).round()
    x[1], x[2], x[3, [300, 8999]], x[4, 8999], x[5, 8999] = -math.inf, math.inf, math.nan, 99, -99

    def function(x):
        return [*x.max(1), *x.min(-1, keepdim=True), x.argmax(), x[4:].argmin()]

    expect(lowered(function, x).results, function(x))


def test_a_sine_that_several_layers_use_is_computed_once():
    model = Function(lambda angles, *layers: [layer * (angles.cos() * 0.5)[:, None] for layer in layers])
    inputs = [randn(4, 8) * 9, *(randn(4, 3, 8) + number for number in range(3))]
    inputs[0][0, :3] = torch.tensor([0, math.pi, math.inf])
    fast = hal.compile(model, route="stablehlo-xla")
    expect(fast(*inputs), model(*inputs))
    (executable,) = executables(fast)
    assert executable._runtime.programs[0].executable.hlo_modules()[0].to_string().count(" cosine(") == 1


@pytest.mark.parametrize(("dims", "length"), [([2], 20), ([1, 2], 16), ([0, 2], 20), ([1], 640)])
def test_only_short_rows_are_reduced_element_by_element(dims, length):
    x = randn(3, 8, 640)
    result = lowered(lambda x: [x.amax(dims), x.sum(dims)], x)
    expect(result.results, [x.amax(dims), x.sum(dims)])
    last = [node for node in result.nodes if "amax" in str(node.target)][-1]
    assert last.args[0].meta["tensor_meta"].shape[-1] == length


@pytest.mark.parametrize("route", ["stablehlo-xla", "linalg-iree"])
def test_every_thread_computes_with_subnormal_numbers(route):
    """Independent results start at once, each large enough to be shared among the threads."""

    def function(x, exponents, wide):
        functions = [x.log(), x.rsqrt(), exponents.exp().log(), exponents.softmax(0).log(), wide.log(), wide * 3]
        return [*functions, *(x[start:] * 1e38 for start in range(12))]

    x, exponents = (torch.rand(2**17) + 0.1) * TINY / 8, torch.tensor([0.0, -88, -92, -95, -200])
    inputs = x, exponents, torch.tensor([1e-310, 1.0], dtype=torch.float64)
    fast = hal.compile(Function(function), route=route, verify=False)
    before = torch.get_num_threads()
    try:
        for threads in (3, 1):
            torch.set_num_threads(threads)
            for _ in range(5):
                assert_close(fast(*inputs), function(*inputs), rtol=1e-4, atol=0)
        torch.set_flush_denormal(True)
        fast(*inputs)
        assert not (x[:4] * 2).any()  # The caller's own setting is as it was.
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)


def test_a_sigmoid_in_a_kernel_has_subnormal_results():
    x = torch.linspace(-90, -85, 2**15).view(-1, 64)
    result = lowered(lambda x: [x.sigmoid() + x.amax(1, keepdim=True) * 0], x, kernels=AVX2)
    assert result.kernels == ["Rows"]
    assert_close(result.results[0], x.sigmoid(), rtol=1e-4, atol=0)


def test_xla_does_not_regroup_arithmetic():
    def function(x):
        scaled = x * 1e30 * 1e30, x * 1e-30 * 1e-30, x * 2.0**20 / 2.0**20, x / 2.0**-130
        return *scaled, x + 1.5 * 2**23 - 1.5 * 2**23, (x * x).sqrt(), x / (2 * x) / (3 * x), x / x.flip(0).sqrt()

    x = torch.tensor([1e-39, 1e-30, 0.3, 2.6, 1e35, math.inf, 0, 1e-20])
    fast = hal.compile(Function(function), route="stablehlo-xla", verify=False)
    assert_close(fast(x), function(x), rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize(("cpu", "outputs", "padding"), [(AVX2, 33, 1), (AVX512, 272, 0), (NEON, 32, 2)])
def test_winograd_keeps_a_special_pixel_to_its_neighbours(cpu, outputs, padding):
    """Each picture has one kind: a lone pixel, a region with no data, or a pixel among zeros or among tiny numbers."""
    x, weights = randn(9, 35, 19, 18), randn(outputs, 35, 3, 3) / 18
    x[7], x[8] = 0, x[8] * 1e-9
    x[:5, 34, 8, 7] = torch.tensor([*NOT_FINITE, -3e38, 1e6])
    x[5, 0, 18, 17], x[6, :, :10], x[7, 3, 4, 4], x[8, 3, 4, 4] = math.nan, -1e7, 1e9, 1
    result = lowered(lambda x, w: [F.conv2d(x, w, padding=padding)], x, weights, weights=1, kernels=cpu)
    assert result.kernels == ["ToTiles", "Product", "FromTiles"]
    exact, size = (
        F.conv2d(a.double(), b.double(), padding=padding) for a, b in [(x, weights), (x.abs(), weights.abs())]
    )
    error = (result.results[0] - exact).abs()
    assert_close(result.results[0][~exact.isfinite()].double(), exact[~exact.isfinite()], equal_nan=True)
    assert (error <= 1e-4 * size)[exact.isfinite()].all()


def test_winograd_computes_no_tile_of_an_ordinary_image_again(monkeypatch):
    """With the weights of the direct convolution spoilt, a tile that used them would be NaN."""
    monkeypatch.setattr("hal_mhlo.fusing.images.prepared", lambda weights: weights * math.nan)
    x, weights = randn(2, 32, 18, 18).relu() * 20, randn(32, 32, 3, 3)
    x[0, :, 6:], x[1, 0, 5, 5] = 0, 1e9
    (result,) = lowered(lambda x, w: [F.conv2d(x, w, padding=1)], x, weights, weights=1, kernels=AVX2).results
    assert [int(picture[0].isnan().sum()) for picture in result] == [0, 16]


@pytest.mark.parametrize("kernels", [AVX2, None])
@pytest.mark.parametrize("masking", ["boolean", "lowest float", "causal"])
@pytest.mark.parametrize("queries", [16, 300])
def test_a_mask_hides_no_nan_in_attention(kernels, masking, queries):
    query, (key, value), shown = randn(1, 4, queries, 16), randn(2, 1, 4, 300, 16), torch.arange(300)[None] < 100
    key[0, 0, 290, 3], value[0, 1, 290, 3], value[0, 2, 290, 3] = math.nan, math.nan, math.inf
    masks = {"boolean": [shown], "lowest float": [torch.where(shown, 0, torch.finfo().min)], "causal": []}[masking]
    op, options = torch.ops.aten.scaled_dot_product_attention.default, {"is_causal": masking == "causal"}
    result = lowered(
        lambda *args: [args[0].tracer.apply(op, args, options)], query, key, value, *masks, kernels=kernels
    )
    assert result.kernels == ["Attention"] * bool(kernels)
    expect(result.results, [op(query, key, value, *masks, **options)])


@pytest.mark.slow
def test_generation_does_not_read_the_unused_slots_of_its_cache():
    fast = hal.compile(llama(hidden_size=256, num_hidden_layers=1), cache=False)
    fast.generate(**prompt(40), max_new_tokens=2, do_sample=False)
    specs = [spec for each in executables(fast) for spec, _ in each._interface.kernels if isinstance(spec, Attention)]
    assert specs and all(spec.is_cached for spec in specs)


def test_int8_products_keep_an_infinity_s_sign_and_tiny_numbers():
    def layer(x, weights, scale):
        return [F.linear(x, weights.float() * scale)]

    x, weights = randn(8, 256), (randn(64, 256) * 40).to(torch.int8)
    x[:3, 9], x[3] = torch.tensor(NOT_FINITE), x[3] * 1e-35
    inputs = x, weights, torch.full((64, 1), 0.01)
    result = lowered(layer, *inputs, weights=2, kernels=AVX2, quantized=True)
    assert result.kernels == ["Rounding", "Product"]
    assert_close(result.results[0][:4], layer(*inputs)[0][:4], rtol=0, atol=1e-36, equal_nan=True)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_sampling_outside_an_image_does_not_read_its_first_pixel(mode):
    x, grid = randn(2, 2, 5, 6).double(), randn(2, 9, 9, 2).double() * 2
    x[0, 0, 0, 0], grid[1, 0, :3, 0] = math.nan, torch.tensor(NOT_FINITE)
    settings = [(padding, corners) for padding in ("zeros", "border", "reflection") for corners in (False, True)]
    agrees(lambda x, grid: [F.grid_sample(x, grid, mode, *each) for each in settings], x, grid)


@pytest.mark.parametrize("value", NOT_FINITE[:2])
def test_interpolation_spreads_a_special_pixel_as_far_as_eager_does(value):
    def resized(x):
        return [
            nn.Upsample((15, 15), mode="bilinear", align_corners=True)(x),
            F.interpolate(x, scale_factor=3, mode="bicubic"),
            F.interpolate(x, (3, 5), mode="bilinear", antialias=True),
        ]

    x = randn(1, 2, 8, 8)
    x[0, 0, 4, 4] = value
    agrees(resized, x)


def test_a_bag_s_maximum_keeps_only_the_nan_of_its_first_row():
    table, ids = randn(4, 3), torch.tensor([0, 1, 2, 1, 0, 3, 1, 2])
    table[1, 1] = math.nan
    agrees(
        lambda table, ids: [
            torch.embedding_bag(table, ids, torch.tensor([0, 3, 5]), False, 2, False, None, False, 3)[0]
        ],
        table,
        ids,
    )
