"""A refusal names its cause and the user's line, and its help names a way that works."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close

import hal
from support.models import Parts, mlp

X = torch.linspace(-1, 1, 8).view(2, 4)


@torch.library.custom_op("hal_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("hal_tests::heavy", mutates_args=())
def heavy(x: torch.Tensor) -> torch.Tensor:
    return x @ torch.ones(4, 500) @ torch.ones(500, 4)


heavy.register_fake(torch.empty_like)


def packed(self, x):
    sequence = rnn.pack_padded_sequence(x[..., None], (x[:, 0] > 0).long() + 2, batch_first=True, enforce_sorted=False)
    return self.lstm(sequence)[1][0]


def derivative(self, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(self.net(x).sum(), x)[0]


def quantized():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.ao.quantization.quantize_dynamic(mlp(), {nn.Linear})


UNEXPORTABLE = {
    "quantized modules": quantized,
    "packs sequences": lambda: Parts(packed, lstm=nn.LSTM(1, 3)),
    "takes gradients": lambda: Parts(derivative, net=mlp()),
    "NumPy": lambda: Parts(lambda self, x: torch.from_numpy(x.numpy() * 2)),
    "depends on the values": lambda: Parts(lambda self, x: x if x.sum() > 0 else -x),
    "torch.Generator": lambda: Parts(lambda self, x: x + torch.rand(4, generator=torch.Generator().manual_seed(3))),
}


@pytest.mark.parametrize("cause", UNEXPORTABLE)
def test_a_model_that_does_not_export_is_told_why_and_what_works(cause):
    model = UNEXPORTABLE[cause]()
    with pytest.raises(hal.CompileError) as caught:
        hal.compile(model, inputs=X)
    assert cause in caught.value.message and 'backend="torch"' in caught.value.help
    assert_close(hal.compile(model, backend="torch", inputs=X)(X), model(X))


def test_a_python_number_as_a_result_is_told_what_works():
    with pytest.raises(hal.CompileError, match=r"call \.item\(\) .* afterwards"):
        hal.compile(Parts(lambda self, x: x.sum().item()), inputs=X)


def test_gradients_without_enable_grad_are_told_what_works():
    model = Parts(lambda self, x: torch.autograd.grad(self.net(x.requires_grad_()).sum(), x)[0], net=mlp())
    with pytest.raises(hal.InputError, match="enable_grad"):
        hal.compile(model, inputs=X)


def test_a_helper_s_own_line_is_blamed_and_an_operator_that_writes_has_its_own_name():
    class Model(nn.Module):
        def forward(self, x):
            return self.helper(x + 1)

        def helper(self, x):
            double_(x)
            return x

    (problem,) = hal.check(Model(), inputs=X).problems
    assert problem.message.endswith("cannot compile hal_tests.double_.default")
    assert problem.operators[0].source.endswith("double_(x)")
    assert_close(hal.compile(Model(), inputs=X, fallback=True)(X), (X + 1) * 2)


def test_one_nonzero_in_a_mixture_of_experts_is_one_cause():
    def route(self, x):
        total = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows = (x.argmax(-1) == index).nonzero()[:, 0]
            total = total.index_add(0, rows, expert(x[rows]).softmax(0))
        return total

    (problem,) = hal.check(Parts(route, experts=nn.ModuleList(nn.Linear(4, 4) for _ in range(4))), inputs=X).problems
    assert problem.message.endswith("cannot compile aten.nonzero.default")
    assert len(problem.notes) == 2 and "(4 times)" in problem.notes[0]


def test_the_compiled_share_of_the_arithmetic_sees_into_a_custom_operator():
    report = hal.compile(Parts(lambda self, x: self.net(heavy(x)), net=mlp()), inputs=X, fallback=True).report
    # The layers take 2 * 2 * (32 + 24) operations and 16 for the ReLU; the operator, 2 * 2 * 4000.
    assert (report.compiled_share, report.arithmetic_share) == (0.75, pytest.approx(240 / 16240))


def test_a_result_that_export_mistakes_is_refused_even_without_verification():
    model = Parts(lambda self, x: torch.arange(0, 6, out=torch.zeros(2, 3)) + x.sum())
    with pytest.raises(hal.CompileError, match=r"would be float32\[6\], not float32\[2,3\]"):
        hal.compile(model, inputs=X, verify=False)


def test_moving_a_layer_to_where_it_is_is_no_obstacle():
    assert hal.check(Parts(lambda self, x: self.net.to(x.dtype)(x), net=mlp()), inputs=X).problems == []


def test_a_graph_that_export_gets_wrong_is_not_saved_either(tmp_path):
    @torch.library.custom_op("hal_tests::halved", mutates_args=[])
    def halved(x: torch.Tensor) -> torch.Tensor:
        return x.bfloat16()

    halved.register_fake(torch.empty_like)  # It claims the input's dtype, as an LSTM does under autocast.
    compiled = hal.compile(Parts(lambda self, x: halved(x)), backend="torch", inputs=X)
    with pytest.raises(hal.CompileError, match="would be float32"):
        compiled.save(tmp_path / "model.hal")
