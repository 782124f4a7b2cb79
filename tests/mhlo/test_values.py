"""Sizes and assertions that depend on values."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import hal
from hal.conformance.case import expect
from support.models import Function, Parts

X = torch.linspace(-1, 1, 24).view(6, 4)


def experts(self, x):
    weight, choice = self.gate(x).softmax(-1).topk(2)
    total = torch.zeros_like(x)
    for index, expert in enumerate(self.experts):
        token, slot = torch.where(choice == index)
        total.index_add_(0, token, expert(x[token]) * weight[token, slot, None])
    return total


def selections(x):
    chosen, rows, changed = x > 0, x[x[:, 0] > 0], x.clone()
    changed[chosen] = x[chosen].sqrt()
    whole = (x * 3).long()
    return (
        changed,
        (x[chosen].sum(), x[chosen].mean(), rows.softmax(1).t().sum(1), x[chosen].numel() * x),
        (12 // whole[whole != 0]).sum(),
        x.masked_select(x < 9).max(),
        (x[x > -9][x[x > -9] < 9].min(0), torch.cat([x[chosen], x[0], x[~chosen]])[3], x[chosen].half().mean()),
        F.cross_entropy(F.normalize(rows, dim=1), x.argmax(1)[x[:, 0] > 0], reduction="sum"),
        x[chosen[:, 0].sum().item() :].sum(0),
        x[: chosen[:, 0].sum().item()].sum(0),
    )


@pytest.mark.slow
def test_sizes_that_depend_on_values_compile_whole():
    parts = {"gate": nn.Linear(4, 3), "experts": nn.ModuleList(nn.Linear(4, 4) for _ in range(3))}
    model = Parts(lambda self, x: (experts(self, x), selections(x)), **parts)
    compiled, inputs = hal.compile(model, inputs=X), [-X, X.abs(), -X.abs(), torch.ones(6, 4)]
    with torch.no_grad():
        expect([*map(compiled, inputs)], [*map(model, inputs)])


def test_the_last_marked_token_of_each_row_and_positions_read_from_tensors():
    def forward(x, marks, at):
        torch._check(marks.sum(1).unique_consecutive().numel() == 1)
        torch._check(x[marks].shape[0] // 2 >= 1)
        start, x = at.item(), x.clone()
        torch._check(start >= 0)
        torch._check(start <= 1)
        x[:, start : start + 2] = 7
        return x[marks].view(2, -1, 4)[:, -1], x[start]

    compiled, x = hal.compile(Function(forward)), X.view(2, 3, 4)
    for marks, at in (([[1, 0, 0], [0, 0, 1]], 1), ([[1, 0, 1], [1, 1, 0]], 0)):
        arguments = x, torch.tensor(marks).bool(), torch.tensor(at)
        expect(compiled(*arguments), forward(*arguments))
    with pytest.raises(hal.InputError):
        compiled(x, torch.tensor([[1, 0, 1], [0, 1, 0]]).bool(), torch.tensor(0))


def test_a_size_that_depends_on_values_may_prove_constant():
    def function(x):
        count = x[:1, 0].unique_consecutive().numel()
        torch._check(count == 1)
        return x * count, torch.ones(3) * count, torch.scalar_tensor(count), torch.full((2,), count), x[:count].sum(0)

    x = torch.randn(4, 3)
    expect(hal.compile(Function(function), inputs=x)(x), function(x))


def test_a_write_takes_one_value_for_each_place_or_one_for_all():
    def forward(x, places, values):
        result = x.clone()
        result[:, places] = x[:, values]
        return result, x[places.nonzero().squeeze()].sum(0)

    compiled, masks = hal.compile(Function(forward), verify=False), torch.ones(4, 4).tril().bool()
    for places, values in ((masks[2], masks[0]), (masks[1], masks[1].flip(0))):
        expect(compiled(X, places, values), forward(X, places, values))
    with pytest.raises(hal.InputError, match="number of values"):
        compiled(X, masks[2], masks[1])
    with pytest.raises(hal.InputError, match="squeeze"):
        compiled(X, masks[0], masks[0])


def test_an_operator_that_would_mix_the_padding_in_is_refused():
    (problem,) = hal.check(Function(lambda x: x[x > 0].softmax(0).sum()), inputs=X).problems
    assert "aten._softmax.default cannot take" in problem.notes[0]


def test_assertions_become_checks_at_run_time():
    def forward(x, spread):
        assert x.abs().sum().item() > 0
        assert torch.allclose(x, x.flip(0).flip(0))
        assert x.equal(x + 0)
        if (x > 1e4).any() or x.isnan().any():
            raise ValueError(f"too large for {x.shape}")
        normal = torch.distributions.Normal(x, spread, validate_args=True)
        joint = torch.distributions.MultivariateNormal(x, spread.mean(0).diag(), validate_args=True)
        return normal.log_prob(x * 2), joint.log_prob(x / 2)

    compiled = hal.compile(Function(forward), inputs=(X, X.exp()))
    expect(compiled(-X, X.cos()), forward(-X, X.cos()))
    for arguments, words in (((X * 0, X.exp()), "assertion"), ((X * 1e5, X.exp()), "too large"), ((X, X), "Expected")):
        with pytest.raises(hal.InputError, match=words) as caught:
            compiled(*arguments)
        assert "test_values.py" in str(caught.value)


def test_equal_takes_its_arguments_by_name():
    def function(x):
        assert torch.equal(input=x, other=x.abs())
        return x + 1

    expect(hal.compile(Function(function))(X.abs()), function(X.abs()))
