import platform

import pytest
import torch

from gpu import checks

EACH = pytest.mark.parametrize(("check", "subject"), checks.CHECKS, ids=lambda each: getattr(each, "__name__", each))


@pytest.fixture(scope="module")
def for_cuda(tmp_path_factory):
    assert torch.cuda.is_available(), "these tests need an NVIDIA GPU, and PyTorch's build for CUDA"
    checks.make(folder := tmp_path_factory.mktemp("cuda"), "cuda:sm_70")
    return folder


@pytest.mark.gpu
@EACH
def test_on_a_gpu(for_cuda, check, subject):
    verdict, details = checks.outcome(check, subject, for_cuda, torch.device("cuda:0"))
    if verdict == "not run":
        pytest.skip(details)
    assert verdict == "pass", details


@pytest.mark.slow
def test_the_checks_themselves_run_on_the_cpu(tmp_path):
    checks.make(tmp_path, platform.machine())
    for check, subject in checks.CHECKS:
        if check is not checks.leaves_the_memory and subject != "ort":
            verdict, details = checks.outcome(check, subject, tmp_path, torch.device("cpu"))
            assert verdict == "pass", details
