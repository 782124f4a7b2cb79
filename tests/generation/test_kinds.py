"""Models whose caches, positions or prompts are not a plain Llama's."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import hal
from support import pictures
from support.architectures import WINDOW, tiny
from support.generation import OnDevice, assert_generates_alike, causal, llama, new_tokens, prompt, text

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::hal.HalWarning")]


@pytest.fixture
def compile(backend):
    name = backend(OnDevice, "with-slots", in_place_cache=True)
    return lambda model, **settings: hal.compile(model, backend=name, **settings)


def assert_serves_alike(fast, model, *prompts, count=8, **settings):
    """All prompts at once; and then the first one's next turn, and a prompt that shares only its start."""
    with hal.Engine(fast, slots=2, **{"max_length": 256, **settings}) as engine:
        answers = [*map(list, [engine.submit(ids, max_new_tokens=count) for ids in prompts])]
        assert answers == [new_tokens(model, ids, max_new_tokens=count) for ids in prompts]
        for ids in (prompts[0] + answers[0] + text(3), prompts[0][: len(prompts[0]) // 2] + text(3)):
            assert list(engine.submit(ids, max_new_tokens=count)) == new_tokens(model, ids, max_new_tokens=count)


def assert_goes_on_alike(fast, model):
    """A second turn, from the cache that the first has returned."""
    pairs = zip((fast, model), assert_generates_alike(fast, model, **prompt(100)))
    again = [each.generate(out.sequences, cache=out.cache, max_new_tokens=4) for each, out in pairs]
    assert torch.equal(*again)


def test_a_sliding_window_s_cache_holds_the_window_and_one_chunk(compile):
    fast = compile(model := tiny("gemma3_text"))
    assert_generates_alike(fast, model, **prompt(150, 9), max_new_tokens=80, num_beams=2)
    assert fast.report.inputs["cache"] == f"1 layers of float32[4,2,{WINDOW + 64},8], 1 layers of float32[4,2,256,8]"
    assert_goes_on_alike(fast, model)
    assert_generates_alike(fast, model, input_ids=torch.tensor([text(10) * 9]), prompt_lookup_num_tokens=70)
    assert_serves_alike(fast, model, text(200), text(5))


def test_a_cache_with_no_windows_of_its_own_gets_every_token(compile):
    model, caches = causal("mistral", num_hidden_layers=1, sliding_window=4), []
    for each in (compile(model), model):
        caches.append(transformers.DynamicCache())
        each.generate(**prompt(100), cache=caches[-1], max_new_tokens=3)
    assert_close(*(cache.layers[0].keys for cache in caches), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("kind", "chunks"), [("mamba", 0), ("lfm2", 1)])
def test_recurrent_states_generate(compile, kind, chunks):
    fast = compile(model := tiny(kind))
    assert_generates_alike(fast, model, **prompt(70, 3))
    OnDevice.seen.clear()
    assert_generates_alike(fast, model, **prompt(70), num_beams=2)
    assert OnDevice.seen[2, 64] == chunks
    assert_goes_on_alike(fast, model)
    assert_serves_alike(fast, model, text(70), text(5))


def test_rows_take_turns_if_the_model_counts_positions_by_its_cache(compile):
    assert_serves_alike(compile(model := tiny("marian")), model, text(70), text(5))


def long_rope(kind):
    factors = {"short_factor": [1.0] * 2, "long_factor": [3.0, 8.0], "original_max_position_embeddings": 80}
    rope = {"rope_type": "longrope", "rope_theta": 1e2, "factor": 4.0, **factors}
    own = {"original_max_position_embeddings": 80} if kind == "phi3" else {}
    return causal(kind, num_hidden_layers=2, rope_parameters=rope, max_position_embeddings=320, **own)


@pytest.mark.parametrize("kind", ["phi3", "llama"], ids=["it reads its tokens again", "it keeps them"])
def test_long_rope_switches_where_eager_does_whatever_the_neighbours(compile, kind):
    fast = compile(model := long_rope(kind))
    for length in (5, 77, 150):
        assert torch.equal(*(each.generate(**prompt(length), max_new_tokens=8) for each in (fast, model)))
    assert_serves_alike(fast, model, text(150), text(5), text(77), text(80), text(81))


def test_keys_from_both_sides_of_long_rope_s_switch_are_not_reused_after_a_failed_step():
    model, failures = long_rope("llama"), [OSError("the device has crashed")]
    with hal.Engine(hal.compile(model, backend="torch"), slots=2, max_length=200) as engine:
        runner, run = engine._worker._runner, engine._worker._runner.run

        def fails_once(slots, *arguments):
            if failures and len(slots) == 2 and max(slot.length for slot in slots) > 84:
                raise failures.pop()
            return run(slots, *arguments)

        runner.run = fails_once
        with engine._worker._has_work:
            streams = [engine.submit(ids, max_new_tokens=20) for ids in (text(75), text(4, 5))]
        ids = text(75) + list(streams[0]) + text(3, 2)
        assert list(engine.submit(ids, max_new_tokens=10)) == new_tokens(model, ids, max_new_tokens=10) and not failures


def test_a_decoder_that_counts_from_its_cache_s_length_reads_a_picture(compile):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    eyes = transformers.ViTConfig(**sizes, image_size=16, patch_size=8)
    layers = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 24}
    reader = transformers.TrOCRConfig(vocab_size=48, d_model=16, init_std=0.4, **layers)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(eyes, reader)
    model, settings = (
        transformers.VisionEncoderDecoderModel(config).eval(),
        {"decoder_start_token_id": 1, "num_beams": 2},
    )
    assert_generates_alike(compile(model), model, pixel_values=torch.randn(2, 3, 16, 16), pad_token_id=0, **settings)


@pytest.mark.parametrize("make", [pictures.llava, pictures.gemma3, pictures.qwen2_5_vl])
def test_a_vision_language_model_takes_any_prompt_with_a_picture_or_without(compile, make):
    model, given = make(12)
    fast = compile(model)
    assert torch.equal(*(each.generate(**given, max_new_tokens=5) for each in (model, fast)))
    given, compiled = make(30)[1], fast.report.compilations
    shared = fast._own.current().source.shared
    fast.generate(**given, max_new_tokens=2)
    assert fast.report.compilations == compiled and fast._own.current().source.shared is shared
    assert_generates_alike(fast, model, **given)
    assert_generates_alike(fast, model, input_ids=given["input_ids"][:, 10:])


def test_a_vision_language_model_s_artifact_answers_about_a_picture(tmp_path):
    model, given = pictures.llava(12)
    fast = hal.compile(model)
    assert_generates_alike(fast, model, **given)
    fast.save(tmp_path / "llava.hal")
    assert_generates_alike(hal.load(tmp_path / "llava.hal"), model, **pictures.llava(20)[1])


def test_a_peft_model_generates_with_its_active_adapter(compile, tmp_path):
    import peft

    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(num_hidden_layers=1), adapter).eval()
    fast, given = compile(model), prompt(9)
    with_adapter = assert_generates_alike(fast, model, **given)[0].sequences
    assert_serves_alike(fast, model, text(70), text(5))
    fast.save(tmp_path / "lora.hal")
    assert torch.equal(hal.load(tmp_path / "lora.hal").generate(**given, max_new_tokens=6), with_adapter)
    with model.disable_adapter():
        assert not torch.equal(assert_generates_alike(fast, model, **given)[0].sequences, with_adapter)


@pytest.mark.filterwarnings("ignore:Position ids")
def test_a_learnt_prompt_generates_and_is_never_left_out(compile, tmp_path):
    import peft

    learnt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    fast = compile(model := peft.get_peft_model(llama(num_hidden_layers=1), learnt).eval())
    with pytest.warns(hal.HalWarning, match="computes with weights outside forward"):
        assert_generates_alike(fast, model, **prompt(9))
    for action in (lambda: hal.Engine(fast), lambda: fast.save(tmp_path / "learnt.hal")):
        with pytest.raises(hal.HalError, match="own prepare_inputs_for_generation"):
            action()
