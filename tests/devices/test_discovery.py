import os
from pathlib import Path

import pytest
import torch

import hal
from hal.plugin import Device
from hal_mhlo.devices import iree
from hal_mhlo.runtimes import iree_compiler
from support.commands import run_hal, run_python
from support.models import mlp

X = torch.linspace(-1, 1, 8).view(2, 4)
STAND_IN = {**os.environ, "PYTHONPATH": str(Path(__file__).with_name("stand_in"))}
CUDA_DUMP = """# --device=cuda://GPU-1
#   NVIDIA H100 80GB HBM3
- gpu-compute-capability: 9.0
"""


def test_asking_for_an_absent_accelerator_says_what_its_row_says():
    rows = [row for row in hal.devices() if row.backend in ("mhlo", "torch")]
    assert {"cuda", "rocm", "tpu", "vulkan", "metal", "xpu", "mps"} <= {row.name.partition(":")[0] for row in rows}
    absent = [row for row in rows if row.status == "unavailable"]
    assert absent
    for row in absent:
        for name in (row.name, f"{row.name}:1"):
            with pytest.raises(hal.UnavailableError) as caught:
                hal.compile(mlp(), backend=row.backend, device=name)
            assert row.reason in caught.value.message and row.help in caught.value.help


def test_a_software_device_is_used_only_when_named(llvmpipe, capfd):
    (row,) = [row for row in run_hal(capfd, "devices", "--json").json if row["name"] == "vulkan:0"]
    assert row["status"] == "simulated" and row["memory"] > 2**28
    assert hal.check(mlp()).device == "cpu"
    assert hal.check(mlp(), device="vulkan").device == "vulkan:0"
    assert not hal.check(mlp(), backend="auto", device="vulkan").available


def test_the_default_device_needs_no_driver_to_be_loaded(monkeypatch):
    monkeypatch.setattr(iree, "probe", pytest.fail)
    assert hal.check(mlp(), inputs=X).ok and hal.check(mlp(), inputs=X, device="cpu").ok


@pytest.mark.parametrize(("script", "fault"), [("kill -SEGV $$", "killed by SIGSEGV"), ("sleep 60", "did not finish")])
def test_a_driver_that_crashes_or_hangs_costs_only_its_row(monkeypatch, tmp_path, script, fault):
    tool = tmp_path / "tool"
    tool.write_text(f"#!/bin/sh\ncase $1 in *vulkan) {script};; esac\nexit 1")
    tool.chmod(0o755)
    monkeypatch.setattr(iree, "runtime_tool", lambda name: str(tool))
    monkeypatch.setattr(iree, "probe", iree.probe.__wrapped__)
    monkeypatch.setenv("HAL_PROBE_TIMEOUT", "4")
    rows = {row.name: row for row in hal.devices() if row.backend == "mhlo"}
    assert rows["cpu"].status == "ready" and fault in rows["vulkan"].reason


def test_a_gpu_that_iree_does_not_know_gets_code_for_an_earlier_one():
    (found,) = iree.read_dump("cuda", CUDA_DUMP, [{"memory": 81000 << 20}])
    assert (found.machine.name, found.description, found.memory) == ("cuda:0", "NVIDIA H100 80GB HBM3", 81000 << 20)
    assert iree_compiler.instruction_sets(found.machine) == []  # It raises if IREE does not compile.


def test_passing_over_a_better_kind_of_device_is_a_warning():
    class Hooks:
        @hal.plugin.hookimpl
        def hal_backend(self):
            return hal.plugin.Backend("two")

        @hal.plugin.hookimpl
        def hal_devices(self):
            return [Device("chip", "busy", "it is in use"), Device("cpu"), Device("other", "unavailable")]

        @hal.plugin.hookimpl
        def hal_compile(self, request):
            raise AssertionError

    hal.plugin.register(Hooks())
    try:
        (warning,) = hal.check(mlp(), backend="two").warnings
        assert "chip is busy: it is in use" in warning.message
        assert not hal.check(mlp(), backend="two", device="cpu").warnings
    finally:
        hal.plugin.unregister("two")


@pytest.mark.slow
def test_any_pjrt_plugin_gives_devices():
    done = run_python(
        """
        import os, torch, hal
        model, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
        print([row.name for row in hal.devices() if row.backend == "mhlo" and row.status == "ready"][:3])
        fast = hal.compile(model, inputs=x)
        print(fast.report.device, fast.report.verified, hal.compile(model, inputs=x, device="stand_in:1").report.device)
        print(os.environ["STAND_IN_SAW"], "XLA_PYTHON_CLIENT_PREALLOCATE" in os.environ)
        print("the driver for xla" in fast.__reduce_ex__(4)[1][1]["manifest"]["versions"])
        """,
        env=STAND_IN,
    )
    lines = ["['stand_in:0', 'stand_in:1', 'cpu']", "stand_in:0 True stand_in:1", "false False", "True"]
    assert done.out.splitlines() == lines, done.err


@pytest.mark.slow
def test_a_device_that_only_this_process_can_open():
    done = run_python(
        """
        import os
        os.environ["STAND_IN"] = f"exclusive:{os.getpid()}"
        import jax, torch, hal
        jax.devices()
        report = hal.compile(torch.nn.Linear(4, 3), inputs="float32[2,4]").report
        print(report.device, report.route, report.verified)
        """,
        env=STAND_IN,
    )
    assert done.out == "stand_in:0 stablehlo-xla True\n", done.err


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "why"), [("slow", "did not finish in"), ("broken", "cannot be opened")])
def test_a_plugin_that_is_slow_or_broken_is_not_passed_over_in_silence(mode, why):
    source = "import jax, torch, torch_mlir.ir, hal; print(hal.check(torch.nn.ReLU()))"
    done = run_python(source, env={**STAND_IN, "STAND_IN": mode, "HAL_PROBE_TIMEOUT": "4" if mode == "slow" else "40"})
    assert "the default device is cpu" in done.out and why in done.out, done
