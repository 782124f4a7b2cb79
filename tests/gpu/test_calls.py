"""What a call costs on an accelerator, counted on the stand-in. The scenarios run in a process that has that device."""

import copy
import gc
import sys
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import hal
from hal.runtime.buffer import Buffer
from hal_mhlo.mlir import segmenting
from support.accelerators import share_the_stand_in
from support.commands import run_python
from support.devices import counting_waits, counting_wraps, with_stand_in
from support.lowering import randn
from support.models import Counter

THERE = {"device": "stand_in:1"}
MOST_PYTHON_CALLS = 130
"""For a call of BERT, at any depth. `benchmarks/accelerator_call.py` gives their time."""


def python_calls(function):
    """How many of hal's Python functions a call enters."""
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_globals["__name__"]))
    try:
        function()
    finally:
        sys.setprofile(None)
    return sum(name.startswith("hal") for name in entered)


def bert_wraps_only_its_inputs_and_results():
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(**sizes, num_hidden_layers=3)).eval()
    inputs = {"input_ids": torch.randint(50, (1, 8)), "attention_mask": torch.ones(1, 8, dtype=torch.long)}
    fast = hal.compile(model, inputs=inputs, **THERE)
    with torch.no_grad():
        fast(**inputs)
        inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        with counting_wraps() as wraps:
            results = fast(**inputs)
        assert wraps == {"in": 2, "out": 3}, wraps  # The third result has the run's checks.
        assert_close(results, model(**inputs))
        assert (count := python_calls(lambda: fast(**inputs))) <= MOST_PYTHON_CALLS, count
        with pytest.raises(IndexError):
            fast(**{**inputs, "input_ids": inputs["input_ids"] + 50})


def training_wraps_neither_weights_nor_activations():
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 1))
    eager, x = copy.deepcopy(model), randn(4, 16)
    fast = hal.compile(model, gradients=True, **THERE)
    for turn in range(4):
        if turn == 1:  # A weight moves.
            model[2].weight.data = model[2].weight.data.clone()
        with counting_wraps() as wraps, counting_waits() as waits:
            fast(x).sum().backward()
        eager(x).sum().backward()
        assert_close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])
        for each in (model, eager):
            torch.optim.SGD(each.parameters(), 0.1).step()
    assert wraps["in"] <= 3 and wraps["out"] <= 3 + len([*model.parameters()]), wraps
    assert "block_until_ready" not in waits, waits


def tensors_pass_in_place_and_are_not_kept():
    model = Counter().eval()
    eager, fast = copy.deepcopy(model), hal.compile(model, **THERE)
    with torch.no_grad():
        for offset in (0, 0, 1, 16):  # One is not aligned.
            x, keep = randn(24)[offset : offset + 8].view(2, 4), (randn(32) > 0)[offset : offset + 8].view(2, 4)
            assert_close(fast(x, keep), eager(x, keep))
            memory = weakref.ref(keep.untyped_storage())
            del keep
            gc.collect()
            assert offset or memory() is None


def each_segment_waits_for_pytorch(monkeypatch):
    """Only a fresh buffer carries that wait, and the first input is one that the first segment does not take."""
    monkeypatch.setattr(segmenting, "SEGMENT_BYTES", 1)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16, bias=False), nn.Tanh()) for _ in range(16)))
    model.forward = lambda target, x: nn.Sequential.forward(model, x) - target
    fast, inputs = hal.compile(model.eval(), **THERE), (randn(1, 16), randn(4, 16))
    fast(*inputs)
    with counting_wraps() as wraps:
        fast(*inputs)
    assert wraps["in"] == 2 and "in segments" in fast.ir("xla"), wraps


def run_scenarios():
    bert_wraps_only_its_inputs_and_results()
    with pytest.MonkeyPatch.context() as monkeypatch:
        share_the_stand_in(monkeypatch)
        bert_wraps_only_its_inputs_and_results()
        training_wraps_neither_weights_nor_activations()
        tensors_pass_in_place_and_are_not_kept()
        each_segment_waits_for_pytorch(monkeypatch)
    print("done")


@pytest.mark.slow
def test_a_call_wraps_and_waits_for_as_little_as_it_can():
    done = run_python("from gpu.test_calls import run_scenarios; run_scenarios()", env=with_stand_in())
    assert done.out == "done\n", done.err


@pytest.mark.parametrize("backend", ["mhlo", "torch"])
def test_saved_activations_live_as_long_as_autograd_s_own(backend):
    def buffers():
        return sum(type(each) is Buffer for each in gc.get_objects())

    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)), randn(3, 4)
    fast = hal.compile(model, inputs=x, gradients=True, backend=backend, device="cpu")
    gc.collect()
    before, loss = buffers(), fast(x).sum()
    first = torch.autograd.grad(loss, model[0].weight, retain_graph=True)
    assert buffers() > before
    assert_close(torch.autograd.grad(loss, model[0].weight), first)
    assert buffers() == before
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()

    offloaded = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: offloaded.append(x.clone()) or offloaded[-1], lambda x: x):
        loss = fast(x).sum()
    assert buffers() == before and any(
        torch.allclose(each, model[:2](x)) for each in offloaded if each.shape == x.shape
    )
    assert_close(torch.autograd.grad(loss, model[0].weight), first)
