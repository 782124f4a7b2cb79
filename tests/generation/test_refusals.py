"""What generation refuses: caches that cannot be carried, and backends that get a step wrong."""

import pytest
import torch
import transformers

import hal
from support.generation import OnDevice, assert_generates_alike, causal, llama, new_tokens, prompt, text


def test_a_model_with_no_such_cache_is_refused_and_fallback_runs_it_in_pytorch():
    model = causal("rwkv", attention_hidden_size=16, num_hidden_layers=2)
    with pytest.raises(hal.CompileError, match=r"(?s)cannot carry.*fallback=True") as refusal:
        hal.compile(model, backend="torch").generate(**prompt(4), max_new_tokens=2)
    assert refusal.value.code == "unsupported-cache"
    fast = hal.compile(model, backend="torch", fallback=True)
    with pytest.warns(hal.HalWarning, match="with its own cache, in PyTorch"):
        assert torch.equal(*(each.generate(**prompt(4), max_new_tokens=5) for each in (fast, model)))
    assert (fast.report.compilations, fast.report.compiled_share) == (0, 0) and fast.report.fallback_reasons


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
    """Its inputs are ids, positions, mask, start, last, keys, values and logits."""

    fault = None

    def run(self, inputs):
        (rows, tokens), start, old = inputs[0].shape, inputs[3].tensor.clone(), [x.tensor for x in inputs[5:7]]
        if self.fault == "one position for all rows":
            inputs[3].tensor = start[:1].repeat(rows)
        picked, ids, positions, mask, following, keys, values, logits, *rest = super().run(inputs)
        if (self.fault == "prefill" and tokens > 1) or (self.fault == "the third step" and start[0] == 72):
            logits.tensor = logits.tensor * 2
        if self.fault == "forgets each step" and tokens == 1:
            keys, values = map(self.put, old)
        if self.fault == "picks another token":
            picked = picked + 1
        return [picked, ids, positions, mask, following, keys, values, logits, *rest]


@pytest.mark.slow
def test_verification_finds_faults_in_prefill_in_later_steps_and_in_other_rows(backend, monkeypatch):
    fast = hal.compile(llama(num_hidden_layers=1), backend=backend(Faulty))
    fast.generate(**prompt(4), max_new_tokens=1)
    faults = "the third step", "forgets each step", "one position for all rows", "picks another token", "prefill"
    for fault in faults:  # A step that has passed is kept.
        monkeypatch.setattr(Faulty, "fault", fault)
        with pytest.raises(hal.VerificationError, match="after token"):
            fast.generate(**prompt(4, 4), max_new_tokens=1)


def test_a_model_that_rescales_itself_at_late_positions_is_refused():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = llama(num_hidden_layers=1, max_position_embeddings=512, rope_parameters=rope)
    with pytest.raises(hal.CompileError, match=r"also changes .*inv_freq"):
        hal.compile(model, backend="torch").generate(**prompt(4), max_new_tokens=1)


@pytest.mark.slow
def test_a_symbolic_program_is_verified_past_a_window_that_the_first_prompt_does_not_reach():
    """The program fails there, so the model gets a cache that ends with its last token."""
    model = causal("gpt_neo", num_hidden_layers=1, attention_types=[[["local"], 1]], window_size=256)
    fast = hal.compile(model, backend="torch")
    fast.generate(**prompt(7), max_new_tokens=1)
    assert_generates_alike(fast, model, **prompt(300, 5))
    with hal.Engine(hal.compile(model, backend="torch"), slots=2) as engine:
        assert list(engine.submit(text(300), max_new_tokens=4)) == new_tokens(model, text(300), max_new_tokens=4)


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
