"""Training mode, grad mode, and state that forward reaches through `parameters()` and `buffers()`."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hal
from support.models import Parts, mlp
from support.plugins import Interpreted

X = torch.linspace(-1, 1, 8).view(2, 4)
needs_graphs = pytest.mark.skipif(torch.__version__ < "2.6", reason="it needs torch.export")
pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors")


@pytest.fixture(params=["torch", pytest.param("interpreted", marks=needs_graphs)])
def name(request, backend):
    return "torch" if request.param == "torch" else backend(Interpreted, "interpreted", fallback=True)


def seeded(run, *inputs):
    torch.manual_seed(1)
    return run(*inputs)


@pytest.mark.parametrize("branches", [False, True], ids=["whole", "in parts"])
@torch.no_grad()
def test_dropout_that_is_switched_on_by_hand_drops_until_eval(name, branches):
    def forward(self, x):
        return self.dropout(x + 1) * (2 if branches and x.max() > 0 else 3)

    model = Parts(forward, dropout=nn.Dropout())
    fast = hal.compile(model, backend=name, inputs=X, fallback=branches)
    plain = fast(X)
    model.dropout.train()
    assert_close(seeded(fast, X), seeded(model, X))
    assert not seeded(fast, X).equal(plain)
    assert_close(fast.eval()(X), plain)


@torch.no_grad()
def test_only_modules_inside_one_in_eval_mode_count_as_switched_on_by_hand():
    inner = nn.Sequential(nn.Dropout()).eval()
    model = nn.Sequential(nn.Dropout(1.0), inner)
    inner[0].train()
    with pytest.warns(hal.HalWarning, match="eval"):
        fast = hal.compile(model, backend="torch", inputs=X)
    assert_close(seeded(fast, X), seeded(inner, X))


def momentum_teacher(self, x):
    for mine, theirs in zip(self.teacher.parameters(), self.student.parameters()):
        if not mine.requires_grad:
            mine.data = mine.data * 0.5 + theirs.data * 0.5
    return self.teacher(x)


def decaying_parameters(self, x):
    with torch.no_grad():
        for parameter in self.parameters():
            if parameter.requires_grad:
                parameter.mul_(0.5)
    return self.student(x) + self.teacher(x)


def levels(self, x):
    for level in self.buffers():
        level.lerp_(x[0], 0.5)
    return x - self.level + self.offset


@pytest.mark.parametrize("forward", [momentum_teacher, decaying_parameters, levels])
@torch.no_grad()
def test_a_loop_over_parameters_or_buffers_updates_them(forward, name):
    model = Parts(forward, student=mlp(), teacher=mlp().requires_grad_(False), offset=torch.ones(4))
    model.register_buffer("level", torch.zeros(4))
    eager, fast = copy.deepcopy(model), hal.compile(model, backend=name)
    for x in torch.randn(3, 2, 4):
        assert_close((fast(x), model.state_dict(), model.offset), (eager(x), eager.state_dict(), eager.offset))
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


def encoder(branches=False):
    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding) * (2 if branches and x.max() > 0 else 3)

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = Parts(forward, encoder=nn.TransformerEncoder(layer, 2, norm=nn.LayerNorm(8)))
    nn.init.normal_(model.encoder.norm.bias)
    return model


TOKENS = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))
MASKS = [torch.arange(5) >= torch.tensor([[5], [length]]) for length in (5, 2)]
MASKS.append(MASKS[1].flip(1))


@needs_graphs
@pytest.mark.parametrize("branches", [False, True], ids=["whole", "in parts"])
def test_an_encoder_s_padded_positions_are_eager_s_with_gradients_and_without(name, branches):
    model = encoder(branches)
    fast = hal.compile(model, backend=name, inputs=(TOKENS, MASKS[0]), fallback=branches)
    for has_gradients in (False, True, False):
        with torch.set_grad_enabled(has_gradients):
            for mask in MASKS:
                assert_close(fast(TOKENS, mask), model(TOKENS, mask), rtol=1e-4, atol=1e-4)


@needs_graphs
@pytest.mark.parametrize("trained", ["first", "head"])
def test_a_frozen_encoder_takes_the_fast_path_unless_its_input_is_trained(trained):
    def forward(self, x, padding):
        return self.head(self.frozen(self.first(x), padding))

    model = Parts(forward, head=nn.Linear(8, 8), frozen=encoder(), first=nn.Linear(8, 8)).requires_grad_(False)
    getattr(model, trained).requires_grad_()
    assert_close(hal.compile(model, backend="torch")(TOKENS, MASKS[1]), model(TOKENS, MASKS[1]), rtol=1e-4, atol=1e-4)


def test_a_state_that_is_reset_to_none_starts_over():
    def forward(self, x):
        output, self.hidden = self.gru(x, self.hidden)
        return output

    model = Parts(forward, gru=nn.GRU(4, 4), hidden=torch.ones(1, 4)).requires_grad_(False)
    eager, fast = copy.deepcopy(model), hal.compile(model, backend="torch", fallback=True)
    for _ in range(2):
        assert_close([fast(X), fast(X)], [eager(X), eager(X)])
        model.hidden = eager.hidden = None


@needs_graphs
def test_an_artifact_keeps_both_of_an_encoder_s_answers(tmp_path):
    model = encoder()
    fast, runs = hal.compile(model, backend="torch"), [torch.no_grad(), torch.enable_grad()]
    fast(TOKENS, MASKS[1])
    fast.save(tmp_path / "a.hal")
    loaded = hal.load(tmp_path / "a.hal")
    for mode in runs:
        assert_close(mode(loaded)(TOKENS, MASKS[1]), mode(model)(TOKENS, MASKS[1]), rtol=1e-4, atol=1e-4)


@needs_graphs
def test_verification_s_reference_takes_the_encoder_s_real_fast_path(monkeypatch):
    monkeypatch.setattr("hal.frontend.encoders._zero_padding", lambda *arguments: None)
    with pytest.raises(hal.VerificationError):
        hal.compile(encoder(), backend="torch", inputs=(TOKENS, MASKS[1]), rtol=1e-3, atol=1e-3)


def gradients(make, wrap):
    """Of a model between two eager layers."""
    torch.manual_seed(0)
    first, model, head = nn.Linear(4, 4), make(), nn.Linear(3, 1)
    head(wrap(model)(first(X))).sum().backward()
    return [parameter.grad for module in (first, model, head) for parameter in module.parameters()]


def test_backward_through_a_model_for_inference_raises():
    with pytest.raises(hal.ConfigError, match="gradients=True"):
        gradients(mlp, lambda model: hal.compile(model, backend="torch"))
    result = hal.compile(mlp().train(), backend="torch")(X)
    with pytest.raises(hal.ConfigError, match="gradients=True"):
        result.mul_(2).sum().backward()


def with_a_branch():
    return Parts(lambda self, x: self.net(x) if x.abs().sum() > 0 else x[:, :3], net=mlp())


@pytest.mark.parametrize("make", [mlp, with_a_branch])
def test_with_fallback_that_backward_gives_eager_s_gradients(make):
    with pytest.warns(hal.HalWarning, match="runs in PyTorch"):
        found = gradients(make, lambda model: hal.compile(model, backend="torch", fallback=True))
    assert_close(found, gradients(make, lambda model: model))


def recorded_feature(wrap):
    model, features, x = mlp().requires_grad_(False), [], X.clone().requires_grad_()
    model[0].register_forward_hook(lambda module, args, output: features.append(output))
    wrap(model)(x)
    (features[0].square().sum() + x.sum()).backward()
    return x.grad


def steering_vector(wrap):
    model, vector = mlp().requires_grad_(False), torch.ones(8, requires_grad=True)
    model[0].register_forward_hook(lambda module, args, output: output + vector)
    fast = wrap(model)
    (fast(X).sum() + fast(X).sum() + vector.sum()).backward()
    return vector.grad


@pytest.mark.parametrize("gradient", [recorded_feature, steering_vector])
@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_a_gradient_by_way_of_a_hook_raises_or_falls_back(gradient):
    with pytest.raises(hal.ConfigError, match="gradients=True"):
        gradient(lambda model: hal.compile(model, backend="torch"))
    found = seeded(gradient, lambda model: hal.compile(model, backend="torch", fallback=True))
    assert_close(found, seeded(gradient, lambda model: model))


def test_eval_on_the_compiled_model_gives_results_without_gradients():
    assert not hal.compile(mlp().train(), backend="torch").eval()(X).requires_grad


def test_a_model_that_gives_no_gradients_in_eager_either_is_no_obstacle():
    def make():
        return Parts(torch.no_grad()(lambda self, x: self.net(x)), net=mlp()).train()

    assert_close(gradients(make, lambda model: hal.compile(model, backend="torch")), gradients(make, lambda m: m))


def test_a_model_in_eval_mode_is_frozen_until_an_optimizer_would_train_it():
    model, head = mlp(), nn.Linear(3, 1)
    fast = hal.compile(model, backend="torch")
    assert fast(X).numpy().shape == (2, 3)
    head(fast(X)).sum().backward()
    torch.optim.SGD(head.parameters(), lr=0.1).step()
    with pytest.raises(hal.ConfigError, match="gradients=True"):
        torch.optim.SGD([*head.parameters(), *model.parameters()], lr=0.1).step()
    for closure in (None, lambda: head(fast(X)).sum().backward()):
        fast(X)
        with pytest.raises(hal.ConfigError, match="gradients=True"):
            torch.optim.SGD(model.parameters(), lr=0.1).step(closure)
