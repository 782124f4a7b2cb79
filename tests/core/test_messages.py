"""What the terminal shows."""

import os
import re

import numpy
import pytest
import torch
import transformers

import hal
from hal.report import Report
from support.commands import run_hal, run_python
from support.models import mlp
from support.plugins import Traced

MLP = ["support.models:mlp", "--input", "float32[2,4]"]


def test_bench_fits_80_columns_with_each_bar_on_one_line(capfd, monkeypatch, site):
    monkeypatch.setenv("COLUMNS", "80")
    site.backend("a-long-backend", "@hookimpl\ndef hal_routes(): return ['stablehlo-iree']")
    lines = run_hal(capfd, "bench", *MLP, "-b", "a-long-backend", "--rounds", 1).out.splitlines()
    table = lines[: next((i for i, line in enumerate(lines) if "slower" in line), None)]
    assert max(map(len, table)) <= 80 and not any("…" in line for line in table)
    assert " ".join(table[:2]).split()[-8:] == ["engine", "speed-up", "ms", "ms", "/s", "s", "MB", "error"]
    assert sum(bool(re.search(r"[#.]{6} [\d.]+x( +[\d.,e-]+){6}$", line)) for line in table) == 2


def test_piped_tables_are_not_padded_and_help_is_not_cut(capfd, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    assert not [line for line in run_hal(capfd, "devices").out.splitlines() if line.endswith(" ")]
    monkeypatch.setenv("COLUMNS", "80")
    assert not re.search(r"\w\.\.\.$", run_hal(capfd, "--help").out, re.M)


def test_a_long_warning_is_wrapped(capfd, site):
    site.backend("acme", "@hookimpl\ndef hal_validate_config(): yield hal.HalWarning('many words ' * 40)")
    compiled, checked = (run_hal(capfd, command, *MLP, "-b", "acme") for command in ("compile", "check"))
    for text in (compiled.err, checked.out):
        assert text.count("words") == 40 and max(map(len, text.splitlines())) <= 120


def test_compile_says_what_it_wrote_and_counts_its_steps(capfd, tmp_path):
    (tmp_path / "hal.toml").write_text("[buckets]\ndims = {input = 0}\nsizes = [2, 3, 4]")
    flags = ["-b", "ipu", "-d", "emulator", "-c", tmp_path / "hal.toml", "-o", tmp_path / "a.hal"]
    lines = run_hal(capfd, "compile", *MLP, *flags).err.splitlines()
    assert "hal: verify (bucket 2 of 3)" in lines and len(lines) == len(set(lines))
    assert re.fullmatch(r"wrote .*a\.hal \([\d.]+ kB\)", lines[-1])


def test_a_share_is_never_rounded_up_to_all():
    report = Report("acme", "chip", fallback_ops=["aten.sort"], compiled_share=0.999, arithmetic_share=0.034)
    assert "3% of the arithmetic, 99% of the operators" in str(report)


@pytest.mark.parametrize(
    ("given", "said"),
    [("wide.npy", 'astype("float32")'), ("x" * 300, "neither a spec"), ("x" * 300 + ".npy", "does not exist")],
)
def test_a_bad_input_names_its_fix(capfd, tmp_path, monkeypatch, given, said):
    monkeypatch.chdir(tmp_path)
    numpy.save("wide.npy", numpy.ones((2, 4)))
    result = run_hal(capfd, "compile", MLP[0], "-b", "torch", "--input", given)
    assert result.code == 2 and said in result.err


def test_a_loader_that_lacks_a_package_says_so_and_never_asks_the_hub_to_convert(capfd, monkeypatch):
    def lacking(*args, **kwargs):
        assert os.environ["DISABLE_SAFETENSORS_CONVERSION"] == "true"
        raise ImportError(
            "\nDetr requires the timm library but it was not found. You can install it with pip:\n`pip install timm`."
        )

    monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "")
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", lacking)
    error = run_hal(capfd, "compile", "hf:some/detr", "-b", "torch", "--json").json["error"]
    assert error["message"].endswith("with pip: `pip install timm`.") and "hub" not in error["help"]


def test_a_route_that_timed_out_goes_last_for_later_signatures(backend):
    tried = []

    def build(request):
        tried.append(request.route)
        if request.route == "slow":
            raise hal.CompileTimeoutError("it did not finish")
        return Traced(request)

    fast = hal.compile(mlp(), backend=backend(build, routes=["slow", "quick"]), inputs="float32[1,4]")
    fast(torch.ones(2, 4))
    assert tried == ["slow", "quick", "quick"] and "did not finish" in fast.report.rejected_routes["slow"]


def test_it_needs_no_fcntl(tmp_path):
    """As on Windows. Only the modules that ask for it from now on are refused."""
    done = run_python(f"""
        import sys, torch, filelock
        sys.modules["fcntl"] = None
        import hal
        fast = hal.compile(torch.nn.Tanh().eval(), backend="ipu", device="emulator", inputs="float32[2]")
        fast.save({str(tmp_path / "a")!r})
        print(hal.load({str(tmp_path / "a")!r}, trust=True)(torch.zeros(2)).tolist())
    """)
    assert done.code == 0 and done.json == [0, 0], done.err
