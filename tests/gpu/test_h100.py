"""XLA's real code for an H100, built with no GPU. `HAL_CUDA_PLUGIN` names a folder that has jax's CUDA plugin."""

import functools
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.nn import functional as F

import hal
from gpu import workloads
from gpu.attention_masks import attention_inputs, every_mask
from hal.integrations.transformers import steps
from hal.jobs.generate import picker
from hal.jobs.generate.probing import find_layout
from hal.jobs.generate.programs import Programs
from hal.jobs.generate.sizes import Sizes
from hal_mhlo import compiling
from hal_mhlo.runtimes.xla_compiler import flags_for
from hal_mhlo.shipping import Shipment
from support.models import Function

pytestmark = pytest.mark.h100
LARGE = 2**20
"""The most elements in an operand of a float32 product. Rotary embeddings have a smaller one."""


@pytest.fixture
def built_for_an_h100(monkeypatch, tmp_path):
    """Gives a function from a model and its inputs to the optimized HLO of its program. XLA's files go to `dump`.

    Without inputs, the program is the one that `prepare` compiles last.
    """
    requests = []
    monkeypatch.setattr(compiling, "compile_request", lambda request: requests.append(request) or Shipment({}))

    def build(model, inputs=None, dumps=False, prepare=lambda fast: None, **settings):
        fast = hal.compile(model, inputs=inputs, target="cuda:sm_90", route="stablehlo-xla", verify=False, **settings)
        prepare(fast)
        (program := tmp_path / "program.mlir").write_text(fast.ir("xla"))
        script, flags = Path(__file__).with_name("build_for_h100.py"), json.dumps(flags_for(requests[-1]))
        environment = {**os.environ, "PYTHONPATH": os.environ["HAL_CUDA_PLUGIN"]}
        environment.update({"XLA_FLAGS": f"--xla_dump_to={tmp_path / 'dump'}"} if dumps else {})
        subprocess.run([sys.executable, "-P", script, "--flags", flags, program], env=environment, check=True)
        return program.with_suffix(".hlo").read_text()

    return build


@pytest.fixture
def without_arithmetic(monkeypatch):
    """hal runs the model in eager once, which would take this CPU many minutes. Its products give zeros instead."""

    def zeros_unless_traced(original):
        def call(x, *args, **kwargs):
            if is_fake(x) or torch.compiler.is_compiling():
                return original(x, *args, **kwargs)
            args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
            return torch.zeros_like(original(x.to("meta"), *args, **kwargs), device="cpu")

        return call

    for name in ("linear", "conv2d", "scaled_dot_product_attention"):
        monkeypatch.setattr(F, name, zeros_unless_traced(getattr(F, name)))


def with_zero_weights(make, dtype):
    with torch.device("meta"):
        model, inputs = make(dtype, small=False)
    model.to_empty(device="cpu").tie_weights()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.detach().zero_()
    return model, {name: torch.ones_like(x, device="cpu") if torch.is_tensor(x) else x for name, x in inputs.items()}


def library_calls(hlo, name):
    return len(re.findall(rf'custom_call_target="__{name}', hlo))


def products_in(hlo):
    """The dtype and the size of each operand of each product or convolution, whether a library's or XLA's own."""
    types = {name: (dtype, dims) for name, dtype, dims in re.findall(r"(%[\w.-]+) = (\w+)\[([\d,]*)\]", hlo)}
    own = re.findall(r" (?:dot|convolution)\((%[\w.-]+), (%[\w.-]+)", hlo)
    called = re.findall(r' custom-call\((%[\w.-]+), (%[\w.-]+).*custom_call_target="__(?:cublas|cudnn\$conv)', hlo)
    operands = [types[name] for pair in (*own, *called) for name in pair]
    return [(dtype, math.prod(map(int, dims.split(",")))) for dtype, dims in operands]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("make", "attentions", "products", "most_launches"),
    [(workloads.llama, 16, 64, 230), (workloads.bert, 12, 48, 150), (workloads.resnet, 0, 53, 120)],
    ids=["llama", "bert", "resnet"],
)
def test_a_model_is_on_the_tensor_cores_with_no_loop(
    built_for_an_h100, without_arithmetic, dtype, make, attentions, products, most_launches
):
    hlo = built_for_an_h100(*with_zero_weights(make, dtype))
    operands, narrow = products_in(hlo), "bf16" if dtype == torch.bfloat16 else "f16"
    assert " while(" not in hlo and library_calls(hlo, r"cudnn\$fmha") == attentions
    assert sum(kind == narrow for kind, _ in operands) >= 2 * products
    assert [size for kind, size in operands if kind != narrow and size > LARGE] == []
    assert len(re.findall(r" (?:fusion|custom-call|copy)\(", hlo[hlo.index("\nENTRY") :])) <= most_launches


@pytest.mark.parametrize("rows", [1, 32])
def test_an_engine_s_step_has_no_loop_and_copies_no_cache(built_for_an_h100, without_arithmetic, rows):
    def compile_step(fast):
        tokens = dict.fromkeys(["input_ids", "position_ids"], torch.zeros(1, 1, dtype=torch.int64))
        layout = find_layout(steps, fast._own.current().source, fast._own.selection, tokens, {})
        Programs(fast._own, layout, {}).variant(Sizes(rows, 1, 1024, slots=33), tokens, ())

    model, _ = with_zero_weights(functools.partial(workloads.llama, num_hidden_layers=2), torch.bfloat16)
    hlo = built_for_an_h100(model, prepare=compile_step)
    entry = hlo[hlo.index("\nENTRY") :]
    assert " while(" not in hlo and library_calls(hlo, r"cudnn\$fmha") == (2 if rows > 1 else 0)
    made = re.findall(r"= (?:f32|bf16)\[([\d,]+)\]\S* (?:fusion|copy)\(", entry)
    large = [dims for dims in made if math.prod(map(int, dims.split(","))) >= 32 * 8 * 1024 * 64]
    assert len(large) == 4, "each layer's keys and values are written in place, and nothing else is as large"


@pytest.mark.parametrize("has_penalties", [False, True])
def test_picking_a_token_has_no_loop(built_for_an_h100, has_penalties):
    example = picker._example(32, 128256, 1, has_penalties, seed=0)
    hlo = built_for_an_h100(
        Function(lambda *inputs: picker._picked(None, **dict(zip(example, inputs)))), (*example.values(),)
    )
    assert " while(" not in hlo


def test_a_step_of_decoding_copies_no_cache(built_for_an_h100):
    def step(query, keys, values, new, place, rows):
        keys, values = keys.index_copy(2, place, new), values.index_copy(2, place, new)
        shown = (torch.arange(1024) <= place).view(1, 1, 1, -1)
        rows = rows.index_copy(2, place + torch.arange(2), new.expand(-1, -1, 2, -1))
        return F.scaled_dot_product_attention(query, keys, values, shown, enable_gqa=True), keys, values, rows

    query, new, keys, values, rows = (
        torch.zeros(1, *sizes, 64).bfloat16() for sizes in [(8, 1), (2, 1), *[(2, 1024)] * 3]
    )
    hlo = built_for_an_h100(Function(step), (query, keys, values, new, torch.tensor([5]), rows))
    entry = hlo[hlo.index("\nENTRY") :]
    assert not re.findall(r"= \(?(?:f32\[[\d,]*(?:1024|2048),64\]|bf16\[[\d,]*64,1024\])", entry)


def test_other_forms_reach_cudnn_and_division_is_exact(built_for_an_h100, tmp_path):
    up, deep = nn.ConvTranspose2d(8, 8, 4, 2, 1).half(), nn.Conv3d(8, 8, 3).half()

    def forward(volume, a, b, *attention):
        return up(volume[:, :, 0]), deep(volume), (a / b).sqrt(), every_mask(*attention)

    model = Function(forward)
    model.up, model.deep = up, deep
    inputs = torch.randn(2, 8, 6, 6, 6).half(), torch.rand(64), torch.rand(64), *attention_inputs(torch.float16, 64)
    hlo = built_for_an_h100(model.eval(), inputs, dumps=True)
    assert [library_calls(hlo, rf"cudnn\${name}") for name in ("convBackwardInput", "conv", "fmha")] == [1, 2, 11]
    code = "".join(file.read_text() for file in (tmp_path / "dump").glob("*.ptx"))
    assert set(re.findall(r"\b(?:div|sqrt)\.[a-z.]+f32", code)) == {"div.rn.f32", "sqrt.rn.f32"}
