"""`gradients=True`."""

import copy
import pickle
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hal
from hal._torch.eager import OperatorMode
from hal.jobs.train.graphs.backward_rules import backward_rules
from support.models import Function, Parts
from support.plugins import Interpreted
from support.training import Classifier, Pair, assert_same_gradients, batch

X = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))


def test_dropout_and_batch_norm_follow_eager(plain):
    pair = Pair(Classifier(nn.Tanh(), nn.BatchNorm1d(8), nn.Dropout()), "gradients", backend=plain).run()
    report = pair.fast.report
    assert report.verified and report.gradient_error < 1e-4 and report.compilations == 1


def test_a_compiled_layer_inside_a_larger_model(plain):
    inner = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4))
    whole = Parts(
        lambda self, x: (hidden := self.first(x), self.inner(hidden) + hidden)[1], first=nn.Linear(4, 4), inner=inner
    )
    fast = copy.deepcopy(whole)
    fast.inner = hal.compile(fast.inner, gradients=True, backend=plain)
    assert_same_gradients(whole, X.clone().requires_grad_(), fast=fast)


def test_accumulation_and_graphs_that_are_alive_together(plain):
    model = Classifier(nn.Tanh(), nn.BatchNorm1d(8))
    twin, batches = copy.deepcopy(model), [batch(), batch()]
    for each in (hal.compile(model, gradients=True, backend=plain), twin):
        first, second = (each(**inputs)["loss"] for inputs in batches)
        (first * 3 + second).backward(retain_graph=True)
        first.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            first.backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_what_only_an_unused_result_reaches_has_no_gradient(plain):
    model = Parts(
        lambda self, x: (self.used(x).sum(), self.other(x), (x * 0).log() * self.used.bias),
        used=nn.Linear(4, 4),
        other=nn.Linear(4, 4),
    )
    fast = assert_same_gradients(model, X.clone().requires_grad_(), loss=lambda result: result[0], backend=plain)
    assert model.other.weight.grad is None
    assert_same_gradients(model, X.clone().requires_grad_(), loss=lambda result: result[1].sum(), fast=fast)
    assert model.used.weight.grad is None


def test_two_parameters_with_one_gradient_do_not_share_its_memory(plain):
    model = Parts(lambda self, x: x * (self.a + self.b), a=nn.Parameter(torch.ones(4)), b=nn.Parameter(torch.ones(4)))
    assert_same_gradients(model, X, backend=plain)
    assert model.a.grad.data_ptr() != model.b.grad.data_ptr()


def test_modes_and_frozen_weights_may_change_back_and_forth(backend):
    compiled = []
    name = backend(lambda request: compiled.append(request) or Interpreted(request))
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 2))
    fast = hal.compile(model, gradients=True, backend=name)
    for _ in range(2):
        for mode, frozen in ((True, False), (False, False), (True, True)):
            assert fast.train(mode).training == model[1].training == mode
            model[0].requires_grad_(not frozen)
            assert_same_gradients(model, X, fast=fast)
    assert len(compiled) == 6


def test_evaluation_sees_updates_that_leave_no_mark(plain):
    model = nn.Linear(4, 2)
    fast = hal.compile(model, gradients=True, backend=plain)
    for _ in range(2):
        fast.train()(X).sum().backward()
        model.weight.data -= model.weight.grad
        with torch.no_grad():
            assert_close(fast.eval()(X), model(X))
            model.weight.data.neg_()
            assert_close(fast(X), model(X))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient.clamp(-0.1, 0.1)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: Reversed.apply(self.layer(x)),
        lambda self, x: checkpoint(lambda x: F.dropout(self.layer(x)), x, use_reentrant=False),
        lambda self, x: checkpoint(lambda x: F.dropout(self.layer(x)), x, use_reentrant=True),
        lambda self, x: F.dropout(x if torch.rand([]) < 0.0 else self.layer(x).t()),
        lambda self, x: self.layer(x) * torch.randn_like(x) + torch.bernoulli(x.sigmoid().detach()),
        lambda self, x: self.layer(x)[x[:, 0] > 0].mean(0),
        lambda self, x: self.layer(x.data) + x,
        lambda self, x: torch.distributions.Normal(self.layer(x), x.exp()).rsample(),
        lambda self, x: self.layer(x) * torch.is_grad_enabled(),
    ],
    ids=[
        "own backward",
        "checkpoint",
        "reentrant checkpoint",
        "layer drop",
        "noise",
        "boolean index",
        "data",
        "distribution",
        "grad mode",
    ],
)
def test_unusual_forwards(plain, function):
    fast = assert_same_gradients(Parts(function, layer=nn.Linear(4, 4)), X.clone().requires_grad_(), backend=plain)
    assert fast.report.gradient_error is not None


@pytest.mark.slow
def test_rarer_operators_on_mhlo():
    def forward(self, x):
        padded = F.pad(self.layer(x)[None], (2, -1), "replicate")[0] + torch.eye(5)
        decoded = self.decoder(x, x, tgt_mask=nn.Transformer.generate_square_subsequent_mask(5))
        return padded.det() + padded.slogdet()[1] + x.masked_scatter(x > 0, decoded)

    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 1, 4), 1)
    model = Parts(forward, layer=nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), decoder=decoder)
    assert_same_gradients(model, X.clone().requires_grad_())


def test_autocast_and_channels_last(plain):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout(), nn.Flatten(), nn.Linear(16, 2)).to(
        memory_format=torch.channels_last
    )
    twin, images, found = copy.deepcopy(model), torch.randn(2, 3, 4, 4), []
    for each in (hal.compile(model, gradients=True, backend=plain), twin):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16):
            result = each(images)
        result.sum().backward()
        found.append([result, *(parameter.grad for parameter in each.parameters())])
    assert_close(*found, rtol=0.02, atol=0.02)


def test_inside_the_caller_s_checkpoint_and_with_a_batch_norm_that_averages(plain):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.BatchNorm1d(4, momentum=None))
    found = []
    for each in (copy.deepcopy(model), hal.compile(model, gradients=True, backend=plain)):
        for x in (X, X * 2):
            checkpoint(each, x, use_reentrant=False)[0].sum().backward()
        found.append([*(parameter.grad for parameter in each.parameters())])
    assert_close(*found, rtol=1e-4, atol=1e-4)
    fresh = nn.BatchNorm1d(4, momentum=None)
    fast = assert_same_gradients(fresh, X, backend=plain)
    assert_same_gradients(fresh, X * 3 + 1, fast=fast)


def test_methods_that_set_the_model_up_reach_it(plain):
    class Model(nn.Linear):
        def freeze(self):
            self.bias.requires_grad_(False)

        def project(self, x):
            return x @ self.weight.T

    fast = hal.compile(Model(4, 2), gradients=True, backend=plain)
    fast.freeze()
    assert not fast.original.bias.requires_grad
    with pytest.warns(hal.HalWarning, match="in PyTorch"):
        fast.project(X)


def with_backward_hook():
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].register_full_backward_hook(lambda *arguments: None)
    return model


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (with_backward_hook, "0 has a backward hook"),
        (lambda: nn.Sequential(hal.compile(nn.Linear(4, 4), backend="torch")), "compiled already"),
        (lambda: Parts(lambda self, x: x * self.listed[0], listed=[nn.Parameter(torch.ones(4))]), "ParameterList"),
        (
            lambda: Parts(lambda self, x: self.table((x > 0).long()), table=nn.Embedding(2, 2, sparse=True)),
            "sparse=False",
        ),
        (lambda: Parts(lambda self, x: self.layer(x) * random.random(), layer=nn.Linear(4, 4)), "torch.rand"),
        (lambda: Parts(lambda self, x: self.layer(x) if x.sum() > 0 else x, layer=nn.Linear(4, 4)), "torch.compile"),
    ],
)
@pytest.mark.filterwarnings("ignore::hal.HalWarning")
def test_what_would_lose_a_gradient_is_refused(plain, build, said):
    with pytest.raises(hal.HalError, match=said):
        hal.compile(build(), gradients=True, backend=plain, inputs=X)


def test_a_second_derivative_is_refused(plain):
    x = X.clone().requires_grad_()
    with pytest.raises(hal.InputError, match="create_graph"):
        torch.autograd.grad(hal.compile(nn.Linear(4, 1), gradients=True, backend=plain)(x).sum(), x, create_graph=True)


def test_a_wrong_backward_is_caught(backend):
    class Wrong(Interpreted):
        def run(self, inputs):
            return [result * (1.05 if "grad_output" in self.graph.input_names else 1) for result in super().run(inputs)]

    with pytest.raises(hal.VerificationError, match=r"the gradient of body\.0\.weight"):
        hal.compile(Classifier(nn.Dropout()), gradients=True, backend=backend(Wrong), inputs=batch())


def test_an_operator_that_the_backward_alone_needs_is_placed_and_falls_back(backend):
    def build(request):
        refused = {node: "" for node in request.graph().module.graph.nodes if node.target is torch.ops.aten.cos.default}
        if refused:
            raise hal.graph.unsupported("acme", refused)
        return Interpreted(request)

    model, name = nn.Sequential(nn.Linear(4, 4), Function(lambda x: x.sin())), backend(build, fallback=True)
    with pytest.raises(hal.UnsupportedOperatorError, match=r"aten\.cos\.default in 1, .*x\.sin\(\)"):
        hal.compile(model, gradients=True, backend=name, inputs=X)
    assert assert_same_gradients(model, X, backend=name, fallback=True).report.fallback_ops == ["aten.cos.default"]


def test_copies_train_and_an_artifact_infers(tmp_path):
    model = nn.Sequential(nn.Linear(4, 2), nn.Dropout())
    fast = assert_same_gradients(model, X, backend="torch")
    assert isinstance(fast, nn.Sequential) and isinstance(fast, hal.CompiledModel)
    for copied in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert copied.original is not model
        assert_same_gradients(copied.original, X, fast=copied)
    fast.save(tmp_path / "a")
    assert model.training
    assert_close(hal.load(tmp_path / "a")(X), model.eval()(X))
    with pytest.raises(hal.ConfigError, match="cannot be trained"):
        hal.load(tmp_path / "a", gradients=True)


def test_through_torch_compile(plain):
    def broken(self, x):
        hidden = F.dropout(self.first(x))
        return self.second(hidden) if hidden.sum() > -100 else hidden

    torch.compiler.reset()
    model = Parts(broken, first=nn.Linear(4, 4), second=nn.Linear(4, 4))
    fast = torch.compile(model, backend="hal", options={"backend": plain})
    for _ in range(2):
        assert_same_gradients(model, X.clone().requires_grad_(), fast=fast)
        model.first.weight.data *= 2


class WithRules(OperatorMode):
    used = False

    def call(self, op, args, kwargs):
        is_tested = op in RULES and ("pool" in str(op) or "convolution" in str(op))
        self.used |= is_tested
        return (RULES[op] if is_tested else op)(*args, **kwargs)


RULES = backward_rules()


def assert_rule_is_right(function, *leaves):
    try:
        result = function(*(leaf.requires_grad_() for leaf in leaves))
    except RuntimeError:  # The settings do not fit the sizes.
        return
    cotangent = torch.randn_like(result)
    expected = torch.autograd.grad(result, leaves, cotangent, retain_graph=True)
    with WithRules() as mode:
        assert_close(torch.autograd.grad(result, leaves, cotangent), expected)
    assert mode.used


small = st.integers(1, 3)


@settings(max_examples=150)
@given(
    st.integers(1, 3),
    st.booleans(),
    small,
    small,
    small,
    st.integers(0, 2),
    st.integers(0, 2),
    small,
    st.integers(5, 8),
)
def test_the_rule_for_convolutions(dims, transposed, taps, stride, dilation, padding, extra, groups, size):
    weight = torch.randn(2 * groups, 2, *[taps] * dims, dtype=torch.float64)
    x, bias = (
        torch.randn(2, 2 * groups, *range(size, size + dims), dtype=torch.float64),
        torch.randn(2 * groups).double(),
    )
    options = [stride] * dims, [padding] * dims, [dilation] * dims, transposed, [extra * transposed] * dims, groups
    assert_rule_is_right(lambda *tensors: torch.convolution(*tensors, *options), x, weight, bias)


@given(
    st.sampled_from([2, 3]),
    st.integers(2, 4),
    small,
    st.integers(0, 1),
    st.booleans(),
    st.booleans(),
    st.none() | small,
)
def test_the_rules_for_pooling(dims, width, stride, padding, ceil, counts_padding, divisor):
    x = torch.randn(2, 2, *range(5, 5 + dims), dtype=torch.float64)
    pool = {name: getattr(F, f"{name}_pool{dims}d") for name in ("avg", "max", "adaptive_avg", "adaptive_max")}
    assert_rule_is_right(lambda x: pool["avg"](x, width, stride, padding, ceil, counts_padding, divisor), x)
    assert_rule_is_right(lambda x: pool["max"](x, width, stride, padding, ceil_mode=ceil), x)
    assert_rule_is_right(lambda x: pool["adaptive_avg"](x, width * stride), x)
    assert_rule_is_right(lambda x: pool["adaptive_max"](x, width * stride), x)
