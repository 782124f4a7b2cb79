import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import hal
from hal.conformance.case import Function, expect
from hal.conformance.cases.operators import EDGES
from hal.jobs.generate import sizes
from hal_mhlo.devices.machine import Workgroups
from support.devices import count_transfers, lesser_vulkan, narrow_gpt2
from support.generation import assert_generates_alike
from support.models import mlp

pytestmark = pytest.mark.usefixtures("llvmpipe")
X = torch.linspace(-1, 1, 8).view(2, 4)
ROUTES = ["stablehlo-iree", "linalg-iree"]


def agrees(function, *inputs, **config):
    """Twice, and without the verification that would move on to another route."""
    fast = hal.compile(Function(function), device="vulkan", inputs=inputs, verify=False, **config)
    expect([fast(*inputs), fast(*inputs)], [function(*inputs)] * 2)
    return fast


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_what_iree_or_the_driver_would_get_wrong(route):
    def function(image, kernel, edges, index):
        padded = F.pad(image, (1, 1, 1, 1), value=2.0) + 1
        arithmetic = edges * 0, edges - edges, 0 / edges, edges.fmod(0.3)
        return F.conv2d(image, kernel), padded, image.cumsum(0), image[0, 0].gather(0, index), arithmetic

    index = torch.randint(6, (5, 5), dtype=torch.int32)
    agrees(function, torch.randn(2, 4, 6, 6), torch.randn(6, 4, 3, 3), torch.tensor(EDGES), index, route=route)


@pytest.mark.parametrize("route", ROUTES)
def test_a_reduction_whose_result_is_broadcast(monkeypatch, route):
    def function(x, rows, weight):
        return x.softmax(1), (rows @ weight) * torch.arange(3.0).view(3, 1, 1)

    lesser_vulkan(monkeypatch, workgroups=Workgroups())
    agrees(function, torch.randn(2, 8, 4, 4), torch.randn(5, 8), torch.randn(8, 8), route=route)


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_widened_values_and_repeated_indices(route):
    def function(a, b, index):
        ones = torch.where(a > 0, 1, 0)
        return a @ b, ones.sum(0), ones.amax(2), torch.where(a > 0, 2.0, 3.0) @ b, a.index_put((index,), a[:3])

    agrees(function, torch.randn(8, 7, 7), torch.randn(8, 7, 16), torch.tensor([1, 3, 1]), route=route)


@pytest.mark.slow
def test_loops_longer_than_the_driver_allows():
    def function(x, y, index):
        return x.sum(), x.amax(1), x @ y, torch.zeros(5, 2).index_add(0, index, y)

    agrees(function, torch.rand(3, 70001), torch.rand(70001, 2), torch.randint(5, (70001,)))


def test_weights_are_uploaded_once_for_all_variants(monkeypatch):
    model, moved = nn.Linear(64, 32), count_transfers(monkeypatch)
    fast = hal.compile(model, device="vulkan")
    for rows in (1, 3, 1):
        expect(fast(x := torch.randn(rows, 64)), model(x))
    assert moved["in"].count(model.weight.nbytes) == 1


@pytest.mark.slow
def test_gpt2_generates_and_only_ids_masks_and_logits_cross(monkeypatch):
    monkeypatch.setattr(sizes, "_FIRST_CAPACITY", 64)
    model, ids = narrow_gpt2(), torch.arange(3, 63).view(1, -1)
    fast = hal.compile(model, device="vulkan")
    assert_generates_alike(fast, model, input_ids=ids, max_new_tokens=8)
    moved, seen = count_transfers(monkeypatch), []

    def record(ids, scores):
        seen.append((sorted(moved.pop("in")), sorted(moved.pop("out"))))
        return scores

    fast.generate(ids, max_new_tokens=8, logits_processor=[record])
    number, logits, layer = 8, 96 * 4, 128 * 32 * 4
    for length, (inward, outward) in enumerate(seen[1:], 61):
        mask = number * (64 if length <= 64 else 128)
        zeros = [layer] * 4 if length == 65 else []  # The longer cache, into which the tokens are copied on the device.
        once = [number] * 2 if length == 61 else []  # The cache's row, and the index of the step's last token.
        assert inward == [number] * 3 + once + [mask] + zeros  # The id, its position, and where the step starts.
        assert outward[1:] == [logits] and outward[0] <= 32  # Beside them, a flag for each check of an index.
    assert len(seen) == 8


def test_what_a_device_lacks_is_a_finding_before_compiling(monkeypatch):
    lesser_vulkan(monkeypatch, lacks=frozenset({"float64", "int64"}), largest_buffer=2**20)
    cases = [
        (nn.Linear(4, 3).double(), X.double(), "needs float64, which vulkan:0 lacks"),
        (nn.Embedding(5, 3), torch.tensor([1]), "needs int64, which vulkan:0 lacks"),
        (nn.Linear(1024, 1024), torch.ones(1, 1024), "a tensor of 4.0 MiB, and vulkan:0 binds at most 1 MiB"),
        (Function(lambda x: x[:, None] * x), torch.ones(1024), "a tensor of 4.0 MiB"),
    ]
    for model, example, why in cases:
        (problem,) = hal.check(model, device="vulkan", inputs=example).problems
        assert isinstance(problem, hal.UnsupportedOperatorError) and why in str(problem)
    model = nn.Sequential(nn.Embedding(5, 4), mlp()).eval()
    report = hal.compile(model, device="vulkan", inputs=torch.tensor([1, 4]), fallback=True).report
    assert report.verified and report.fallback_ops == ["aten.embedding.default"]


@pytest.mark.slow
def test_a_device_with_the_least_that_vulkan_allows(monkeypatch):
    lacks = frozenset({"float64", "int64", "float16", "bfloat16", "int16", "int8"})
    lesser_vulkan(monkeypatch, lacks=lacks, workgroups=Workgroups())
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.GELU(), nn.AvgPool2d(2), nn.LayerNorm(4)]
    model = nn.Sequential(*layers, nn.Softmax(1), Function(lambda x: (x * 1e5).sin() * 1e-9 + x**1.5 + (x > 0.1)))
    assert hal.compile(model.eval(), device="vulkan", inputs="float32[2,3,8,8]").report.verified


@pytest.mark.slow
def test_float64_functions_that_shaders_lack():
    values = torch.cat(
        [torch.tensor([*EDGES, 700, -700, 1e300, 1e-300], dtype=torch.float64), torch.randn(40).double()]
    )
    fast = hal.compile(Function(lambda x: (x.exp(), x.log())), device="vulkan", inputs=values)
    torch.testing.assert_close(fast(values), (values.exp(), values.log()), rtol=1e-14, atol=0, equal_nan=True)


@pytest.mark.slow
def test_memory_between_operators_past_one_binding():
    """Each tensor fits llvmpipe's 128 MiB, and together they do not."""
    size = 4096
    weights = [torch.randn(8, size) for _ in range(3)]
    agrees(lambda x, a, b, c: ((x @ a) * (x @ b) * (x @ c)).sum(1), torch.randn(size, 8), *weights)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minilm", "gpt2", "resnet"])
def test_models_verify(name):
    if name == "minilm":
        model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        inputs = {"input_ids": "int64[1,32]", "attention_mask": "int64[1,32]"}
    elif name == "gpt2":
        model, inputs = narrow_gpt2(), {"input_ids": "int64[2,16]"}
    else:
        config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32, 64, 128], depths=[1, 2, 2, 1])
        model, inputs = transformers.ResNetForImageClassification(config), {"pixel_values": "float32[2,3,64,64]"}
    report = hal.compile(model.eval(), device="vulkan", inputs=inputs).report
    assert (report.verified, report.device, report.rejected_routes) == (True, "vulkan:0", {})
