"""What mhlo makes for a GPU, run by XLA on the CPU and compared with eager."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import hal
from gpu.attention_masks import attention_inputs, every_mask, exact_attention
from hal_mhlo.devices.machine import Machine
from hal_mhlo.options import PLAIN_XLA, XLA
from hal_mhlo.rules import attention
from hal_mhlo.runtimes import xla_compiler
from support.accelerators import lower_as_for_an_h100
from support.generation import llama, new_tokens, prompt, text
from support.lowering import randn
from support.models import Function

pytestmark = pytest.mark.slow

HERE = {"route": XLA, "cache": False}
H100 = {"target": "cuda:sm_90", "route": XLA, "verify": False}


@pytest.fixture
def cudnn_calls(monkeypatch):
    return lower_as_for_an_h100(monkeypatch)


def products(text):
    """The dtypes of each product's and convolution's operands and result."""
    lines = re.findall(r"stablehlo\.(?:dot|dot_general|convolution)\b.*", text)
    return [" ".join(re.findall(r"x(\w?f\d+)>", line)) for line in lines]


def assert_attends_as_eager(inputs):
    fast = hal.compile(Function(every_mask), inputs=inputs, verify=False, **HERE)
    assert_close(fast(*inputs), exact_attention(inputs), rtol=0.02, atol=0.02)
    return fast


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_cudnn_gives_eager_s_attention_for_every_kind_of_mask(cudnn_calls, dtype):
    assert_attends_as_eager(attention_inputs(dtype))
    forms = [(form.is_causal, form.has_bias) for _, form in cudnn_calls]
    assert forms == [(False, False), (True, False), *[(False, True)] * 4, (True, True), *[(False, True)] * 4]


@pytest.mark.parametrize(("dtype", "features"), [(torch.float32, 8), (torch.bfloat16, 12)])
def test_attention_that_cudnn_does_not_take_is_plain_products(cudnn_calls, dtype, features):
    text = assert_attends_as_eager(attention_inputs(dtype, features)).ir("xla")
    assert not cudnn_calls and "while" not in text
    assert {kinds.split()[0] for kinds in products(text)} == {"f32" if dtype == torch.float32 else "bf16"}


def test_too_many_scores_are_computed_in_bands(cudnn_calls, monkeypatch):
    monkeypatch.setattr(attention, "_MOST_AT_ONCE_ON_ACCELERATOR", 2 * 4 * 4 * 4)
    assert "while" in assert_attends_as_eager(attention_inputs(torch.float32)).ir("xla")


def test_convolutions_of_every_kind_are_one_operation(cudnn_calls):
    torch.manual_seed(0)
    layers = nn.ModuleList([
        nn.Conv1d(4, 6, 3, 2, 2, dilation=2, groups=2),
        nn.Conv2d(4, 4, (3, 2), (1, 2), (0, 1), groups=4, bias=False),
        nn.Conv3d(4, 2, 2, padding=1),
        nn.ConvTranspose1d(4, 6, 2, 3, 2, 1, groups=2),
        nn.ConvTranspose2d(4, 3, (3, 1), (2, 3), (1, 0), (1, 2), dilation=(2, 1)),
        nn.ConvTranspose3d(4, 2, 3, 2),
    ])  # fmt: skip
    layers.forward = lambda x: [layer(x[(..., *[0] * (5 - layer.weight.dim()))]) for layer in layers]
    fast = hal.compile(layers.eval(), inputs=randn(2, 4, 5, 6, 7), **HERE)
    assert fast.report.verified and len(products(fast.ir("xla"))) == len(layers)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.first, self.second = nn.Conv1d(8, 8, 3), nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        x = self.convolution(x)
        return self.first(x) @ self.second(x).mT, torch.fft.rfft(x.float()).real


@pytest.mark.parametrize(
    ("dtype", "settings", "expected"),
    [
        (torch.bfloat16, {}, ["bf16 bf16 bf16"] * 3),
        (torch.float16, {}, ["f16 f16 f16"] * 3),
        (torch.float32, {"precision": "bfloat16"}, ["bf16 bf16 bf16", "bf16 bf16 bf16", "bf16 bf16 f32"]),
    ],
)
def test_16_bit_products_keep_their_dtype_and_siblings_are_joined(cudnn_calls, dtype, settings, expected):
    torch.manual_seed(0)
    fast = hal.compile(Mixed().to(dtype).eval(), inputs=randn(2, 8, 66).to(dtype), **settings, **HERE)
    kinds = products(fast.ir("xla"))
    assert fast.report.verified and kinds.count("f32 f32 f32") >= 1  # The Fourier transform.
    assert [each for each in kinds if each != "f32 f32 f32"] == expected


@pytest.mark.parametrize(("precision", "rounded"), [(None, 0), ("tf32", 3)])
def test_float32_is_rounded_to_tf32_only_when_that_is_asked_for(precision, rounded):
    text = hal.compile(Mixed().eval(), inputs=randn(2, 8, 66), precision=precision, **H100).ir("xla")
    lines = re.findall(r"stablehlo\.(?:dot|dot_general|convolution)\b.*", text)
    assert all("HIGH" in line for line in lines) and len(lines) > 3
    assert sum("HIGHEST" not in line for line in lines) == rounded


@pytest.mark.parametrize("backend", ["mhlo", "torch"])
def test_tf32_on_the_cpu_is_float32_with_a_warning(backend):
    model, x = nn.Linear(8, 8).eval(), randn(4, 8)
    with pytest.warns(hal.HalWarning, match="cpu has no TF32"):
        fast = hal.compile(model, inputs=x, backend=backend, device="cpu", precision="TF32")
    assert_close(fast(x), model(x))


def test_int8_weights_are_converted_inside_a_16_bit_product(cudnn_calls):
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)).bfloat16().eval()
    fast = hal.compile(model, inputs=randn(4, 256).bfloat16(), quantize="int8", **HERE)
    text = fast.ir("xla")
    assert fast.report.verified and products(text) == ["bf16 bf16 f32"] * 2
    assert len(re.findall(r"%arg\d+: tensor<256x256xi8>", text)) == 2


def test_small_weights_share_one_argument_and_follow_new_values(cudnn_calls):
    model, x = nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(8, 8), nn.LayerNorm(8)))), randn(4, 8)
    fast = hal.compile(model.eval(), inputs=x, **HERE)
    assert fast.ir("xla").count("// %arg") == 3 + 1 + 1
    with torch.no_grad():
        model[3].bias += 1
        assert_close(fast(x), model(x))


def test_plain_attention_takes_over_where_cudnn_does_not_compile(monkeypatch):
    """The CPU claims to have cuDNN."""
    monkeypatch.setattr(Machine, "compute_capability", 90)
    monkeypatch.setattr("hal_mhlo.lowering.tracing.Target.is_xla_accelerator", True)
    inputs = [randn(2, 2, 6, 8 + more)[..., more:].bfloat16() for more in range(3)]
    report = hal.compile(Function(F.scaled_dot_product_attention), inputs=tuple(inputs), cache=False).report
    assert report.verified and report.route == PLAIN_XLA and [*report.rejected_routes] == [XLA]
    assert "fmhaSoftmax" in report.rejected_routes[XLA] and XLA in str(report)


def test_the_program_for_xla_is_shown_whatever_the_route_and_needs_a_new_enough_gpu():
    def text(**settings):
        x = randn(2, 2, 6, 8).bfloat16()
        model = Function(lambda x: F.scaled_dot_product_attention(x, x, x))
        return hal.compile(model, inputs=x, verify=False, **settings).ir("xla")

    assert "__cudnn$" in text(target="cuda:sm_80")
    assert "__cudnn$" not in text(target="cuda:sm_75", route=XLA) + text(target="cuda:sm_90", route=PLAIN_XLA)
    with pytest.raises(hal.ConfigError, match="XLA, which does not reach vulkan"):
        hal.compile(nn.ReLU(), inputs=randn(2), target="vulkan").ir("xla")


def test_the_program_that_is_shown_is_the_one_that_xla_gets(monkeypatch):
    given, compile_texts = [], xla_compiler.compile_texts
    monkeypatch.setattr(xla_compiler, "compile_texts", lambda *args: given.extend(args[1]) or compile_texts(*args))
    shown = hal.compile(Mixed().eval(), inputs=randn(2, 8, 66), **HERE).ir("xla")
    assert [re.sub(r"(?m)^//.*\n", "", shown).encode()] == given


def test_xla_s_flags_for_a_gpu(monkeypatch, cache_folder):
    def flags(**settings):
        request = SimpleNamespace(config=hal.Config(target="cuda:sm_90", **settings), device=None)
        every = xla_compiler.flags_for(request)
        assert not (every.pop("xla_allow_excess_precision") or every.pop("xla_gpu_dot_merger_threshold_mb"))
        return {name.removeprefix("xla_gpu_"): value for name, value in every.items()}

    assert flags(cache=False) == {"deterministic_ops": False, "enable_triton_gemm": False}
    assert Path(flags()["per_fusion_autotune_cache_dir"]).is_relative_to(cache_folder)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert flags(quantize="int8") == {"deterministic_ops": True, "enable_triton_gemm": True}
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    assert flags() == {"deterministic_ops": True}


def test_generation_reads_only_the_part_of_the_cache_that_is_in_use(cudnn_calls):
    model, given = llama(head_dim=8).half(), {**prompt(5, 9), "max_new_tokens": 6, "do_sample": False}
    assert torch.equal(hal.compile(model, **HERE).generate(**given), model.generate(**given))
    assert cudnn_calls and all(form.has_lengths and form.is_by_head for _, form in cudnn_calls)


def test_an_engine_s_queries_go_to_their_rows_of_the_cache(cudnn_calls):
    model, prompts = llama(head_dim=8, num_hidden_layers=1).half(), [text(length, length) for length in (5, 9)]
    with hal.Engine(fast := hal.compile(model, **HERE), slots=3, max_length=64) as engine:
        answers = [*map(list, [engine.submit(ids, max_new_tokens=len(ids)) for ids in prompts])]
    assert answers == [new_tokens(model, ids, max_new_tokens=len(ids)) for ids in prompts]
    assert fast.report.verified and all(form.has_lengths for _, form in cudnn_calls)


def small_bert(dropout):
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, attention_probs_dropout_prob=dropout)
    mask = torch.tensor([[1, 1, 1, 1, 0, 0], [0] * 6])
    return transformers.BertModel(config), {"input_ids": torch.randint(50, (2, 6)), "attention_mask": mask}


def grouped_heads():
    layer = nn.Linear(8, 8)
    layer.forward = lambda x: F.scaled_dot_product_attention(
        F.linear(x, layer.weight), x[:, :2] + layer.bias, x[:, 2:] * layer.bias, is_causal=True, enable_gqa=True
    )
    return layer, {"x": randn(2, 4, 6, 8)}


@pytest.mark.parametrize(
    ("make", "is_fused"),
    [
        (grouped_heads, True),
        pytest.param(lambda: small_bert(0.0), True, marks=pytest.mark.slow),
        pytest.param(lambda: small_bert(0.3), False, marks=pytest.mark.slow),
        pytest.param(
            lambda: (nn.TransformerEncoderLayer(16, 2, 16, 0.0), {"src": randn(6, 2, 16)}), True, marks=pytest.mark.slow
        ),
    ],
)
def test_attention_trains_in_16_bits_and_by_cudnn_unless_it_has_dropout(cudnn_calls, make, is_fused):
    torch.manual_seed(0)
    model, inputs = make()
    with torch.autocast("cpu", torch.bfloat16):
        fast = hal.compile(model.train(), inputs=inputs, gradients=True, **HERE)
        fast(**inputs)
        names = [name for name, _ in cudnn_calls]
        assert fast.report.verified and fast.report.gradient_error < 0.1
        assert names == ["cudnn_attention", "cudnn_attention_backward"] * is_fused
        assert is_fused or all(kinds.startswith("bf16") for kinds in products(fast.ir("xla")))
