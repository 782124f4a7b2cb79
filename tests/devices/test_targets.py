import json
import pickle
import platform
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import hal
from hal_mhlo.executable import MhloExecutable
from support.commands import run_hal, run_python
from support.devices import forge, lesser_vulkan, narrow_gpt2
from support.models import Function, mlp

pytestmark = pytest.mark.slow

X = torch.tensor([[0.123, -4.56, 7.89, 1.011]] * 2)
HERE = platform.machine().replace("arm64", "aarch64")
ELSEWHERE = "riscv64"
WITHOUT_COMPILERS = "import sys; sys.modules.update(dict.fromkeys(['torch_mlir', 'iree.compiler', {}]))\n"


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    torch.manual_seed(0)
    model, path = nn.Sequential(mlp(), nn.Tanh()).eval(), tmp_path_factory.mktemp("shipped") / "a.hal"
    fast = hal.compile(model, inputs=X, target=HERE, cache=False)
    fast.save(path)
    return model, fast, path


@pytest.fixture
def artifact(shipped, tmp_path):
    return Path(shutil.copytree(shipped[2], tmp_path / "copy.hal"))


def test_code_for_a_target_is_verified_only_where_it_is_loaded(shipped):
    model, fast, path = shipped
    assert fast.report.verified is None and f"loaded on {HERE}" in fast.report.reason
    with pytest.raises(hal.UnavailableError, match="does not run here") as caught:
        fast(X)
    assert caught.value.code == "compile-only"
    loaded, copy = hal.load(path), pickle.loads(pickle.dumps(fast))
    assert (loaded.report.verified, loaded.report.device, loaded.report.compilations) == (True, "cpu", 0)
    assert_close(loaded(X), model(X))
    assert (copy.report.verified, copy.report.device, copy.report.inputs) == (None, HERE, fast.report.inputs)
    assert hal.load(path, verify=False).report.verified is None


def test_nothing_in_the_artifact_depends_on_the_example_s_values(shipped, tmp_path):
    class Masked(nn.Module):
        def forward(self, x, mask, positions):
            return x * mask + positions

    files = []
    for scale in (1, 50):
        inputs = X * scale, (X * scale > 1).long(), torch.tensor([3, 1, 2, 0]) * scale
        hal.compile(Masked(), inputs=inputs, target=HERE).save(tmp_path / "a")
        files.append({file.name: file.read_bytes() for file in (tmp_path / "a").iterdir()})
    assert files[0] == files[1]


def test_code_that_computes_something_else_fails_on_arrival(shipped, artifact, tmp_path, capfd):
    other = nn.Sequential(shipped[0][0], nn.Sigmoid()).eval()
    hal.compile(other, inputs=X, target=HERE).save(tmp_path / "other")
    forge(artifact, "-code", lambda _: next((tmp_path / "other").glob("*-code")).read_bytes())
    with pytest.raises(hal.VerificationError, match="fails its check on cpu: output differs"):
        hal.load(artifact)
    assert "fails its check" in run_hal(capfd, "run", artifact, "-i", "float32[2,4]").err
    assert_close(hal.load(artifact, native=False)(X), shipped[0](X))


def test_the_saved_graph_cannot_excuse_other_weights(artifact):
    def changed(content):
        tensors = safetensors.torch.load(content)
        return safetensors.torch.save({name: t * 1.1 if "bias" in name else t for name, t in tensors.items()})

    forge(artifact, ".safetensors", changed)
    with pytest.raises(hal.VerificationError, match="fails its check"):
        hal.load(artifact)


def test_it_loads_without_the_compilers_and_says_when_it_needs_them(shipped, tmp_path):
    model, _, path = shipped
    hal.compile(model, inputs=X, target=ELSEWHERE).save(tmp_path / "foreign")
    hal.compile(model, inputs=X, route="stablehlo-iree").save(tmp_path / "own")
    done = run_python(
        WITHOUT_COMPILERS.format("'jax'")
        + f"""import json, torch, hal
results = [hal.load(path)(torch.tensor({X.tolist()})).tolist() for path in {[str(path), str(tmp_path / "own")]}]
try:
    hal.load({str(tmp_path / "foreign")!r})
except hal.UnavailableError as error:
    print(json.dumps([results, str(error), next(row.status for row in hal.devices() if row.backend == "mhlo")]))
"""
    )
    results, error, status = done.json
    assert_close(torch.tensor(results), model(X).expand(2, -1, -1))
    assert "pip install torch-mlir" in error and f"the code is for {ELSEWHERE}" in error and status == "run-only"
    rebuilt = hal.load(tmp_path / "foreign")
    assert_close(rebuilt(X), model(X))
    assert rebuilt.report.compilations == 1


def test_instructions_that_this_cpu_lacks_are_never_run(artifact, caplog):
    absent = "amx-int8" if HERE == "x86_64" else "sme"
    needs = {"target": f"{HERE}:future", "instruction_sets": [absent, "xop"], "tensors": []}
    forge(artifact, "needs.json", lambda _: json.dumps(needs).encode())
    assert hal.load(artifact).report.inputs == {} and "which this CPU lacks" in caplog.text


def test_a_named_cpu_s_code_uses_only_instructions_that_can_be_looked_for(tmp_path):
    """Alder Lake has GFNI, with which LLVM shifts bytes."""
    x = torch.randint(100, (4096,), dtype=torch.int8)
    hal.compile(Function(lambda x: x >> 3), inputs=x, target="x86_64:alderlake").save(tmp_path / "a")
    needs = json.loads(next((tmp_path / "a").glob("*-needs.json")).read_text())
    assert "avx2" in needs["instruction_sets"] and "gfni" not in needs["instruction_sets"]
    assert_close(hal.load(tmp_path / "a")(x), x >> 3)


def test_float64_is_rounded_by_the_least_cpu_of_a_family(tmp_path):
    model, x = Function(lambda x: (x.floor(), x.ceil(), x.round(), x.trunc())), X.double() * 5
    hal.compile(model, inputs=x, target=HERE).save(tmp_path / "a")
    loaded = hal.load(tmp_path / "a")
    assert_close(loaded(x), model(x))
    assert loaded.report.compilations == 0


def test_xla_compiles_its_code_on_arrival(tmp_path):
    model = mlp()
    hal.compile(model, inputs=X, target=ELSEWHERE, options={"runtime": "xla"}).save(tmp_path / "a")
    assert b"stablehlo.dot_general" in next((tmp_path / "a").glob("*-code")).read_bytes()
    report = hal.load(tmp_path / "a").report
    assert (report.verified, report.route, report.compilations) == (True, "stablehlo-xla", 0)


def test_vulkan_code_runs_on_any_device_that_has_what_it_needs(llvmpipe, tmp_path, monkeypatch, caplog):
    model, ids = nn.Sequential(nn.Embedding(9, 64), nn.LayerNorm(64)).eval(), torch.tensor([1, 5])
    hal.compile(model, inputs=ids, target="vulkan").save(tmp_path / "a")
    loaded = hal.load(tmp_path / "a")
    assert (loaded.report.verified, loaded.report.device) == (True, "vulkan:0")
    assert_close(loaded(ids), model(ids))
    lesser_vulkan(monkeypatch, lacks=frozenset({"int64"}))
    assert not hal.load(tmp_path / "a").report.verified and "needs int64" in caplog.text


def test_an_accelerator_s_artifact_is_not_swapped_to_the_cpu(tmp_path):
    model = mlp()
    hal.compile(model, inputs=X, target="metal" if platform.system() == "Linux" else "cuda:sm_80").save(tmp_path / "a")
    with pytest.raises(hal.UnavailableError, match="was found"):
        hal.load(tmp_path / "a")
    assert_close(hal.load(tmp_path / "a", device="cpu")(X), model(X))


def test_an_answer_that_is_all_nan_is_no_check(tmp_path):
    kelvin = torch.full([4], 300.0)
    for name in ("log", "sqrt"):
        model = Function(lambda k, name=name: getattr(k - 273.15, name)())
        hal.compile(model, inputs=kelvin, target=HERE).save(tmp_path / name)
    assert hal.load(tmp_path / "log").report.verified
    forge(tmp_path / "log", "-code", lambda _: next((tmp_path / "sqrt").glob("*-code")).read_bytes())
    with pytest.raises(hal.VerificationError):
        hal.load(tmp_path / "log")


def test_one_tipped_comparison_is_no_fault(artifact, monkeypatch):
    run, calls = MhloExecutable.run, []

    def tipped(self, inputs):
        calls.append(inputs)
        return [result + (len(calls) == 1) for result in run(self, inputs)]

    monkeypatch.setattr(MhloExecutable, "run", tipped)
    assert hal.load(artifact).report.verified and len(calls) == 4


def test_an_artifact_compiles_for_a_target_with_all_its_sizes(tmp_path):
    def positive(x):
        assert (x > 0).all()
        return x.log()

    for model, config in ((Function(positive), {}), (nn.Softmax(0), {"dynamic": True})):
        fast = hal.compile(model, config, inputs=torch.rand(3))
        fast(torch.rand(70))
        fast.save(tmp_path / "own")
        hal.load(tmp_path / "own", target=HERE).save(tmp_path / "shipped")
        loaded = hal.load(tmp_path / "shipped")
        for x in (torch.rand(3), torch.rand(70)):
            assert_close(loaded(x), model(x))
        assert loaded.report.verified and loaded.report.compilations == 0


def test_inputs_that_random_values_do_not_suit(tmp_path):
    def picky(probabilities, offsets):
        return nn.functional.binary_cross_entropy(probabilities, probabilities) + torch.ones(1)[offsets]

    hal.compile(Function(picky), inputs=(torch.rand(4), torch.zeros(3).long()), target=HERE).save(tmp_path / "a")
    assert hal.load(tmp_path / "a").report.verified

    def secretive(x):
        assert (x == 7).all()
        return x + 1

    with pytest.warns(hal.HalWarning, match="none of hal's synthetic inputs"):
        hal.compile(Function(secretive), inputs=torch.full([2], 7.0), target=HERE).save(tmp_path / "a")
    assert hal.load(tmp_path / "a").report.verified is None


@pytest.mark.parametrize(
    ("config", "code", "text"),
    [
        ({"target": "arm"}, "unknown-target", "aarch64"),
        ({"target": "cuda"}, "unknown-target", "sm_80"),
        ({"target": "aarch64:nope"}, "unknown-target", "LLVM's name"),
        ({"target": "aarch64:a --flag"}, "unknown-target", "cortex"),
        ({"target": "rocm:gfx999"}, "unknown-target", "gfx999"),
        ({"target": "vulkan", "options": {"runtime": "xla"}}, "invalid-value", "iree alone"),
        ({"target": "aarch64", "device": "cpu"}, "invalid-value", "remove target or device"),
        ({"target": "aarch64", "backend": "torch"}, "not-supported", "takes one: mhlo"),
        ({"target": "aarch64", "backend": "auto"}, "not-supported", "name a backend"),
    ],
)
def test_mistakes(config, code, text):
    with pytest.raises(hal.ConfigError, match=text) as caught:
        hal.compile(mlp(), **config)
    assert caught.value.code == code and not hal.check(mlp(), **config).ok


def test_the_command_line(capfd, tmp_path):
    names = [row["name"] for row in run_hal(capfd, "devices", "--targets", "--json").json]
    assert "aarch64[:CPU]" in names and "aarch64[:CPU]" in run_hal(capfd, "devices", "--targets").out
    arguments = "torch.nn:Tanh", "-i", "float32[2]", "--target", "AArch64:Cortex-A76", "-o", tmp_path / "a", "--json"
    report = run_hal(capfd, "compile", *arguments).json
    assert (report["device"], report["verified"]) == ("aarch64:cortex-a76", None)


def test_version_5_opens():
    """It is for a target, and has a check."""
    loaded = hal.load(Path(__file__).parents[1] / "deployment" / "version_5.hal")
    assert_close(loaded(torch.tensor([[1.0, -2.0]])), torch.tensor([[-3.0]]))
    assert loaded.report.verified


def test_every_size_state_and_new_weights(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Softmax(1)).eval()
    fast = hal.compile(model, inputs=torch.randn(1, 5, 4), dynamic={"input": [1]}, target=HERE)
    fast.precompile({"input": (1, 40, 4)})
    fast.save(tmp_path / "a")
    loaded = hal.load(tmp_path / "a", max_variants=1)
    model[0].reset_parameters()
    loaded.load_state_dict(model.state_dict())
    for length in (3, 40, 17):
        assert_close(loaded(x := torch.randn(1, length, 4)), model(x))
        assert loaded.report.verified and loaded.report.compilations == 0


def test_an_artifact_for_a_target_generates_without_the_compilers(tmp_path):
    model, ids = narrow_gpt2(), torch.arange(3, 20).view(1, -1)
    fast, settings = hal.compile(model, target=HERE), {"max_new_tokens": 5, "num_beams": 2}
    fast.precompile(generate={"input_ids": ids, **settings})
    fast.save(tmp_path / "a")
    done = run_python(
        WITHOUT_COMPILERS.format("'jax'")
        + f"""import torch, hal
fast = hal.load({str(tmp_path / "a")!r})
assert fast.report.verified
print(fast.generate(torch.arange(3, 20).view(1, -1), **{settings}).tolist())
"""
    )
    assert done.out == f"{model.generate(ids, **settings).tolist()}\n", done.err


def test_minilm_compiles_for_every_target(tmp_path):
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    inputs = {"input_ids": "int64[1,32]", "attention_mask": "int64[1,32]"}
    for target in ("aarch64", "riscv64", "x86_64", "cuda:sm_80", "rocm:gfx942", "vulkan", "metal"):
        fast = hal.compile(model, inputs=inputs, target=target)
        assert (fast.report.verified, fast.report.route, fast.report.rejected_routes) == (None, "stablehlo-iree", {})
        fast.save(tmp_path / "a")
        assert target != HERE or hal.load(tmp_path / "a").report.verified
