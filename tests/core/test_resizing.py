"""Watching a model's weights does not keep its user from resizing them."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hal


def offload_and_restore(weight):
    storage = weight.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size)


RESIZES = {
    "the storage": offload_and_restore,
    "resize_": lambda weight: weight.data.resize_(64),
    "resize_as_": lambda weight: weight.data.resize_as_(torch.empty(64)),
}


@pytest.mark.parametrize("resize", RESIZES)
def test_a_weight_can_be_resized_and_written_after_compiling(traced, resize, monkeypatch):
    monkeypatch.setattr("hal.frontend.watching._SMALL_BYTES", 0)
    model, x = nn.Linear(4, 4).eval(), torch.ones(2, 4)
    fast = hal.compile(model, backend=traced, inputs=x)
    RESIZES[resize](model.weight)
    model.weight.data.fill_(2)
    assert_close(fast(x), model(x))


def test_resize_still_works_under_dynamo(traced):
    hal.compile(nn.Linear(4, 64).eval(), backend=traced, inputs=torch.ones(2, 4))
    shrink = torch.compile(lambda x: (x + 1).resize_(2), backend="eager")
    assert shrink(torch.ones(3)).tolist() == [2, 2]
