"""Kernels, int8, threads and profiles through the real toolchain."""

import copy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hal
from hal.conformance.case import expect
from hal_mhlo.kernels.formulas import row_mask
from hal_mhlo.kernels.specs import Product
from support.commands import run_hal
from support.generation import llama, prompt
from support.models import Parts

X = torch.randn(40, 256, generator=torch.Generator().manual_seed(0))


def network():
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256), nn.LayerNorm(256)).eval()


def executables(fast):
    return [variant.executable for variant in fast._own.variants.table.variants.values()]


def held_bytes(fast):
    return sum({id(buffer): buffer.nbytes for each in executables(fast) for buffer in each._resident}.values())


def folder_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*"))


def test_kernels_share_one_packed_copy_survive_saving_and_serve_many_threads(tmp_path):
    model = network()
    fast = hal.compile(model, inputs=X, threads=3)
    expect(fast(X[:1]), model(X[:1]))
    assert all(each._code.kernels for each in executables(fast))
    assert held_bytes(fast) < 1.01 * sum(weight.nbytes for weight in model.parameters())
    assert "custom_call" not in fast.ir("stablehlo")
    fast.save(tmp_path / "model.hal")
    loaded = hal.load(tmp_path / "model.hal", threads=2)
    with ThreadPoolExecutor(6) as pool, torch.no_grad():
        results = list(pool.map(lambda n: (fast, loaded)[n % 2](X * (n // 2 % 3)), range(600)))
    assert all(torch.equal(result, results[n // 2 % 3 * 2]) for n, result in enumerate(results))
    expect(results[4], model(X * 2))
    assert loaded.report.compilations == 0


def test_large_products_skip_the_rows_that_are_padding():
    model, x = network(), X.view(2, 20, 256)
    fast = hal.compile(model, dynamic={"input": [1]}, cache=False)
    expect(fast(x), model(x))
    specs = [spec for spec, _ in executables(fast)[0]._interface.kernels if isinstance(spec, Product)]
    assert len(specs) == 2 and all(row_mask(spec.formula) for spec in specs)


def test_int8_takes_a_quarter_of_the_memory_and_of_the_artifact(tmp_path):
    model, other = network(), network()
    fast, whole = hal.compile(model, inputs=X, quantize="int8"), sum(weight.nbytes for weight in model.parameters())
    assert fast.report.route == "stablehlo-xla" and fast.report.max_scaled_error < 1e-3
    assert held_bytes(fast) < 0.27 * whole
    fast.load_state_dict(other.state_dict())
    assert_close(fast(X), other(X), rtol=0, atol=0.05)
    fast.save(tmp_path / "model.hal")
    assert folder_bytes(tmp_path / "model.hal") < 0.29 * whole
    assert torch.equal(hal.load(tmp_path / "model.hal")(X), fast(X))
    expect(hal.load(tmp_path / "model.hal", backend="torch")(X), fast(X))


def test_int8_in_a_branch_and_as_a_result():
    def forward(self, x):
        return torch.cond(x.sum() > 0, self.layer, lambda x: -self.layer(x), (x,)), self.layer.weight

    model = Parts(forward, layer=nn.Linear(256, 64))
    with torch.no_grad():
        assert_close(hal.compile(model, quantize="int8")(X), model(X), rtol=0, atol=0.03)


@pytest.mark.parametrize(("version", "quantize"), [(5, "int8"), (6, None)])
def test_a_saved_model_keeps_its_quantization(version, quantize):
    with pytest.raises(hal.ConfigError, match="cannot be changed"):
        hal.load(Path(__file__).parents[1] / "deployment" / f"version_{version}.hal", quantize=quantize)


def test_version_6_opens():
    """Its weights are in int8."""
    loaded = hal.load(Path(__file__).parents[1] / "deployment" / "version_6.hal")
    assert_close(loaded(torch.ones(1, 8)), torch.tensor([[156.0, -312.0]]))
    assert loaded.report.quantize == "int8"


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_torchao_s_int8_takes_the_same_kernels(recipe):
    from torchao import quantization

    model = network()
    whole = sum(weight.nbytes for weight in model.parameters())
    quantization.quantize_(model, getattr(quantization, recipe)())
    fast = hal.compile(model, inputs=X, route="stablehlo-xla")
    specs = [spec for spec, _ in executables(fast)[0]._interface.kernels]
    assert {spec.right.dtype for spec in specs if hasattr(spec, "right")} == {"int8"}
    assert fast.report.verified and held_bytes(fast) < 0.27 * whole


@pytest.mark.slow
def test_a_quantized_decoder_generates_and_so_does_its_artifact(tmp_path):
    model = llama(hidden_size=128, intermediate_size=256, num_hidden_layers=3, tie_word_embeddings=True)
    fast, rounded = hal.compile(model, quantize="int8"), copy.deepcopy(model)
    for weight in (each.data for each in rounded.parameters() if each.dim() == 2):
        scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
        weight.copy_((weight / scale).round() * scale)
    arguments = {**prompt(9), "max_new_tokens": 6, "do_sample": False}
    assert torch.equal(fast.generate(**arguments), rounded.generate(**arguments))
    fast.save(tmp_path / "chat.hal")
    assert torch.equal(hal.load(tmp_path / "chat.hal").generate(**arguments), rounded.generate(**arguments))


def busy_threads(action):
    """How many of the process's threads did a real share of its work."""

    def seconds():
        return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}

    before, spent = seconds(), [0]
    while sum(spent) < 0.5:
        action()
        spent = [now - before.get(thread, 0) for thread, now in seconds().items()]
    return sum(each > 0.1 * sum(spent) for each in spent)


@pytest.mark.parametrize("route", ["stablehlo-xla", pytest.param("linalg-iree", marks=pytest.mark.slow)])
def test_threads_follow_pytorch_s_with_no_compilation_and_no_loss_of_state(route):
    def forward(self, x):
        self.calls += 1
        return self.layers(x)

    model, x, before = Parts(forward, layers=network()), X.repeat(20, 1), torch.get_num_threads()
    model.register_buffer("calls", torch.zeros(()))
    fast, calls = hal.compile(model, inputs=x, route=route), []
    try:
        for count in (1, 2, 1):
            torch.set_num_threads(count)
            calls.append(fast(x))
            assert min(busy_threads(lambda: calls.append(fast(x).shape)), 2) == count
    finally:
        torch.set_num_threads(before)
    assert fast.report.compilations == 1 and model.calls == len(calls)


def test_a_profile_is_traced_and_finds_the_module_that_does_the_work(tmp_path, monkeypatch, capfd):
    (tmp_path / "lopsided.py").write_text(
        "from torch import nn\n"
        "model = nn.Sequential(nn.Linear(8, 1024), nn.Sequential(nn.Linear(1024, 2048), nn.ReLU()), nn.Linear(2048, 2))"
    )
    monkeypatch.chdir(tmp_path)
    done = run_hal(capfd, "profile", "lopsided.py:model", "--input", "float32[256,8]", "--rounds", "1", "--json")
    found = done.json
    shares = {module["name"]: module["share"] for module in found["modules"]}
    assert found["traced"] and shares[""] == pytest.approx(1)
    assert shares["1"] == shares["1.0"] == max(shares[name] for name in "012") and shares["1.1"] == 0
