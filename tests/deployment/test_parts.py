"""With fallback=True, a model that cannot be compiled whole runs in parts."""

import copy
import pickle

import numpy
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import hal
from hal import plugin

X = torch.linspace(0.1, 1, 24).view(3, 8)


class Interpreted(plugin.Executable):
    """Runs the captured graph, so it refuses what export does."""

    def __init__(self, request):
        self.graph = request.graph()
        self.weights = [weight.read(request.module).clone() for weight in self.graph.weights]

    def run(self, inputs):
        return [result.clone() for result in self.graph.module(*self.weights, *inputs)]

    def ir(self, request, stage):
        return self.graph.module.code


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.layer = function, nn.Linear(8, 8)
        for name, part in parts.items():
            setattr(self, name, part)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def branch(model, x):
    return model.layer(x) if x.sum() > 0 else torch.from_numpy(x.numpy() @ numpy.ones((8, 8), "float32"))


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def config(backend):
    return {"backend": backend(Interpreted, fallback=True, ir_stages=("code",)), "fallback": True}


def test_each_branch_gives_eager_s_answer_and_its_own_report(config):
    model = Net(branch)
    with pytest.raises(hal.CompileError, match="fallback=True"):
        hal.compile(model, config, inputs=X, fallback=False)
    fast = hal.compile(model, config, inputs=X)
    assert (fast.report.verified, fast.report.arithmetic_share > 0.9) == (True, True)
    assert "depends on the values" in str(fast.report) and "test_parts.py" in fast.report.fallback_reasons[0]
    assert_close(fast(-X), model(-X))
    assert (fast.report.fallback_ops[0], fast.report.arithmetic_share < 0.1) == ("numpy.matmul", True)
    fast.load_state_dict(Net(branch).state_dict())
    assert_close(fast(X), model(X))
    assert fast.report.arithmetic_share > 0.9 and "addmm" in fast.ir("code")
    model.layer.weight.data.mul_(2)
    fast.refresh()
    assert_close(fast(X), model(X))


def test_it_is_checked_copied_and_closed_but_not_saved(config, tmp_path):
    model = Net(lambda model, x: model.layer(x).sum().item())
    checked = hal.check(model, config, inputs=X, backend="mhlo")
    assert checked.ok and "in parts" in checked.warnings[0].message
    with hal.compile(model, config, inputs=X, recompile=False) as fast:
        with pytest.raises(hal.ArtifactError, match="a Python value in it"):
            fast.save(tmp_path / "model.hal")
        with pytest.raises(hal.InputError, match="signature"):
            fast(X[:2])
        twins = [copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))]
    assert not list(tmp_path.iterdir())
    with pytest.raises(hal.ExecutionError, match="closed"):
        fast(X)
    for twin in twins:
        assert twin.original is not model and twin(X) == pytest.approx(model(X))


def test_state_and_random_numbers_advance_only_in_calls(config):
    def count(model, x):
        model.calls += 1
        return model.dropout(x) * model.calls + torch.rand(8, generator=model.generator) + torch.rand(8)

    model = Net(count, calls=0, generator=torch.Generator(), dropout=nn.Dropout()).train()
    eager, state = copy.deepcopy(model).eval(), torch.get_rng_state()
    with pytest.warns(hal.HalWarning, match="training mode"):
        fast = hal.compile(model, config, inputs=X)
    assert model.calls == 0 and torch.equal(state, torch.get_rng_state())
    for seed in range(2):
        torch.manual_seed(seed)
        result = fast(X)
        torch.manual_seed(seed)
        assert_close(result, eager(X))
    assert (model.calls, model.dropout.training, "forward" in vars(model.dropout)) == (2, True, False)


def packed(model, x):
    return model.layer(model.rnn(pack_padded_sequence(x[:, None], [3]))[1][0])


def slope(model, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(model.layer(x).sum(), x)[0]


def early_exit(model, x):
    for _ in range(2):
        x = model.layer(x)
        if x.tolist()[0][0] > 100:
            break
    return x


def quantized(model):
    return torch.ao.quantization.quantize_dynamic(model, {"rnn", "other"})


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantize)")
@pytest.mark.parametrize(
    ("make", "x", "share"),
    [
        (lambda: Net(early_exit), X, 1),
        (lambda: Net(packed, rnn=nn.GRU(8, 8)), X, 0.05),
        (lambda: quantized(Net(lambda m, x: m.layer(m.rnn(x[None])[0]), rnn=nn.LSTM(8, 8))), X, 1 / 9),
        (lambda: quantized(Net(lambda m, x: m.layer(m.other(x)), other=nn.Linear(8, 8))), X, 0.5),
        (lambda: Net(lambda m, x: m.layer(torch.sparse.mm(x, m.layer.weight))), X.to_sparse(), 0.5),
        (lambda: Net(slope), X, 0),
    ],
    ids=["loop", "packed", "quantized-lstm", "quantized-linear", "sparse", "gradient"],
)
def test_shares_are_of_the_whole_call(config, make, x, share):
    model = make()
    fast = hal.compile(model, config, inputs=(x,))
    with torch.enable_grad():
        assert_close(fast(x), model(x))
    assert fast.report.arithmetic_share == pytest.approx(share, abs=0.02)
    assert fast.report.fallback_ops and fast.report.verified is (True if share else None)


def test_sizes_that_keep_changing_end_up_in_pytorch_and_are_reported(config, monkeypatch):
    monkeypatch.setattr("hal.partial.parts.MAX_SIZES", 1)
    model = Net(lambda model, x: model.layer(x[x[:, 0] > 0]).tolist())
    fast = hal.compile(model, config, verify=False)
    for rows in (2, 3, 4):
        x = torch.ones(8, 8).tril(rows - 8)
        assert_close(fast(x), model(x))
    assert fast.report.arithmetic_share < 0.1 and "keep changing" in fast.report.fallback_reasons[1]


def test_a_crash_falls_back_but_a_wrong_answer_and_bad_inputs_raise(backend):
    def crash(request):
        raise hal.CompilerCrashError("the compiler died")

    class Wrong(Interpreted):
        def run(self, inputs):
            return [result + 1 for result in super().run(inputs)]

    model = Net(lambda model, x: model.layer(x).tolist())
    fast = hal.compile(model, backend=backend(crash, "crashing", fallback=True), fallback=True)
    assert fast(X) == model(X)
    assert (fast.report.verified, fast.report.arithmetic_share) == (None, 0)
    with pytest.raises(hal.InputError, match="in eager PyTorch"):
        fast(X.t())
    with pytest.raises(hal.VerificationError):
        hal.compile(model, backend=backend(Wrong, "wrong", fallback=True), fallback=True, inputs=X)


def test_nothing_leaks_to_or_from_torch_compile(config):
    def function(model, x):
        return model.layer(x).tolist()

    def note(graph, examples):
        seen.append(examples)
        return graph

    seen = []
    torch.distributions.Distribution.set_default_validate_args(True)
    with torch._dynamo.config.patch(disable=True, recompile_limit=1):
        fast = hal.compile(Net(function), config, inputs=X)
        fast(X[:2])
    assert fast.report.arithmetic_share == 1 and torch.distributions.Distribution._validate_args
    with torch._dynamo.config.patch(recompile_limit=1):
        torch.compile(Net(function), backend=note)(torch.ones(5, 8))
    assert len(seen) == 1 and all(isinstance(example, torch.Tensor) for example in seen[0])


@pytest.mark.slow
def test_longformer():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LongformerConfig(vocab_size=50, attention_window=4, **sizes)
    model = transformers.LongformerForSequenceClassification(config).eval()
    fast = hal.compile(model, inputs={"input_ids": torch.randint(3, 50, (2, 12))}, fallback=True)
    ids = torch.randint(3, 50, (2, 12))
    assert_close(fast(input_ids=ids).logits, model(input_ids=ids).logits)
    assert fast.report.verified and fast.report.arithmetic_share > 0.5
