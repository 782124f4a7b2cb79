"""Kernels, int8, threads and profiles through the real toolchain."""

import copy
import ctypes
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import jaxlib
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hal
from hal import host
from hal.conformance.case import Function, expect
from hal.plugin import usable_cpus
from hal_mhlo.kernels import ffi, llvm, team
from hal_mhlo.kernels.formulas import row_mask
from hal_mhlo.kernels.specs import Product
from support.commands import run_hal, run_python
from support.generation import llama, prompt
from support.models import Parts

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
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


def sleeps_of_pool_threads():
    """How often each thread of XLA's and IREE's pools has gone to sleep, as soon as all of them are asleep."""

    def look():
        found = {}
        for thread in Path("/proc/self/task").iterdir():
            with suppress(OSError):  # A thread of something else has ended.
                status = dict(line.split(":", 1) for line in (thread / "status").read_text().splitlines())
                if "XLAEigen" in status["Name"] or "iree-worker" in status["Name"]:
                    found[thread] = int(status["voluntary_ctxt_switches"]) if "sleeping" in status["State"] else None
        return found

    while None in (sleeps := look()).values() or sleeps != look():
        os.sched_yield()
    return sleeps


def pool_threads_woken_by(action):
    before = sleeps_of_pool_threads()
    action()
    return sum(sleeps != before.get(thread) for thread, sleeps in sleeps_of_pool_threads().items())


class Rendezvous:
    """Wraps hal's kernels, so that a task waits until `expected` threads are each running one. `peak` counts them."""

    TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)

    def __init__(self, monkeypatch):
        self.expected, self.peak, self._running, self._changed, self._kept = 1, 0, 0, threading.Condition(), []
        address = llvm.Library.address
        monkeypatch.setattr(llvm.Library, "address", lambda *args: self._wrapped(address(*args)))

    def _wrapped(self, address):
        kernel, tasks = (ctypes.c_int64 * 2).from_address(address)

        @self.TASK
        def task(buffers, number):
            with self._changed:
                self._running += 1
                self.peak = max(self.peak, self._running)
                self._changed.notify_all()
                if not self._changed.wait_for(lambda: self.peak >= self.expected, timeout=120):
                    self.expected = 0  # The others will never come, so let the test fail.
            self.TASK(kernel)(buffers, number)
            with self._changed:
                self._running -= 1

        record = (ctypes.c_int64 * 2)(ctypes.cast(task, ctypes.c_void_p).value, tasks)
        self._kept += [task, record]
        return ctypes.addressof(record)


@pytest.mark.parametrize("route", ["stablehlo-xla", pytest.param("linalg-iree", marks=pytest.mark.slow)])
def test_threads_follow_pytorch_s_with_no_compilation_and_no_loss_of_state(route, monkeypatch):
    def forward(self, x):
        self.calls += 1
        return self.layers(x)

    monkeypatch.setattr(host, "_cpu_quota", lambda: None)
    model, x, before = Parts(forward, layers=network()), X.repeat(20, 1), torch.get_num_threads()
    model.register_buffer("calls", torch.zeros(()))
    kernels, fast = Rendezvous(monkeypatch), hal.compile(model, inputs=x, route=route)
    try:
        for count in (1, 2, 3, 1):
            torch.set_num_threads(count)
            kernels.expected, kernels.peak = count, 0
            expect(fast(x), model.layers(x))
            woken = pool_threads_woken_by(lambda: fast(x))
            if route == "stablehlo-xla":  # The caller works too, and any thread of the pool may be its helper.
                assert kernels.peak == count and (0 < woken <= count if count > 1 else woken == 0)
            else:
                assert woken == (count if count > 1 else 0)
    finally:
        torch.set_num_threads(before)
    assert fast.report.compilations == 1 and model.calls == 8


def test_code_from_a_machine_with_fewer_cores_is_compiled_again(tmp_path, monkeypatch):
    def splits_its_loop(fast):
        expect(fast(x), x.sin())
        return (
            "outer_dimension_partitions"
            in executables(fast)[0]._runtime.programs[0].executable.hlo_modules()[0].to_string()
        )

    if usable_cpus() < 2:
        pytest.skip("it needs two CPUs")
    x, cores = torch.randn(1024, 1024), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # The compiler's process inherits this.
    try:
        small = hal.compile(Function(torch.sin), inputs=x, threads=1)
    finally:
        os.sched_setaffinity(0, cores)
    small.save(tmp_path / "small.hal")
    assert not splits_its_loop(small)
    assert splits_its_loop(hal.compile(Function(torch.sin), inputs=x))  # Not the cache's entry.
    large = hal.load(tmp_path / "small.hal")
    assert splits_its_loop(large)
    large.save(tmp_path / "large.hal")

    assert not splits_its_loop(hal.load(tmp_path / "small.hal", threads=1))
    with monkeypatch.context() as patch:
        patch.setattr(host, "_cpu_quota", lambda: 1)
        assert not splits_its_loop(hal.load(tmp_path / "small.hal"))
        assert hal.load(tmp_path / "large.hal").report.compilations == 0
    monkeypatch.setitem(sys.modules, "torch_mlir.ir", None)
    assert not splits_its_loop(hal.load(tmp_path / "small.hal"))


def test_idle_helpers_spin_only_within_the_cpu_quota():
    """A helper yields once after each kernel that it finds, and hundreds of times if it then waits for another."""
    script = """
        import ctypes, os, torch, hal
        from hal import host
        from hal_mhlo.kernels import language, team

        def count_yield():
            if language.builder().function.name == "help":
                place = language.builder().inttoptr(language.INDEX(ctypes.addressof(yields)), language.ADDRESS)
                language.builder().atomic_rmw("add", place, language.INDEX(1), "acq_rel")

        yields, team.yield_thread = ctypes.c_int64(), count_yield
        host._cpu_quota, host.schedulable_cpus = lambda: {quota}, lambda: 64
        fast = hal.compile(torch.nn.Linear(256, 256), inputs=(x := torch.randn(512, 256)), threads=2, verify=False)
        fast(x)
        while any("State:\\tR" in open(f"/proc/self/task/{{thread}}/status").read()
                  for thread in os.listdir("/proc/self/task") if int(thread) != os.getpid()):
            os.sched_yield()
        print(yields.value)
    """
    over, within = (int(run_python(script.format(quota=quota)).out) for quota in (1, 2))
    assert 0 < over < team._IDLE_SPINS <= within


@pytest.mark.parametrize(("package", "version"), [("jaxlib", "0.12.0.dev1"), ("jaxlib", "0.10.1"), ("jax", "1.0.0")])
def test_a_jax_whose_ffi_is_unknown_is_refused(package, version, monkeypatch):
    monkeypatch.setattr(f"{package}.__version__", version)
    with pytest.raises(hal.UnavailableError, match=f"this is {package} {version}") as caught:
        hal.compile(nn.Linear(256, 2), inputs=X, route="stablehlo-xla")
    assert caught.value.code == "sdk-version"
    requirement = re.search(r'"jax.*?(?=")', caught.value.help)[0]
    assert all(requirement in (ROOT / page).read_text() for page in ("pyproject.toml", "docs/devices.md"))


def test_the_ffi_offsets_are_those_of_the_installed_jaxlib():
    words = {
        ("XLA_FFI_CallFrame", "extension_start"): ffi._EXTENSION,
        ("XLA_FFI_CallFrame", "api"): ffi._API,
        ("XLA_FFI_CallFrame", "ctx"): ffi._CONTEXT,
        ("XLA_FFI_CallFrame", "args.size"): ffi.OPERAND_COUNT,
        ("XLA_FFI_CallFrame", "args.args"): ffi.OPERANDS,
        ("XLA_FFI_CallFrame", "rets.rets"): ffi.RESULTS,
        ("XLA_FFI_Metadata_Extension", "metadata"): ffi._METADATA,
        ("XLA_FFI_Metadata", "api_version.major_version"): ffi._METADATA_VERSION,
        ("XLA_FFI_Buffer", "data"): ffi.DATA,
        ("XLA_FFI_Buffer", "rank"): ffi.RANK,
        ("XLA_FFI_Buffer", "dims"): ffi.SIZES,
        ("XLA_FFI_Api", "XLA_FFI_ThreadPool_Schedule"): ffi._SCHEDULE,
        ("XLA_FFI_Api", "XLA_FFI_ThreadPool_NumThreads"): ffi._POOL_SIZE,
    }
    claims = [f"offsetof({struct}, {field}) == {8 * word}" for (struct, field), word in words.items()]
    source = '#include "xla/ffi/api/c_api.h"\n' + "".join(f'_Static_assert({each}, "{each}");\n' for each in claims)
    command = ["cc", "-fsyntax-only", "-I", Path(jaxlib.__file__).with_name("include"), "-xc", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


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
