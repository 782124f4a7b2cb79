import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
import torch
import transformers
from torch import nn

import hal
import hal.demo
from hal.conformance.case import Function, expect
from hal_mhlo.lowering.tracing import Tracer
from hal_mhlo.mlir import importing
from hal_mhlo.options import ROUTES
from hal_mhlo.runtimes import xla
from support.commands import run_hal, run_python
from support.models import mlp

X = torch.linspace(-1, 1, 8).view(2, 4)


@pytest.mark.parametrize("route", ROUTES)
def test_demo_on_each_route(route):
    model, (ids,) = hal.demo.transformer()
    compiled = hal.compile(model, backend="stablehlo", device="cpu", inputs=ids, options=ROUTES[route]._asdict())
    assert (compiled.report.backend, compiled.report.route, compiled.report.verified) == ("mhlo", route, True)
    assert "f64" not in compiled.ir("linalg")
    with pytest.raises(IndexError, match=r"(?s)out of range.*tokens, at .*demo\.py") as caught:
        compiled(ids + 1000)
    assert isinstance(caught.value, hal.InputError)


def test_linalg_cannot_run_on_xla():
    with pytest.raises(hal.ConfigError, match="only StableHLO"):
        hal.compile(mlp(), options={"lowering": "linalg", "runtime": "xla"})


def test_ir_parses_and_names_its_arguments():
    model = mlp()
    model.register_module('new\nline"', nn.Linear(3, 3))
    compiled = hal.compile(model, inputs=X)
    for stage, operator in [
        ("torch", "torch.aten.mm"),
        ("mhlo", "stablehlo.dot_general"),
        ("linalg", "linalg.matmul"),
    ]:
        text = compiled.ir(stage)
        assert operator in text
        assert '// %arg0: weight "0.weight"' in text
        assert '// %arg6: input "input"' in text
        subprocess.run(
            [Path(sys.executable).with_name("torch-mlir-opt")],
            input=text,
            text=True,
            check=True,
            capture_output=True,
        )
    with pytest.raises(hal.ConfigError, match="did you mean 'linalg'"):
        compiled.ir("linlag")


def test_variants_share_weights_and_new_weights_need_no_compilation():
    model = mlp()
    compiled = hal.compile(model, inputs=X)
    compiled(X[:1])
    compiled.load_state_dict(mlp().state_dict())
    expect([compiled(X), compiled(X[:1])], [model(X), model(X[:1])])
    assert compiled.report.compilations == 2
    first, second = (variant.executable._resident for variant in compiled._own.variants.table.variants.values())
    assert list(map(id, first)) == list(map(id, second))


def test_int64_survives_and_the_users_jax_is_untouched():
    big = torch.tensor([2**40 + 1])
    assert hal.compile(Function(lambda x: x + 1), inputs=big)(big) == 2**40 + 2
    assert jax.numpy.arange(2).dtype == "int32"


@pytest.mark.slow
def test_language_model_returns_its_output_class_and_continues_from_its_cache():
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, n_positions=32)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (1, 6))
    compiled = hal.compile(model)
    batch = transformers.BatchEncoding({"input_ids": ids[:, :5], "attention_mask": torch.ones(1, 5).long()})
    result = compiled(**batch)
    expect(result, model(**batch))
    cache = result.past_key_values
    step = compiled(ids[:, 5:], past_key_values=cache)
    expect(step.logits, model(ids).logits[:, 5:])
    assert step.past_key_values is cache
    assert cache.get_seq_length() == 6


def test_branch_on_a_value_names_the_line(capfd, tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\nclass Model(torch.nn.Module):\n    def forward(self, x):\n"
        "        if x.sum() > 0:\n            return x + 1\n        return x - 1\n"
    )
    for command in ("compile", "check"):
        result = run_hal(capfd, command, f"{tmp_path}/model.py:Model", "--input", "float32[2]")
        assert result.code == 4
        assert "model.py:4: if x.sum() > 0" in result.err + result.out
        assert len(result.err.splitlines()) < 10


def test_pt2_file_and_emit(capfd, tmp_path):
    torch.export.save(torch.export.export(mlp(), (X,)), tmp_path / "model.pt2")
    result = run_hal(
        capfd, "compile", tmp_path / "model.pt2", "--trust", "--emit", "stablehlo", "-o", tmp_path / "a.mlir"
    )
    assert (result.code, "yes" in result.out) == (0, True)
    assert "stablehlo.dot_general" in (tmp_path / "a.mlir").read_text()


def test_crash_in_a_real_mlir_pass_is_named(monkeypatch):
    # Joining tensors of different ranks makes torch-mlir read out of bounds.
    tracer = Tracer(None, None, {})
    parts = [tracer.argument("a", [2, 3], torch.float32), tracer.argument("b", [], torch.int64)]
    tracer.graph.output((tracer.record(torch.ops.aten.cat.default, (parts, 1), {}, [2, 3], torch.float32).node,))
    fatal = importing.import_graph(tracer.graph, "stablehlo")
    monkeypatch.setattr(importing, "_text", lambda *arguments: fatal)
    with pytest.raises(hal.CompilerCrashError, match="SIGSEGV in the pass canonicalize") as caught:
        hal.compile(mlp(), inputs=X)
    assert (caught.value.signal, caught.value.compiler_pass) == ("SIGSEGV", "canonicalize")
    assert caught.value.stderr


def test_crash_in_xla_falls_through_to_the_next_route(monkeypatch, tmp_path):
    script = tmp_path / "child.py"
    script.write_text("import os, sys\nprint('  HLO pass algsimp', file=sys.stderr, flush=True)\nos.abort()")
    monkeypatch.setattr(xla.xla_child, "__file__", str(script))
    report = hal.compile(mlp(), inputs=X, device="cpu").report
    assert report.route == "stablehlo-iree"
    assert report.rejected_routes == {"stablehlo-xla": "XLA was killed by SIGABRT in the pass algsimp"}


def test_timeout_leaves_nothing_behind(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(hal.CompileTimeoutError):
        hal.compile(mlp(), inputs=X, timeout=0.001)
    assert not list(tmp_path.glob("hal-*"))


@pytest.mark.parametrize(("source", "code"), [("raise OSError('bad ELF')", "sdk-broken"), (None, "sdk-missing")])
def test_missing_and_broken_sdks_are_told_apart(monkeypatch, tmp_path, source, code):
    for name in [name for name in sys.modules if name.partition(".")[0] == "torch_mlir"]:
        monkeypatch.delitem(sys.modules, name)
    if source is None:
        monkeypatch.setitem(sys.modules, "torch_mlir", None)
    else:
        (tmp_path / "torch_mlir.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(hal.UnavailableError, match="pip install") as caught:
        hal.compile(mlp())
    assert caught.value.code == code


@pytest.mark.slow
def test_unguarded_script_is_quiet_and_a_forked_child_raises():
    result = run_python(
        """
        import os, torch, hal
        x = torch.randn(512, 512)
        fast = hal.compile(torch.nn.Linear(512, 512), inputs=x)
        print(fast.report.verified, flush=True)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # jax warns of the fork.
        if os.fork() == 0:
            try:
                fast(x)
            except hal.ExecutionError as error:
                print(error.code, flush=True)
            os._exit(0)
        os.wait()
        """,
        env={name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"},
    )
    assert result == (0, "True\nforked\n", "")


def test_a_new_shape_leaves_nothing_in_the_tracer_s_cache():
    from torch._subclasses.fake_tensor import FakeTensorMode

    before = len(FakeTensorMode.cache)
    hal.compile(torch.nn.Linear(7, 13).eval(), inputs="float32[29,7]")
    assert len(FakeTensorMode.cache) == before


@pytest.mark.parametrize("lack", ["POSIX", "torch 2.7"])
def test_a_system_that_cannot_compile_is_told_why(monkeypatch, lack):
    hal.devices()  # The probes' answers are remembered, and must be the real ones.
    if lack == "POSIX":
        monkeypatch.delattr(os, "killpg")
    else:
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0"))
    (row,) = [row for row in hal.devices() if (row.backend, row.name) == ("mhlo", "cpu")]
    assert row.status == "run-only" and lack in row.reason
    with pytest.raises(hal.UnavailableError, match=lack) as caught:
        hal.compile(mlp())
    assert caught.value.code == "sdk-version"


def test_true_and_false_stay_apart():
    flags = Function(lambda x: (x.new_full((), True), x.new_full((2, 3), False)))
    # torch-mlir takes one for the other only if it gets the other's address, which is a matter of chance.
    for _ in range(12):
        true, false = hal.compile(flags, verify=False, cache=False)(torch.ones(2, dtype=torch.bool))
        assert true.all() and not false.any()
