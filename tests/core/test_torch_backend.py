import pytest
import torch

import hal
from support.models import mlp


@pytest.mark.slow
def test_inductor_compiles_each_variant_and_takes_new_weights():
    from torch._dynamo.utils import counters

    model, x = mlp(), torch.randn(2, 4)
    before = counters["stats"]["unique_graphs"]
    compiled = hal.compile(model, backend="torch", inputs=x, options={"compiler": "inductor"})
    compiled.load_state_dict(mlp().state_dict())
    torch.testing.assert_close([compiled(x), compiled(x[:1])], [model(x), model(x[:1])])
    assert counters["stats"]["unique_graphs"] == before + 2


@pytest.mark.slow
def test_inductor_takes_new_sizes_without_building_again():
    from torch._dynamo.utils import counters

    model = mlp()
    compiled = hal.compile(model, backend="torch", options={"compiler": "inductor"}, dynamic=True)
    compiled(torch.randn(2, 4))
    before = counters["stats"]["unique_graphs"]
    for batch in (1, 3, 7, 20):
        x = torch.randn(batch, 4)
        torch.testing.assert_close(compiled(x), model(x))
    assert compiled.report.route == "inductor"
    assert counters["stats"]["unique_graphs"] == before


def test_inductor_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(hal.UnavailableError, match="no-such-compiler"):
        hal.compile(mlp(), backend="torch", device="cpu", options={"compiler": "inductor"})
