import pytest
import torch
from torch import nn

import hal
from hal.conformance.case import Function, expect


@torch.library.custom_op("hal_tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0) * 3


mystery.register_fake(torch.empty_like)


class Middle(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        turned = x @ torch.linalg.eigh(self.matrix).eigenvectors
        return mystery(turned).relu()


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(4, 4), Middle(), nn.Linear(4, 2)).eval()


X = torch.linspace(-1, 1, 12).view(3, 4)
MISSING = ["aten._linalg_eigh.default", "hal_tests.mystery.default"]


def test_every_missing_operator_is_listed_with_its_module_and_line(model):
    with pytest.raises(hal.UnsupportedOperatorError, match="fallback=True") as caught:
        hal.compile(model, inputs=X)
    assert [(operator.name, operator.module) for operator in caught.value.operators] == [
        (name, "1") for name in MISSING
    ]
    assert "test_fallback.py" in caught.value.operators[1].source
    assert "return mystery(turned).relu()" in str(caught.value)
    assert hal.check(model, inputs=X).problems[0].operators == caught.value.operators
    allowed = hal.check(model, inputs=X, fallback=True)
    assert (allowed.ok, len(allowed.warnings)) == (True, 2)


def test_fallback_reports_what_ran_in_pytorch_and_takes_new_weights(model):
    compiled = hal.compile(model, inputs=X, fallback=True)
    report = compiled.report
    assert (report.verified, sorted(report.fallback_ops), report.compiled_share) == (True, MISSING, 1 - 2 / 6)
    compiled.load_state_dict({name: torch.randn_like(tensor) for name, tensor in model.state_dict().items()})
    expect(compiled(X), model(X))
    assert compiled.report.compilations == 1
    assert compiled.ir("stablehlo").count("func.func @main") == 2


def test_nothing_falls_back_unless_it_must():
    report = hal.compile(nn.Linear(4, 2), inputs=X, fallback=True).report
    assert (report.fallback_ops, report.compiled_share) == ([], 1.0)


def test_shapes_that_depend_on_values():
    def function(x):
        kept = (x * 2)[x > 0]
        return kept + 1, kept.sum() * x.t()

    compiled = hal.compile(Function(function), inputs=X, fallback=True)
    expect([compiled(X), compiled(X - 0.5)], [function(X), function(X - 0.5)])
