"""Weights that are wrapper subclasses of Tensor."""

import pickle
import sys

import pytest
import torch

import hal
from hal.conformance.case import expect
from support.wrappers import Wrapped, scaled

X = torch.linspace(-1, 1, 8).view(2, 4)
needs_mhlo = pytest.mark.skipif(sys.version_info < (3, 11), reason="mhlo needs Python 3.11")


@pytest.mark.parametrize("name", ["traced", pytest.param("mhlo", marks=needs_mhlo)])
def test_every_kind_of_change_is_followed(name, traced):
    model = Wrapped()
    compiled = hal.compile(model, backend=name, inputs=X)
    for change in (
        lambda: compiled.load_state_dict(Wrapped().state_dict()),
        lambda: model.nested.levels.scale.mul_(2),
        lambda: setattr(model.loose, "scale", torch.rand(4, 1)),
        lambda: setattr(model, "nested", scaled(nested=True)),
    ):
        change()
        expect(compiled(X), model(X))
    assert name != "mhlo" or compiled.report.compilations == 1
    model.first.weight.offset = 0.5
    expect(compiled(X), model(X))
    expect(pickle.loads(pickle.dumps(compiled))(X), model(X))


@needs_mhlo
def test_the_cache_and_artifacts_hold_the_right_weights(tmp_path):
    hal.compile(Wrapped(), inputs=X)
    model = Wrapped()
    compiled = hal.compile(model, inputs=X)
    expect(compiled(X), model(X))
    compiled.save(tmp_path / "model.hal")
    loaded = hal.load(tmp_path / "model.hal")
    expect(loaded(X), model(X))
    assert {"first.weight.levels", "nested.levels.scale"} <= loaded.state_dict().keys()
