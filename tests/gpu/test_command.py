"""`python tests/gpu`, rehearsed on the CPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gpu import decoding, device_checks, timing

CPU = torch.device("cpu")
REHEARSED = {name.split()[0]: name for name in reversed(device_checks.CHECKS) if not name.startswith("conforms")}
"""Each check, for its first subject. CI has a step of its own for conformance."""


@pytest.mark.slow
@pytest.mark.parametrize("name", REHEARSED.values())
def test_the_checks_themselves_run(name):
    verdict, details = device_checks.outcome(name, CPU)
    assert verdict == "pass" or (verdict, details) == ("not run", "it is for CUDA"), details


@pytest.mark.slow
def test_the_command_runs_checks_in_processes_and_counts_one_that_is_not_run_as_no_pass():
    command = [sys.executable, Path(__file__).parent, "--device", "cpu", "-k", "leaves_the"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[:4]) == (1, ["not", "run", "leaves_the_memory", "mhlo"]), done.stderr


@pytest.mark.slow
def test_a_workload_is_timed():
    call, first, choice = timing.prepare("ResNet-50, 32 images", "mhlo", CPU, small=True)
    assert first > 0 and timing.seconds_of(call) > 0 and choice == "mhlo, stablehlo-xla"


@pytest.mark.slow
def test_decoding_is_timed(monkeypatch):
    monkeypatch.setitem(decoding.WORKLOADS["Llama 1B, 32 requests"], "requests", 2)
    call, _, choice = decoding.prepare("Llama 1B, 32 requests", "mhlo", CPU, small=True)
    assert call() == 16 and decoding.seconds_of(call) > 0 and choice == "mhlo, stablehlo-xla"


def test_a_target_for_decoding_is_a_rate_or_a_multiple_of_the_peer_s():
    assert decoding.verdict("Llama 1B decoding", "mhlo", (1 / 600, 1), (1 / 250, 1)) == "MISSED: 600 tokens/s, of 625"
    assert decoding.verdict("Llama 8B decoding", "mhlo", (1 / 170, 1), None) == "met: 170 tokens/s, of 160"


def test_a_target_is_missed_by_a_slow_call_or_a_slow_first_call():
    rows = [(1.2, 9), (1.3, 9), (1.2, 11)]
    verdicts = [timing.verdict("BERT, 1 x 128", "mhlo", row, (1.0, 10)) for row in rows]
    assert verdicts == ["met", "MISSED: over 1.25x", "MISSED: slower to compile"]
