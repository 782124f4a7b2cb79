"""Programs that nobody wrote give eager's answers, natively, on each route."""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import hal
from hal.conformance.case import expect
from hal_mhlo.options import ROUTES

pytestmark = pytest.mark.slow

MODELS = int(os.environ.get("HAL_RANDOM_MODELS", "3"))
PROGRAMS_IN_A_MODEL = 6


def window(x, n):
    """A view of part of one dimension."""
    dim = n % x.dim()
    return x.movedim(dim, 0)[n % x.shape[dim] :: 1 + n % 3].movedim(0, dim)


def convolution(x, n, weights):
    image = x.reshape(1, len(x), -1, x.shape[-1] if x.dim() > 1 else 1)
    taps, groups = 1 + n % 3, len(x) if n % 4 == 0 else 1
    kernel = weights(2 * groups, len(x) // groups, taps, taps)
    return F.conv2d(image, kernel, weights(2 * groups), 1 + n % 2, taps // 2, groups=groups)[0]


def written(change):
    """A step that writes through a view, which earlier values that share the memory must show too."""

    def step(x, n, weights):
        change(window(x, n), n)
        return x

    return step


def indexed(x, n, weights):
    rows = (x.reshape(len(x), -1)[: 1 + n % 2, 0] * 0).long() + torch.arange(min(1 + n % 2, len(x))) + n
    return x.index_add_(0, rows % len(x), x[rows % len(x)].cos())


STEPS = {
    "permute": lambda x, n, weights: x.movedim(n % x.dim(), -1),
    "merge": lambda x, n, weights: x.flatten(n % x.dim(), min(n % x.dim() + 1, x.dim() - 1)),
    "split": lambda x, n, weights: x.unflatten(-1, (2, -1)) if x.shape[-1] % 2 == 0 and x.dim() < 4 else x,
    "slice": lambda x, n, weights: window(x, n),
    "select": lambda x, n, weights: x.select(n % x.dim(), n % x.shape[n % x.dim()]) if x.dim() > 1 else x,
    "roll": lambda x, n, weights: x.roll(n, n % x.dim()).flip(0),
    "join": lambda x, n, weights: torch.cat([x, x.tanh()], n % x.dim()),
    "normalize": lambda x, n, weights: x.softmax(n % x.dim()),
    "linear": lambda x, n, weights: F.linear(x, weights(1 + n, x.shape[-1]), weights(1 + n)),
    "product": lambda x, n, weights: (x @ x.mT).tanh() if x.dim() > 1 else x * x,
    "convolution": convolution,
    "scale in place": written(lambda part, n: part.mul_(n / 8 - 1)),
    "fill": written(lambda part, n: part.fill_(n)),
    "copy": written(lambda part, n: part.copy_(part.flip(-1).sin())),
    "add by index": indexed,
}
steps = st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 11)), min_size=3, max_size=7)


class Programs(nn.Module):
    """Each program has an input of its own, which it may write to."""

    def __init__(self, programs):
        super().__init__()
        self.programs, self.pool = programs, nn.Parameter(torch.randn(4096))

    def weights(self, *shape):
        size = torch.Size(shape).numel()
        return self.pool[:size].view(shape) / (size / shape[0]) ** 0.5

    def forward(self, inputs):
        results = []
        for program, x in zip(self.programs, inputs):
            values = [x]
            for name, number in program:
                values.append(STEPS[name](values[-1], number, self.weights))
            results.append([values[-1] + 0, values[len(values) // 2] + 0])
        return results


@pytest.mark.parametrize("route", ROUTES)
@settings(max_examples=MODELS + 1, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(st.lists(steps, min_size=PROGRAMS_IN_A_MODEL, max_size=PROGRAMS_IN_A_MODEL, unique_by=tuple))
def test_random_programs(route, programs):
    model = Programs(programs).eval()
    compiled = hal.compile(model, route=route, verify=False)
    for _ in range(2):  # The second call would show a weight that the first had written to.
        ours = [torch.randn(3, 4, 6) for _ in programs]
        theirs = [x.clone() for x in ours]
        with torch.no_grad():
            expect([compiled(ours), ours], [model(theirs), theirs])
