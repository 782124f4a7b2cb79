import logging

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hal
from support.models import mlp
from support.plugins import Interpreted


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = self.first(x)
        return self.second(x).view(x.shape[0], 2, 2) if x.sum() > 0 else -x


def test_graph_breaks_symbolic_sizes_and_new_weights(caplog):
    model = Broken().eval()
    fast = torch.compile(model, backend="hal", dynamic=True, options={"runtime": "xla"})
    with caplog.at_level(logging.DEBUG, "hal.stage"):
        for x in (torch.ones(2, 4), -torch.ones(2, 4), torch.ones(3, 4)):
            assert_close(fast(x), model(x))
    assert "xla" in caplog.messages
    model.first.weight.mul_(0.5)
    model.second.bias.data = torch.ones(4)
    assert_close(fast(x), model(x))


def test_like_modules_keep_their_own_weights():
    run = torch.compile(lambda model, x: model(x), backend="hal")
    first, second = (nn.Sequential(*[nn.Linear(4, 4) for _ in range(6)]) for _ in range(2))
    x = torch.randn(2, 4)
    for model in (first, second, first):
        assert_close(run(model, x), model(x))


def test_views_strides_and_writes_hold_across_a_break():
    @torch.compiler.disable
    def write(row, left, flat):
        row.zero_(), left.neg_(), flat[-1:].zero_()

    def function(x, scale):
        fresh = (x * scale).t()
        row, (left, right), flat = fresh[0], x.split(2, 1), x.add_(1).view(-1)
        write(row, left, flat)
        return fresh, right, (fresh + 1).t().view(-1)

    fast = torch.compile(function, backend="hal")
    for scale in (2.0, 3.0, 4.0):
        mine, theirs = torch.arange(12.0).view(3, 4), torch.arange(12.0).view(3, 4)
        assert_close((fast(mine, scale), mine), (function(theirs, scale), theirs))


def test_the_caller_s_autocast_holds():
    model, x = mlp(), torch.randn(2, 4)
    with torch.autocast("cpu"):
        assert_close(torch.compile(model, backend="hal")(x), model(x))


def test_a_wrong_option_is_hal_s_own_error():
    with pytest.raises(hal.ConfigError, match="did you mean 'fallback'"):
        torch.compile(mlp(), backend="hal", options={"fallbak": True})(torch.ones(2, 4))


def test_a_cache_that_grows_with_every_call_is_warned_of():
    fast = torch.compile(lambda cache: torch.cat([cache, cache[-1:]]), backend="hal", options={"backend": "torch"})
    cache = torch.ones(2)
    with pytest.warns(hal.HalWarning, match="static"):
        for _ in range(6):
            cache = fast(cache)


def test_graphs_share_one_copy_of_the_weights_and_all_follow_new_ones(backend):
    copies = []

    class Sharing(Interpreted):
        def refresh(self, request):
            for weight in self.graph.weights:
                if weight.name not in request.shared:
                    copies.append(request.shared.setdefault(weight.name, weight.read(request.module).clone()))
            self.weights = [request.shared[weight.name] for weight in self.graph.weights]
            return True

    def twice(model, x):
        x = model.second(model.first(x))
        torch._dynamo.graph_break()
        return model.first(model.second(x))

    fast, x = (
        torch.compile(twice, backend="hal", dynamic=False, options={"backend": backend(Sharing)}),
        torch.ones(3, 4),
    )
    model = Broken().eval()
    for rows in (2, 3):
        assert_close(fast(model, x[:rows]), twice(model, x[:rows]))
    assert len(copies) == 4
    model.first.weight.mul_(2)
    for rows in (2, 3):
        assert_close(fast(model, x[:rows]), twice(model, x[:rows]))
    assert len(copies) == 8
    model.first.weight.data.mul_(2)
    torch.compiler.reset()
    assert_close(fast(model, x), twice(model, x))
