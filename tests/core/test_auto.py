import pytest
import torch
from torch.testing import assert_close

import hal
from support.commands import run_hal
from support.models import mlp

X = torch.ones(2, 4)
SLOW = """
import time
def alter(results, inputs, request):
    time.sleep(0.03)
    return results
"""
WRONG = "def alter(results, inputs, request): return [result * 1.1 for result in results]"


@pytest.fixture
def rivals(site, monkeypatch):
    monkeypatch.setenv("HAL_DISABLE_PLUGINS", "mhlo,torch,ort")
    site.backend("drowsy", SLOW)
    site.backend("liar", WRONG)
    site.backend("quick")


def test_the_fastest_that_verifies_is_kept_explained_and_remembered(rivals):
    model = mlp()
    fast = hal.compile(model, backend="auto", inputs=X)
    assert_close(fast(X), model(X))
    reasons = {candidate.backend: candidate.reason for candidate in fast.report.candidates}
    assert fast.report.backend == "quick" and reasons["quick"] is None
    assert "slower" in reasons["drowsy"] and "verification" in reasons["liar"] and "unavailable" in reasons["ipu"]
    again = hal.compile(model, backend="auto")
    assert_close(again(X), model(X))
    assert again.report.backend == "quick" and all(candidate.remembered for candidate in again.report.candidates)


def test_when_nothing_works_every_reason_is_given(site, monkeypatch):
    monkeypatch.setenv("HAL_DISABLE_PLUGINS", "mhlo,torch,ort")
    site.backend("liar", WRONG)
    with pytest.raises(hal.CompileError, match=r"(?s)liar on chip: verification.*switched off"):
        hal.compile(mlp(), backend="auto", inputs=X)


def test_options_are_tables_by_backend(rivals):
    assert hal.check(mlp(), backend="auto", inputs=X, options={"quick": {}}).ok
    assert "table for each backend" in hal.check(mlp(), backend="auto", options={"runtime": "xla"}).problems[0].message


def test_bench_times_each_usable_backend_and_names_the_slower_and_the_failed(rivals, capfd):
    flags = ["bench", "support.models:mlp", "--input", "float32[2,4]", "--rounds", 1]
    rows = {row["backend"]: row for row in run_hal(capfd, *flags, "--json").json["results"]}
    assert list(rows) == ["eager", "drowsy", "liar", "quick"]
    assert rows["liar"]["error"]["code"] == "verification" and rows["liar"]["median_ms"] is None
    drowsy = rows["drowsy"]
    assert drowsy["p95_ms"] >= drowsy["median_ms"] >= 30 and drowsy["max_abs_error"] == 0
    assert drowsy["throughput"] == pytest.approx(2000 / drowsy["median_ms"])
    assert "drowsy on chip is slower than eager" in run_hal(capfd, *flags, "--backend", "drowsy").out
    assert run_hal(capfd, *flags, "--backend", "liar").code == 5


def test_closing_reaches_the_chosen_program_behind_a_fallback(site, monkeypatch):
    monkeypatch.setenv("HAL_DISABLE_PLUGINS", "mhlo,torch,ort")
    site.backend("acme", "@hookimpl\ndef hal_backend(): return Backend('acme', fallback=True)")
    fast = hal.compile(mlp(), backend="auto", inputs=X, fallback=True)
    fast.close()
    with pytest.raises(hal.ExecutionError, match="closed"):
        fast(X)
