import sys

import pytest
import torch

import hal
from support.commands import run_python
from support.models import Function, mlp

FAULTS = {
    "import": ("import no_such_sdk", "no_such_sdk"),
    "exit": ("import sys; sys.exit(3)", "SystemExit"),
    "hung import": ("import time; time.sleep(60)", "timed out"),
    "misspelt hook": ("@hookimpl\ndef hal_compil(request): pass", "did you mean 'hal_compile'"),
    "unknown argument": ("@hookimpl\ndef hal_compile(model): pass", "model"),
    "missing hook": ("del hal_compile", "lacks the hook hal_compile"),
    "nonsense description": ("@hookimpl\ndef hal_backend(): return 7", "not a hal.plugin.Backend"),
    "newer contract": ("@hookimpl\ndef hal_backend(): return Backend('acme', contract=99)", "contract 99"),
    "duplicate": ("@hookimpl\ndef hal_backend(): return Backend('torch')", "duplicate"),
    "raising probe": ("@hookimpl\ndef hal_devices(): raise OSError('no driver')", "no driver"),
    "exiting probe": ("@hookimpl\ndef hal_devices(): raise SystemExit(1)", "SystemExit"),
    "hung probe": ("@hookimpl\ndef hal_devices(): __import__('time').sleep(60)", "timed out"),
    "nonsense devices": ("@hookimpl\ndef hal_devices(): return ['chip']", "list of Device"),
    "no devices": ("@hookimpl\ndef hal_devices(): return []", "found no device"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_plugin_gets_a_row_and_harms_no_other(site, monkeypatch, fault):
    source, reason = FAULTS[fault]
    hal.devices()  # Slow first imports must not meet the short limit.
    monkeypatch.setenv("HAL_PROBE_TIMEOUT", "1.5")
    site.backend("acme", source)
    site.backend("zeta")
    (row,) = [device for device in hal.devices() if device.backend == "acme"]
    assert row.status == "unavailable"
    assert reason in row.reason
    for healthy in ("torch", "zeta"):
        assert hal.compile(mlp(), backend=healthy, inputs="float32[2,4]").report.verified
    with pytest.raises((hal.PluginError, hal.UnavailableError), match=reason):
        hal.compile(mlp(), backend="acme")


@pytest.mark.parametrize(
    ("source", "kind", "stage"),
    [
        ("@hookimpl\ndef hal_validate_config(request): raise KeyError('boom')", hal.PluginError, "validate"),
        (
            "@hookimpl\ndef hal_assert_available(request): raise KeyError('boom')",
            hal.UnavailableError,
            "availability",
        ),
        ("@hookimpl\ndef hal_compile(request): raise KeyError('boom')", hal.CompileError, "compile"),
        ("def alter(*arguments): raise KeyError('boom')", hal.ExecutionError, "run"),
    ],
)
def test_nothing_reaches_the_caller_bare(site, source, kind, stage):
    site.backend("acme", source)
    with pytest.raises(kind, match="boom") as caught:
        hal.compile(mlp(), backend="acme", inputs="float32[2,4]")
    assert (caught.value.backend, caught.value.stage) == ("acme", stage)
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize(
    "source",
    [
        "@hookimpl\ndef hal_compile(request): return 'a program'",
        "@hookimpl\ndef hal_validate_config(request): yield 'a problem'",
        "def alter(results, *rest): return results[0]",
        "def alter(results, inputs, request): inputs[0].zero_(); return results",
        "kept = []\ndef alter(results, *rest): kept.append(results[0]); return [kept[0].copy_(results[0])]",
    ],
)
def test_breach_of_contract(site, source):
    site.backend("acme", source)
    with pytest.raises(hal.PluginError):
        hal.compile(mlp(), backend="acme", inputs="float32[2,4]")


def test_validation_comes_before_availability(site):
    site.backend(
        "acme",
        """
        @hookimpl
        def hal_devices():
            raise hal.UnavailableError("no SDK", code="sdk-missing", help="install it")

        @hookimpl
        def hal_validate_config(request):
            if len(request.model) != 3:
                yield hal.IncompatibleConfigError("first")
                yield hal.IncompatibleConfigError("second")
        """,
    )
    with pytest.raises(hal.IncompatibleConfigError, match=r"(?s)first.*second"):
        hal.compile(mlp()[:2], backend="acme")
    with pytest.raises(hal.UnavailableError, match="no SDK"):
        hal.compile(mlp(), backend="acme")
    report = hal.check(mlp(), backend="acme")
    assert (report.ok, report.available, report.warnings[0].code) == (True, False, "sdk-missing")


def test_devices_that_are_not_ready_are_used_only_when_named(site):
    site.backend(
        "acme",
        """
        @hookimpl
        def hal_devices():
            return [Device("sim", "simulated"), Device("offline", "compile-only"), Device("chip:0", "busy", "in use")]
        """,
    )
    with pytest.raises(hal.UnavailableError, match="busy: in use"):
        hal.compile(mlp(), backend="acme")
    assert hal.compile(mlp(), backend="acme", device="sim", inputs="float32[2,4]").report.verified
    offline = hal.compile(mlp(), backend="acme", device="offline", inputs="float32[2,4]")
    assert offline.report.verified is None
    with pytest.raises(hal.UnavailableError, match="only compile"):
        offline(torch.randn(2, 4))


def test_first_route_that_compiles_and_verifies_is_taken(site):
    site.backend(
        "acme",
        """
        @hookimpl
        def hal_routes(request):
            return ["crashes", "wrong", "right", "unused"]

        def alter(results, inputs, request):
            assert request.route != "crashes"
            return [result + (request.route == "wrong") for result in results]
        """,
    )
    report = hal.compile(mlp(), backend="acme", inputs="float32[2,4]").report
    assert (report.route, list(report.rejected_routes)) == ("right", ["crashes", "wrong"])


def test_mhlo_has_a_row_on_every_python():
    (row,) = [device for device in hal.devices() if device.backend == "mhlo" and device.name in ("cpu", "-")]
    assert row.status == "ready" if sys.version_info >= (3, 11) else "Python 3.11" in row.reason


def test_import_and_help_load_no_torch():
    result = run_python(
        """
        import sys, hal, hal.plugin, hal.cli, hal_mhlo, hal_native
        hal.Config(backend="mhlo", inputs="float32[1]")
        sys.argv = ["hal", "compile", "--help"]
        try:
            hal.cli.main()
        except SystemExit:
            print(sorted({"torch", "jax", "torch_mlir"} & set(sys.modules)))
        """
    )
    assert "--backend" in result.out
    assert result.out.endswith("[]\n")


def test_a_graph_on_an_old_torch_names_the_version(backend, monkeypatch):
    monkeypatch.setattr("hal._torch.tracing.OLDEST_FOR_GRAPHS", "99.0")
    with pytest.raises(hal.UnavailableError, match="graph capture needs torch 99") as caught:
        hal.compile(mlp(), backend=backend(lambda request: request.graph()), inputs="float32[2,4]")
    assert caught.value.code == "sdk-version"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it needs torch.export")
def test_check_exports_for_a_backend_that_needs_the_graph_and_has_no_dry_run(site):
    site.backend("acme", "@hookimpl\ndef hal_load(request, files): pass")
    model, inputs = Function(lambda x: x + 1 if x.sum() > 0 else x - 1), torch.ones(2)
    assert [problem.code for problem in hal.check(model, backend="acme", inputs=inputs).problems] == ["data-dependent"]
    assert hal.check(model, backend="torch", inputs=inputs).ok
