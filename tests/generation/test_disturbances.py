"""Generations that are interrupted, closed, or whose model changes between two tokens."""

import copy
import gc
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import hal
from hal.integrations.transformers.caches import cache_name
from hal.integrations.transformers.carried_cache import CarriedCache
from support.generation import OnDevice, assert_generates_alike, bart, causal, llama, prompt
from support.plugins import Interpreted


def at_length(length, action):
    """Logits processors that act once."""

    def process(ids, scores):
        if ids.shape[1] == length:
            action()
        return scores

    return [process]


@pytest.fixture(scope="module")
def model():
    return llama(num_hidden_layers=1)


@pytest.fixture(scope="module")
def fast(model, device):
    return hal.compile(model, backend=device)


CHANGES = {
    "in place": lambda head: head.weight.detach().neg_(),
    "through data": lambda head: head.weight.data.neg_(),
    "new data": lambda head: setattr(head.weight, "data", -head.weight.data),
    "new parameter": lambda head: setattr(head, "weight", nn.Parameter(-head.weight.data)),
}


@pytest.mark.filterwarnings("ignore:.*computes with weights outside forward")
@pytest.mark.parametrize("change", CHANGES)
def test_the_next_token_follows_a_change_of_weights(fast, model, change):
    twin = copy.deepcopy(model)
    actual, expected = (
        each.generate(**prompt(3), max_new_tokens=6, logits_processor=at_length(5, lambda h=head: CHANGES[change](h)))
        for each, head in ((fast, model.lm_head), (twin, twin.lm_head))
    )
    assert torch.equal(actual, expected)


def test_the_next_token_follows_a_change_that_the_model_s_own_loop_code_makes(device):
    class Negating(type(llama())):
        def prepare_inputs_for_generation(self, input_ids, attention_mask=None, **arguments):
            if input_ids.shape[1] == 5:
                CHANGES["new parameter"](self.lm_head)
            return super().prepare_inputs_for_generation(input_ids, attention_mask=attention_mask, **arguments)

    model = Negating(llama(num_hidden_layers=1).config).eval()
    expected = copy.deepcopy(model).generate(**prompt(3), max_new_tokens=6)
    with pytest.warns(hal.HalWarning, match="computes with weights outside forward"):
        assert torch.equal(hal.compile(model, backend=device).generate(**prompt(3), max_new_tokens=6), expected)


def test_a_passed_cache_has_the_tokens_up_to_an_exception(fast, model):
    caches = [transformers.DynamicCache() for _ in range(2)]
    for each, cache in zip((fast, model), caches):
        with pytest.raises(ZeroDivisionError):
            each.generate(
                **prompt(3), **{cache_name(model): cache}, logits_processor=at_length(6, lambda: 1 / 0), max_length=9
            )
    assert caches[0].get_seq_length() == 6
    assert_close(*(cache.layers[0].values for cache in caches), rtol=1e-3, atol=1e-3)


def test_ctrl_c_during_a_step_does_not_lose_a_passed_cache(fast, model, monkeypatch, sigint_handler):
    run, cache = Interpreted.run, transformers.DynamicCache()

    def run_then_interrupt(self, inputs):
        results = run(self, inputs)
        signal.raise_signal(signal.SIGINT)
        return results

    arm = at_length(5, lambda: monkeypatch.setattr(Interpreted, "run", run_then_interrupt))
    with pytest.raises(KeyboardInterrupt):
        fast.generate(**prompt(3), **{cache_name(model): cache}, logits_processor=arm, max_length=9)
    assert cache.get_seq_length() == 6


def test_the_cache_has_every_member_of_the_library_s_and_follows_its_methods(fast, model, monkeypatch):
    select = transformers.GenerationMixin._update_model_kwargs_for_generation

    def swap_rows(self, outputs, *args, **kwargs):
        cache = outputs[cache_name(model)]
        assert isinstance(cache, transformers.DynamicCache) and len(cache) == 1 and not hasattr(cache, "absent")
        assert [name for name in dir(transformers.Cache) if name[0] != "_" and not hasattr(cache, name)] == []
        cache.batch_select_indices(torch.tensor([1, 0]))
        kinds.add(type(cache))
        return select(self, outputs, *args, **kwargs)

    kinds = set()
    monkeypatch.setattr(transformers.GenerationMixin, "_update_model_kwargs_for_generation", swap_rows)
    assert_generates_alike(fast, model, **prompt(5, 5), max_new_tokens=3)
    assert CarriedCache in kinds


@pytest.mark.slow
@pytest.mark.parametrize("make", [bart, lambda: causal("mistral", num_hidden_layers=1, sliding_window=4)])
def test_the_loop_of_apple_gpus_which_checks_for_the_end_a_step_late(device, monkeypatch, make):
    loop, model = transformers.generation.utils.DeferredStopCheck, make()
    is_supported = loop.is_supported
    monkeypatch.setattr(loop, "is_supported", lambda _, *a, **k: is_supported(torch.device("mps"), *a, **k))
    monkeypatch.setattr(torch, "Event", lambda **settings: SimpleNamespace(record=bool, synchronize=bool))
    end = int(model.generate(**prompt(6), max_new_tokens=3, min_new_tokens=3)[0, -1])
    outputs = assert_generates_alike(hal.compile(model, backend=device), model, **prompt(6), eos_token_id=end)
    caches = [getattr(output.cache, "self_attention_cache", output.cache) for output in outputs]
    assert_close(*(cache.layers[0].keys for cache in caches), rtol=1e-3, atol=1e-3)


def test_a_generation_that_is_running_at_close_ends_and_then_closes(model, backend):
    closed = []
    noting = type("Noting", (OnDevice,), {"close": lambda self: closed.append(self)})
    fast = hal.compile(model, backend=backend(noting))

    def close_and_call():
        fast.close()
        for call in (fast, fast.generate):
            with pytest.raises(hal.HalError, match="closed"):
                call(**prompt(3))
        assert not closed

    with ThreadPoolExecutor(1) as pool:
        closing = at_length(5, lambda: pool.submit(close_and_call).result())
        tokens = fast.generate(**prompt(3), max_new_tokens=6, logits_processor=closing)
    assert torch.equal(tokens, model.generate(**prompt(3), max_new_tokens=6))
    gc.collect()
    assert len(closed) == fast.report.compilations == 2


FREED_UNDER_A_STEP = """
import torch, hal
from multiprocessing.reduction import ForkingPickler
from hal_mhlo.executable import MhloExecutable
from support.generation import llama, prompt

def free_and_refill(model):
    for weight in model.parameters():
        values, storage = weight.detach().clone(), weight.untyped_storage()
        storage.resize_(0)
        garbage.append(torch.full_like(values, torch.nan))
        storage.resize_(values.nbytes)
        weight.data.copy_(values)

def run(self, inputs):
    if pending:
        pending.pop()(model)
    return usual(self, inputs)

model, garbage, pending = llama(num_hidden_layers=1, hidden_size=512, vocab_size=20000), [], []
usual, MhloExecutable.run = MhloExecutable.run, run
fast, expected = hal.compile(model), model.generate(**prompt(3), max_new_tokens=6)
for free in (free_and_refill, ForkingPickler.dumps):
    arm = [lambda ids, scores: (ids.shape[1] == 5 and pending.append(free), scores)[1]]
    assert torch.equal(fast.generate(**prompt(3), max_new_tokens=6, logits_processor=arm), expected)
"""


@pytest.mark.slow
def test_weights_that_are_freed_under_a_running_step_stay_readable():
    """The step has passed its guards by then. It runs in a process of its own, since it would crash."""
    assert subprocess.run([sys.executable, "-c", FREED_UNDER_A_STEP], cwd=Path(__file__).parents[1]).returncode == 0


def test_the_quantization_error_is_that_of_varied_tokens():
    model = llama(num_hidden_layers=1, initializer_range=0.1)
    fast, given = hal.compile(model, backend="torch", quantize="int8"), prompt(9, 9, 9, 9)
    settings = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    actual, expected = (each.generate(**given, **settings).logits[0] for each in (fast, model))
    assert fast.report.quantization_error == pytest.approx(float((actual - expected).norm() / expected.norm()), rel=0.5)
