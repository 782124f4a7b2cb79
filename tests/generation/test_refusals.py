"""What generation refuses: caches that cannot be carried, and backends that get a step wrong."""

import pytest
import torch
import transformers

import hal
from support.generation import OnDevice, assert_generates_alike, causal, llama, prompt


def test_a_recurrent_state_is_refused_and_fallback_generates_with_it():
    model = causal("mamba", state_size=4, num_hidden_layers=1)
    with pytest.raises(hal.CompileError, match=r"(?s)cannot carry.*fallback=True") as refusal:
        hal.compile(model, backend="torch").generate(**prompt(4), max_new_tokens=2)
    assert refusal.value.code == "unsupported-cache"
    with pytest.warns(hal.HalWarning, match="its own cache"):
        assert_generates_alike(hal.compile(model, backend="torch", fallback=True), model, **prompt(4), max_new_tokens=3)


def test_a_cache_of_the_caller_s_own_class_is_refused(model):
    class Evicting(transformers.DynamicCache):
        pass

    with pytest.raises(hal.CompileError, match="it is a Evicting"):
        hal.compile(model, backend="torch").generate(**prompt(4), cache=Evicting())


def test_a_forward_with_state_of_its_own_is_refused():
    model = llama(num_hidden_layers=1)
    model.lm_head.register_buffer("calls", torch.zeros(()))
    model.lm_head.register_forward_hook(lambda head, inputs, logits: logits + head.calls.add_(1))
    with pytest.raises(hal.CompileError, match=r"also changes lm_head\.calls"):
        hal.compile(model, backend="torch").generate(**prompt(4))


@pytest.mark.slow
def test_a_model_that_chunks_change_is_told_from_a_wrong_backend(backend):
    model = llama(num_hidden_layers=1)
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, result: result + result.mean(1, keepdim=True))
    with pytest.raises(hal.CompileError, match="in PyTorch too") as refusal:
        hal.compile(model, backend=backend(OnDevice)).generate(**prompt(4))
    assert refusal.value.code == "unsupported-cache"


class Faulty(OnDevice):
    fault = None

    def run(self, inputs):
        tokens, start = inputs[0].shape[1], int(inputs[3])
        old = [handle.tensor for handle in inputs[5:]]
        logits, *cache = super().run(inputs)
        if (self.fault == "prefill" and tokens > 1) or (self.fault == "the third step" and (tokens, start) == (1, 72)):
            logits = logits.roll(1, -1)
        if self.fault == "forgets each step" and tokens == 1:
            cache = [self.put(tensor) for tensor in old]
        return [logits, *cache]


@pytest.mark.slow
def test_verification_finds_faults_in_prefill_and_in_later_steps(backend, monkeypatch):
    fast = hal.compile(llama(num_hidden_layers=1), backend=backend(Faulty))
    fast.generate(**prompt(4), max_new_tokens=1)
    for fault in ("the third step", "forgets each step", "prefill"):  # A step that has passed is kept.
        monkeypatch.setattr(Faulty, "fault", fault)
        with pytest.raises(hal.VerificationError, match="the prediction after token"):
            fast.generate(**prompt(4, 4), max_new_tokens=1)


def test_a_model_that_rescales_itself_at_late_positions_is_refused():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = llama(num_hidden_layers=1, max_position_embeddings=512, rope_parameters=rope)
    with pytest.raises(hal.CompileError, match=r"also changes .*inv_freq"):
        hal.compile(model, backend="torch").generate(**prompt(4), max_new_tokens=1)


@pytest.mark.slow
def test_a_symbolic_program_is_verified_past_a_window_that_the_first_prompt_does_not_reach():
    model = causal("gpt_neo", num_hidden_layers=1, attention_types=[[["local"], 1]], window_size=256)
    with pytest.raises(hal.CompileError, match="in PyTorch too"):
        hal.compile(model, backend="torch").generate(**prompt(7), max_new_tokens=1)


@pytest.mark.slow
def test_a_subclass_that_passes_its_cache_on_generates_up_to_its_last_position():
    class Wrapped(transformers.GPT2LMHeadModel):
        def forward(self, input_ids=None, attention_mask=None, **more):
            return super().forward(input_ids=input_ids, attention_mask=attention_mask, **more)

    config = transformers.GPT2Config(vocab_size=64, n_positions=20, n_embd=8, n_layer=1, n_head=1, eos_token_id=None)
    fast = hal.compile(model := Wrapped(config).eval())
    assert_generates_alike(fast, model, **prompt(15))
    with pytest.raises(IndexError, match="come to 21 tokens, and the model takes 20"):
        fast.generate(**prompt(15), max_new_tokens=7)
