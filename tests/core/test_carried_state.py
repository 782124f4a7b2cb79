import copy

import pytest
import torch
from torch.testing import assert_close

import hal
from hal import plugin
from support.models import Parts

X = torch.ones(4)


class Handle:
    def __init__(self, tensor):
        self.tensor = tensor.clone()


class Device(plugin.Executable):
    """A handle is good for one run, as with a donated buffer."""

    def __init__(self, request, puts):
        self.request, self.puts = request, puts

    def put(self, tensor):
        self.puts.append(tensor.clone())
        return Handle(tensor)

    def get(self, handle):
        return handle.tensor.clone()

    def run(self, inputs):
        taken, given = zip(*self.request.carried)
        tensors = [vars(value).pop("tensor") if index in taken else value for index, value in enumerate(inputs)]
        assert tensors[0][0] != -1e9, "the device fails"
        return [Handle(result) if i in given else result for i, result in enumerate(self.request.module(*tensors))]


def accumulate(self, x):
    self.total += x
    self.last = self.last * 0.5 + x
    return self.total * 2, self.last


@pytest.fixture
def carried(backend):
    puts, model = [], Parts(accumulate, last=torch.zeros(4))
    model.register_buffer("total", torch.zeros(4))
    fast = hal.compile(model, backend=backend(lambda request: Device(request, puts)), inputs=X)
    puts.clear()
    return fast, model, copy.deepcopy(model), puts


def test_state_is_put_once_and_written_back_after_each_call(carried):
    fast, model, eager, puts = carried
    for _ in range(4):
        results = fast(X)
        assert_close((results, model.total, model.last), (eager(X), eager.total, eager.last))
        results[1].zero_()
    assert len(puts) == 2 and fast.report.verified


def test_whatever_the_caller_does_to_the_state_is_seen(carried):
    fast, model, eager, _ = carried
    changes = [
        lambda m: m.total.data.zero_(),
        lambda m: m.total.numpy().fill(3),
        lambda m: setattr(m, "last", torch.randn(4, generator=torch.Generator().manual_seed(0))),
        lambda m: m.load_state_dict({"total": X * 7}),
    ]
    for change in changes:
        fast(X), eager(X), change(model), change(eager)
        assert_close(fast(X), eager(X))
    assert fast.report.compilations == 1


def test_a_failed_call_loses_no_state(carried):
    fast, _, eager, _ = carried
    fast(X), eager(X)
    with pytest.raises(hal.ExecutionError, match="the device fails"):
        fast(X * -1e9)
    assert_close(fast(X), eager(X))
