"""Each release pickled a dict of small pickles, one for each kind of object. The files are never made again."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hal
from hal import pickles
from hal.integrations.dynamo import compile_graph
from hal.store.encoding import record_class
from support.commands import run_python
from support.pickled import Branches, Loss

X = torch.ones(1, 2)
Y = torch.tensor([[3.5, 6.5]])
"""What the pickled `Linear(2, 2)` gives for `X`."""
both_releases = pytest.mark.parametrize("version", [1, 6])
needs_graphs = pytest.mark.skipif(torch.__version__ < "2.6", reason="graphs need torch 2.6")


def released(name, version=6):
    return pickle.loads(pickle.loads(Path(__file__).with_name(f"version_{version}_objects.pickle").read_bytes())[name])


@both_releases
def test_public_names(version):
    names = released("public", version)
    assert len(names) > 20 and all(value is getattr(hal, name) for name, value in names.items())
    assert released("dynamo", version) is compile_graph


@both_releases
def test_reports_configs_errors_and_results(version):
    report, check, config = (released(name, version) for name in ("report", "check", "config"))
    assert type(report) is hal.Report and "torch on cpu: chosen" in str(report)
    assert report.to_dict()["warnings"][0]["code"] == "cache" and report.dynamic == {}
    assert type(check) is hal.CheckReport and check.ok and check.to_dict()["tables"]
    assert config == hal.Config(backend="torch", buckets=[{"dims": {"input": 0}, "sizes": [2, 4]}])
    assert released("error", version).to_dict() == hal.InputError("m", code="signature", help="h").to_dict()
    assert released("device", version) == hal.Device("cpu", "available")
    result = released("result", version)
    assert type(result).__name__ == "Output" and result.y == result[0] == 1


@both_releases
def test_compiled_models(version):
    assert_close(released("ipu", version)(X), Y)
    auto = released("auto", version)
    assert auto.report.backend == "auto"
    assert_close(auto.original(X), Y)


@needs_graphs
def test_models_with_graph_breaks_dynamic_sizes_or_gradients():
    assert_close(released("graph breaks")(X), X * 2)
    assert_close(released("dynamic")(X.repeat(5, 1)), Y.repeat(5, 1))
    fast = released("gradients")
    fast(X).sum().backward()
    assert_close(fast.weight.grad, torch.ones(2, 2))


@needs_graphs
def test_a_step_that_left_its_weights_on_the_device():
    """It had taken one step of SGD, in which each gradient is 1 and the rate is 0.25."""
    stepped = torch.tensor([[0.75, 1.75], [2.75, 3.75]])
    model = released("hooked")
    assert model._state_dict_pre_hooks and list(model.state_dict()) == ["weight", "bias"]
    step, optimizer = released("training")
    step(X)
    assert step.optimizer is optimizer
    assert_close(step.state_dict()["weight"], stepped - 0.25)


def test_lightning_s_strategies():
    lightning = pytest.importorskip("lightning.pytorch")
    assert lightning.Trainer(strategy=released("strategy"), logger=False).strategy.config.backend == "torch"
    assert [report.backend for report in released("fitted on torch").reports.values()] == ["torch"]
    assert released("fitted on ipu").reports["training_step"].backend == "ipu"


def test_every_name_in_the_tables_is_there():
    pytest.importorskip("lightning.pytorch")
    for path in [*pickles._BUILDERS.values(), *(path for names in pickles._MOVED.values() for path in names.values())]:
        assert callable(pickles._find(path)), path


def test_no_module_is_hidden_by_an_old_one():
    root = Path(hal.__file__).parents[1]
    paths = [root / module.replace(".", "/") for module in pickles._MOVED]
    assert not [path for path in paths if path.with_suffix(".py").exists() or (path / "__init__.py").exists()]


def test_an_old_name_is_found_before_hal_is_imported_and_loads_no_torch():
    code = "import pickle, sys; print(pickle.loads(b'chal.facade.reports\\nReport\\n.'), 'torch' in sys.modules)"
    done = run_python(code)
    assert done.out.strip() == "<class 'hal.report.Report'> False", done.err


@pytest.mark.parametrize(
    "make",
    [
        lambda: hal.compile(nn.Linear(2, 2).eval(), inputs=X, backend="torch"),
        lambda: hal.compile(nn.Linear(2, 2).eval(), backend="auto"),
        lambda: record_class("models:Output")(y=1),
        pytest.param(lambda: hal.compile(Loss(2, 2), gradients=True, backend="torch"), marks=needs_graphs),
        pytest.param(lambda: hal.compile(Branches().eval(), inputs=X, fallback=True), marks=needs_graphs),
    ],
)
def test_a_new_pickle_names_one_function_of_hal_s(make):
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add((module, name))
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(make()))).load()
    assert {name for name in names if name[0].startswith("hal")} == {("hal.pickles", "rebuild")}


def test_a_deep_copy_has_its_own_weights_before_auto_has_chosen():
    fast = hal.compile(nn.Linear(2, 2).eval(), backend="auto")
    assert copy.deepcopy(fast).weight.data_ptr() != fast.weight.data_ptr()
