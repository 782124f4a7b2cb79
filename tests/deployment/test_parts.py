"""With fallback=True, a model that has no full graph runs with graph breaks."""

import contextlib
import copy
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import hal
from hal import deadline, plugin
from hal.cli import views
from hal.cli.benchmark import benchmark
from hal.frontend.locking import compile_lock, compile_lock_and
from support.plugins import Traced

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
    model.layer.register_forward_hook(lambda layer, inputs, result: result + 1)
    assert_close(fast(X), model(X))
    with nn.modules.module.register_module_forward_hook(
        lambda m, _, result: result * 2 if type(m) is nn.Linear else None
    ):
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
        assert fast(x=X) == pytest.approx(model(X))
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
    assert fast.report.arithmetic_share > 0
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
    monkeypatch.setattr("hal.jobs.partial.parts.MAX_SIZES", 1)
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


@pytest.fixture
def unverified(config):
    return {**config, "verify": False}


def test_a_call_holds_off_other_calls_and_compilations():
    @torch.compiler.disable
    def look(model, x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: compile_lock().acquire(False) and not compile_lock().release()).result()

    assert hal.compile(Net(look), backend="torch", fallback=True)(X.to_sparse()) is False


def test_a_thread_that_holds_a_model_s_lock_can_still_be_alone():
    def change():
        with compile_lock_and(lock):
            return True

    lock = threading.RLock()
    with ThreadPoolExecutor(1) as pool:
        with lock:
            changed = pool.submit(change)
            time.sleep(0.01)
            assert compile_lock().acquire(timeout=30)
            compile_lock().release()
        assert changed.result(30)


def test_a_model_in_parts_may_hold_another(unverified):
    inner = hal.compile(Net(lambda model, x: x if x.sum() > 0 else -x), unverified, inputs=X)
    fast = hal.compile(Net(lambda model, x: model.inner(x).tolist(), inner=inner), unverified, inputs=X)
    assert fast(X) == X.tolist()


def check(x):
    if x.sum() < 0:
        raise ValueError("negative")


def catching(kind):
    def function(model, x):
        try:
            check(x)
        except kind:
            return -x
        return x + 1

    return Net(function)


def test_an_assertion_that_the_model_catches_is_a_branch(unverified):
    assert not hal.compile(catching(KeyError), unverified, inputs=X).report.fallback_reasons
    with pytest.raises(hal.CompileError, match="data-dependent"):
        hal.compile(catching((KeyError, ValueError)), unverified, inputs=X, fallback=False)


def test_so_is_one_whose_catching_shows_only_when_it_fails(unverified):
    def function(model, x):
        with forgiving:
            check(x)
        return x + 1

    forgiving = contextlib.suppress(ValueError)
    with pytest.raises(hal.CompileError, match="data-dependent"):
        hal.compile(Net(function), unverified, inputs=X, fallback=False, verify=True)
    assert_close(hal.compile(Net(function), unverified, inputs=X)(-X), 1 - X)


@pytest.mark.filterwarnings("ignore:.*sets attributes")
def test_a_later_branch_may_take_gradients(unverified):
    def function(model, x):
        model.calls += model.step
        return x if x.tolist()[0][0] > 0 else slope(model, x)

    model, counting = Net(function, calls=0, step=0), Net(function, calls=0, step=1)
    fast, stateful = (hal.compile(each, unverified, inputs=X) for each in (model, counting))
    with pytest.raises(hal.ExecutionError, match="changed its state"):
        stateful(-X)
    with torch.enable_grad():
        assert_close([fast(-X), stateful(-X)], [model(-X), counting(-X)])


def test_python_values_that_change_are_not_frozen(backend):
    config = {"backend": backend(Traced, fallback=True)}
    with pytest.raises(hal.CompileError, match="data-dependent"):
        hal.compile(Net(lambda model, x: x.argmax(1).tolist()), config, inputs=X)


def test_a_call_does_not_get_the_next_one_s_report(unverified):
    def function(model, x):
        model.calls += 1
        return x.numpy().sum() if model.calls != 2 else model.layer(x)

    fast = hal.compile(Net(function, calls=0), unverified, inputs=X)
    fast(X), fast(X)
    assert "cannot be made again" in fast.report.reason


def test_a_bad_index_does_not_condemn_a_part(unverified):
    model = Net(lambda model, x: model.table(x) if x.tolist()[0] else x, table=nn.Embedding(4, 2))
    fast = hal.compile(model, unverified, inputs=torch.tensor([0]))
    with pytest.raises(IndexError):
        fast(torch.tensor([9]))
    fast(torch.tensor([1]))
    assert len(fast.report.fallback_reasons) == 1 and fast.report.compilations == 1


def test_the_time_limit_holds_for_a_new_branch_and_spares_the_call(backend, monkeypatch):
    @torch.compiler.disable
    def note():
        limits.append(deadline._running.get())

    def function(model, x):
        note()
        return x if x.sum() > 0 else model.layer(x)

    def build(request):
        while hangs:
            time.sleep(0.01)
        return Interpreted(request)

    limits, hangs = [], False
    fast = hal.compile(Net(function), backend=backend(build, fallback=True), fallback=True, inputs=X, verify=False)
    limits.clear()
    fast(X)
    assert limits[0] is None
    hangs = True
    monkeypatch.setattr(fast._own, "_timeout", 0.5)
    with pytest.raises(hal.CompileTimeoutError, match=r"in 0\.5 s"):
        fast(-X)


def test_bench_says_that_a_row_ran_in_parts(unverified):
    rows = benchmark(Net(lambda model, x: x.tolist()), [hal.Config(**unverified)], (X,), 1)
    assert "ran in parts" in str(views.bench(rows, 80)[1])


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
