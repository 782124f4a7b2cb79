"""What forward does to Python values happens in each compiled call, and never while hal compiles."""

import collections
import copy
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import hal
from support.effects import XS, history, with_hook
from support.models import Function, Parts, mlp
from support.plugins import Interpreted

has_graphs = torch.__version__ >= "2.6"
needs_graphs = pytest.mark.skipif(not has_graphs, reason="it needs torch.export")
LOG = []
LAST = None


def features_by_module():
    features = {}
    return with_hook(lambda module, args, output: features.update({module: output}), lambda: [*features.values()])


def features_by_id():
    features = {}
    return with_hook(lambda module, args, output: features.update({id(module): output}), lambda: [*features.values()])


def features_in_lists():
    lists = collections.defaultdict(list)
    return with_hook(lambda module, args, output: lists[module.out_features].append(output.detach()), lambda: lists)


def features_by_name():
    model, features = mlp(), {}
    names = {module: name for name, module in model.named_modules()}
    model[0].register_forward_hook(lambda module, args, output: features.update({names[module]: (args[0], output)}))
    return model, lambda: features


def a_recorder():
    class Recorder:
        def __init__(self):
            self.calls, self.outputs = 0, collections.deque(maxlen=3)

        def __call__(self, module, args, output):
            self.calls += 1
            self.outputs.append(output)

    recorder = Recorder()
    return with_hook(recorder, lambda: (recorder.calls, [*recorder.outputs]))


def a_variable():
    last = None

    def hook(module, args, output):
        nonlocal last
        last = output

    return with_hook(hook, lambda: last)


def a_running_total():
    totals = {"rows": 0, "sum": 0.0}

    def hook(module, args, output):
        totals["rows"] += len(output)
        totals["sum"] = totals["sum"] + output.sum()

    return with_hook(hook, lambda: totals)


def a_set_and_first_values():
    widths, first = set(), {}

    def hook(module, args, output):
        widths.add(module.out_features)
        if module.out_features not in first:
            first[module.out_features] = output

    return with_hook(hook, lambda: (sorted(widths), first))


def attributes():
    def forward(self, x):
        self.hidden, self.rows = self.layer(x), len(x)
        self.history.append(x.mean())
        self.terms.clear()
        self.terms += [x.sum(), x.max()]
        self.box.pair = {"input": x}
        return self.hidden * sum(self.terms)

    box = types.SimpleNamespace(pair=None)
    model = Parts(forward, layer=nn.Linear(4, 2), hidden=None, rows=0, history=[], terms=[], box=box)
    return model, lambda: (model.hidden, model.rows, model.history, model.terms, box.pair)


def globals_and_the_class():
    class Logging(nn.Module):
        calls = 0

        def forward(self, x):
            global LAST
            LAST = x * 2
            LOG.append(x.sum())
            Logging.calls += 1
            return x + 1

    global LAST
    LAST = LOG.clear()
    return Logging().eval(), lambda: (LAST, LOG, Logging.calls)


def weight_norm():
    model = nn.utils.weight_norm(nn.Linear(4, 2)).eval()
    model.weight_g.data *= 2
    return model, lambda: model.weight


def a_function_s_attributes():
    def hook(module, args, output):
        hook.last, hook.calls = output, hook.calls + 1

    hook.last, hook.calls = None, 0
    return with_hook(hook, lambda: (hook.last, hook.calls))


REPLAYED = [
    a_function_s_attributes,
    *(features_by_module, features_by_id, features_in_lists, features_by_name, a_recorder, a_variable),
    *(a_running_total, a_set_and_first_values, attributes, globals_and_the_class, weight_norm),
]


@pytest.fixture(params=["traced", "torch", pytest.param("interpreted", marks=needs_graphs)])
def name(request, traced, backend):
    return {"traced": traced, "torch": "torch"}.get(request.param) or backend(Interpreted, "interpreted")


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("make", REPLAYED)
def test_each_call_has_eager_s_effects_and_compiling_has_none(make, name):
    compiled = []
    found = history(make, lambda model: compiled.append(hal.compile(model, backend=name, inputs=XS[0])) or compiled[0])
    assert_close(found, history(make, lambda model: model))
    assert compiled[0].report.verified and not compiled[0].report.warnings
    assert compiled[0].report.compilations == 2


def test_a_pruned_recurrent_layer_compiles():
    model = prune.l1_unstructured(nn.GRU(4, 4), "weight_hh_l0", 0.5).eval()
    assert_close(hal.compile(model, backend="torch")(XS[0]), model(XS[0]))


def test_a_value_that_was_already_there_is_set_again_after_a_change(traced):
    def forward(self, x):
        self.busy = False
        return x + 1

    model = Parts(forward, busy=False)
    fast = hal.compile(model, backend=traced, inputs=XS[0])
    for _ in range(2):
        model.busy = True
        fast(XS[0])
        assert model.busy is False


def test_the_caller_may_clear_or_replace_what_is_recorded_without_a_compilation(traced):
    model, _ = attributes()
    fast = hal.compile(model, backend=traced, inputs=XS[0])
    for reset in (
        lambda: model.history.clear(),
        lambda: setattr(model, "history", []),
        lambda: delattr(model, "hidden"),
    ):
        reset()
        fast(XS[1])
        assert_close(model.history[-1], XS[1].mean())
    assert (len(model.history), fast.report.compilations) == (2, 1)


def test_a_shared_cache_gets_none_of_hal_s_trial_values(name):
    tables = {}

    def forward(x):
        if len(x) not in tables:
            tables[len(x)] = torch.arange(len(x)).unsqueeze(1)
        return x + tables[len(x)]

    fast = hal.compile(Function(forward), backend=name)
    results = [*map(fast, XS)]
    assert tables == {}
    assert_close(results, [*map(forward, XS)])


def test_calls_from_many_threads_lose_no_effect(name):
    model, seen = a_recorder()
    fast = hal.compile(model, backend=name)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(torch.no_grad()(fast), XS * 10))
    assert seen()[0] == 2 * 40


@needs_graphs
@pytest.mark.parametrize("dynamic", [False, True])
def test_mhlo_records_what_eager_would_and_no_padding(dynamic):
    found = history(features_in_lists, lambda model: hal.compile(model, dynamic=dynamic))
    assert_close(found, history(features_in_lists, lambda model: model))


@needs_graphs
def test_a_pickle_keeps_the_effects_and_an_artifact_needs_none(tmp_path):
    def forward(self, x):
        self.last = x * 2
        return x + self.count.add_(1)

    model = Parts(forward, last=None, count=torch.zeros(()))
    fast = hal.compile(model)
    fast(XS[0])
    fast.save(tmp_path / "a.hal")
    assert_close(hal.load(tmp_path / "a.hal")(XS[1]), XS[1] + 2)
    copied = pickle.loads(pickle.dumps(fast))
    assert_close((copied(XS[1]), copied.last), (XS[1] + 2, XS[1] * 2))


@needs_graphs
def test_a_loss_that_forward_keeps_in_a_list_or_an_attribute_is_trained():
    def forward(self, x):
        hidden = self.gate(x).softmax(-1)
        self.losses.append(hidden.square().mean())
        self.penalty = hidden.max()
        return self.out(hidden)

    def gradients(wrap):
        model = copy.deepcopy(original)
        run = wrap(model)
        for x in XS[:2]:
            model.losses.clear()
            (run(x).sum() + 10 * sum(model.losses) + model.penalty).backward()
        return [parameter.grad for parameter in model.parameters()]

    original = Parts(forward, gate=nn.Linear(4, 4), out=nn.Linear(4, 1), losses=[], penalty=0).train()
    assert_close(gradients(lambda model: hal.compile(model, gradients=True)), gradients(lambda model: model))
