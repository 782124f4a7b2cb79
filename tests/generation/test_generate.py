import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import hal
from hal.jobs.generate.sizes import Planner
from support.generation import OnDevice, assert_generates_alike, bart, llama, new_tokens, prompt, text, tokenizer

pytestmark = pytest.mark.filterwarnings("error::hal.HalWarning")


@pytest.fixture(scope="module")
def fast(model, device):
    fast = hal.compile(model, backend=device)
    fast.generate(**prompt(1), max_new_tokens=1)
    assert fast.report.compilations == 2 and fast.report.verified
    return fast


@settings(max_examples=12)
@given(st.integers(1, 512))
def test_a_prompt_of_any_length_compiles_nothing(fast, model, length):
    before = fast.report.compilations
    assert_generates_alike(fast, model, **prompt(length), max_new_tokens=3)
    assert fast.report.compilations == before


class StopsAtTen(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return torch.full((len(input_ids),), input_ids.shape[1] >= 10)


WAYS = {
    "left padding": prompt(70, 3, 66),
    "sampling": {**prompt(7, 2), "do_sample": True, "top_p": 0.9, "temperature": 1.5, "num_return_sequences": 2},
    "beams": {**prompt(62), "num_beams": 3, "num_return_sequences": 2},
    "beams in a batch": {**prompt(9, 4), "num_beams": 2, "do_sample": True},
    "criteria": {**prompt(7), "stopping_criteria": [StopsAtTen()]},
    "processors": {**prompt(7), "logits_processor": [lambda ids, scores: scores.roll(1, 1)], "repetition_penalty": 2.0},
    "no mask": {"inputs": prompt(7)["input_ids"].int()},
    "no cache": {**prompt(7), "use_cache": False},
    "a static cache": {**prompt(7), "cache_implementation": "static"},
    "its own chunks": {**prompt(20), "prefill_chunk_size": 8},
    "lookup": {"input_ids": torch.tensor([[5, 6, 7, 5, 6, 7, 5]]), "prompt_lookup_num_tokens": 3},
}


@pytest.mark.parametrize("way", WAYS)
def test_it_gives_the_results_of_transformers(fast, model, way):
    assert_generates_alike(fast, model, **WAYS[way])


PICKED_ON_THE_DEVICE = {
    "greedy": {},
    "a penalty": {"repetition_penalty": 1.7, "suppress_tokens": [5, 17]},
    "a least length": {"min_new_tokens": 4, "eos_token_id": list(range(2, 40))},
    "temperature": {"do_sample": True, "temperature": 1.5, "top_k": 0},
    "all at once": {"do_sample": True, "top_k": 9, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.3},
    "rows that end": {"do_sample": True, "eos_token_id": list(range(2, 16))},
    "criteria": {"do_sample": True, "stopping_criteria": [StopsAtTen()]},
}


@pytest.mark.parametrize("way", PICKED_ON_THE_DEVICE)
def test_tokens_that_are_picked_on_the_device_are_eager_s_under_a_seed(fast, model, way):
    arguments, results = {**prompt(7, 2), "max_new_tokens": 12, **PICKED_ON_THE_DEVICE[way]}, []
    fast.generate(**arguments)
    OnDevice.seen.clear()
    for each in (fast, model):
        torch.manual_seed(3)
        results.append((each.generate(**arguments).tolist(), torch.rand(1)))  # It has drawn as many numbers, too.
    assert results[0] == results[1] and not OnDevice.seen["get"]


def test_a_length_need_not_be_whole_and_a_callback_may_change_the_caller_s_processor(fast, model):
    def schedule():
        def warm_up(ids, scores, **kwargs):
            warper.temperature *= 4
            return torch.zeros(len(ids), dtype=torch.bool)

        warper = transformers.TemperatureLogitsWarper(0.1)
        return {"logits_processor": [warper], "stopping_criteria": [warm_up], "do_sample": True, "top_k": 0}

    for make in (schedule, lambda: {"max_new_tokens": 2.5}):
        results = []
        for each in (fast, model):
            torch.manual_seed(3)
            results.append(each.generate(**prompt(7), **{"max_new_tokens": 8, **make()}))
        assert torch.equal(*results)


def test_a_greedy_token_sends_nothing_and_fetches_only_its_id(fast):
    sent = []
    for count in (5, 25):
        OnDevice.seen.clear()
        fast.generate(**prompt(9), max_new_tokens=count)
        sent.append(OnDevice.seen["bytes"])
    assert sent[1] - sent[0] == 20 * 8


def test_a_step_that_has_run_ahead_is_not_in_the_cache_that_was_passed(fast, model):
    end = int(model.generate(**prompt(5), max_new_tokens=4)[0, -1])
    caches = [transformers.DynamicCache() for _ in range(2)]
    for each, cache in zip((fast, model), caches):
        each.generate(**prompt(5), max_new_tokens=9, eos_token_id=end, cache=cache)
    assert_close(*(cache.layers[0].keys for cache in caches), rtol=1e-3, atol=1e-3)


def test_sampling_from_logits_that_are_not_finite_raises_as_in_eager(fast, model):
    for each in (fast, model):
        with pytest.raises(RuntimeError, match=r"NaN|`nan`"):
            each.generate(**prompt(4, 4), do_sample=True, max_new_tokens=2, suppress_tokens=range(64))


def test_a_stop_string_ends_its_row(fast, model):
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(59 + token): token for token in range(64)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    words, given = transformers.PreTrainedTokenizerFast(tokenizer_object=letters), prompt(6, 4)
    stop = words.decode(model.generate(**given, max_new_tokens=3)[0, -1:])
    settings = {**given, "stop_strings": [stop], "tokenizer": words, "eos_token_id": 2, "max_new_tokens": 8}
    assert assert_generates_alike(fast, model, **settings)[0].sequences[0, -1] == 0
    assert torch.equal(fast.generate(**settings), model.generate(**settings))


@pytest.mark.slow
def test_precompiling_covers_fewer_prompts_and_every_length(model, device):
    fast, settings = hal.compile(model, backend=device, cache_length=64), {"do_sample": True, "max_new_tokens": 60}
    fast.precompile(generate={**prompt(9, 9, 9), **settings})
    compiled = fast.report.compilations, len(fast._own.helpers)
    for lengths in ((3,), (70,), (9, 2), (50, 3, 9)):
        fast.generate(**prompt(*lengths), do_sample=True, max_new_tokens=5)
    assert (fast.report.compilations, len(fast._own.helpers)) == compiled and compiled[0] == 12


@pytest.mark.filterwarnings("ignore::hal.HalWarning")
def test_an_artifact_of_version_6_generates():
    loaded = hal.load(Path(__file__).parents[1] / "deployment" / "version_6_generation.hal")
    tokens = loaded.generate(torch.tensor([[3, 9, 4, 17, 25, 6]]), max_new_tokens=8)
    assert tokens[0, 6:].tolist() == [22, 11, 2, 27, 24, 14, 24, 16]
    with pytest.raises(hal.IncompatibleConfigError, match="an artifact from an earlier hal"):
        hal.Engine(loaded)


def test_the_cache_is_put_once_and_never_fetched(fast):
    for beams, runs in ((1, {(1, 64): 2, (1, 1): 9}), (4, {(4, 64): 2, (4, 1): 9})):
        arguments = {**prompt(100), "max_new_tokens": 10, "num_beams": beams}
        fast.generate(**arguments)
        OnDevice.seen.clear()
        fast.generate(**arguments)
        assert [OnDevice.seen[key] for key in ("cache put", "cache got", *runs)] == [6, 0, *runs.values()]


def test_the_cache_grows_with_the_tokens_and_there_is_one_capture(fast, model):
    assert_generates_alike(fast, model, **prompt(1022))
    assert fast.report.inputs["cache"] == "3 layers of float32[1,2,2048,4]"
    assert "export" not in fast.report.times


def test_a_cache_that_is_passed_or_returned_is_the_library_s(fast, model):
    first, expected = assert_generates_alike(fast, model, **prompt(9), num_beams=2)
    assert type(first.cache) is transformers.DynamicCache
    assert_close([layer.keys for layer in first.cache.layers], [layer.keys for layer in expected.cache.layers])
    caches = [transformers.DynamicCache(config=model.config) for _ in range(2)]
    tokens = [prompt(9)["input_ids"]] * 2
    for _ in range(2):
        tokens = [
            each.generate(torch.cat([ids, ids[:, :6]], 1), cache=cache, max_new_tokens=4)
            for each, ids, cache in zip((fast, model), tokens, caches)
        ]
        assert torch.equal(*tokens)
        assert_close(*(cache.layers[2].values for cache in caches), rtol=1e-3, atol=1e-3)


def test_streamers_pipelines_and_scores(fast, model):
    words, streamers = tokenizer(), []
    for each in (fast, model):
        streamers.append(transformers.TextIteratorStreamer(words))
        each.generate(**prompt(5), max_new_tokens=5, streamer=streamers[-1])
    assert list(streamers[0]) == list(streamers[1])
    pipes = [transformers.pipeline("text-generation", model=each, tokenizer=words) for each in (fast, model)]
    texts = [pipe("w5 w9 w7", do_sample=False, max_new_tokens=5) for pipe in pipes]
    assert texts[0] == texts[1]
    output = fast.generate(**prompt(5), max_new_tokens=3, return_dict_in_generate=True, output_scores=True)
    assert fast.compute_transition_scores(output.sequences, output.scores).shape == (1, 3)


def test_concurrent_calls_have_caches_of_their_own(fast, model):
    prompts = [prompt(length) for length in (5, 30, 80, 9)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: fast.generate(**each, max_new_tokens=12), prompts))
    assert all(torch.equal(got, model.generate(**each, max_new_tokens=12)) for got, each in zip(results, prompts))


def test_new_weights_are_followed_even_between_two_tokens(fast, model):
    original = copy.deepcopy(model.state_dict())
    doubled = {name: 2 * tensor for name, tensor in original.items()}

    def change_at_the_third(ids, scores):
        if ids.shape[1] in (5, 7):
            fast.load_state_dict(original if ids.shape[1] == 5 else doubled)
        return scores

    before = fast.report.compilations
    fast.load_state_dict(doubled)
    assert_generates_alike(fast, model, **prompt(5), logits_processor=[change_at_the_third])
    fast.load_state_dict(original)
    assert fast.report.compilations == before


@pytest.mark.slow
def test_an_artifact_generates_for_any_prompt_and_so_does_a_pickle(fast, model, tmp_path):
    fast.save(tmp_path / "chat.hal", tokenizer())
    loaded = hal.load(tmp_path / "chat.hal")
    assert_generates_alike(loaded, model, **prompt(70, 3, 9, 9, 2))
    assert loaded.report.verified and callable(loaded.compute_transition_scores)
    with pytest.raises(hal.InputError, match="only generates"):
        loaded(**prompt(3))
    with pytest.raises(hal.InputError, match=r"not compiled for .* output_hidden_states=True"):
        loaded.generate(**prompt(3), output_hidden_states=True, return_dict_in_generate=True, max_new_tokens=1)
    pipe = transformers.pipeline("text-generation", model=loaded, tokenizer=loaded.tokenizer)
    assert len(pipe("w5 w9", do_sample=False, max_new_tokens=3)[0]["generated_text"].split()) > 2
    assert_generates_alike(pickle.loads(pickle.dumps(loaded)), model, **prompt(2), max_new_tokens=2)
    with pytest.raises(hal.HalError, match="trust=True"):
        hal.load(tmp_path / "chat.hal", native=False, backend=fast.report.backend).generate(**prompt(2))


def test_an_artifact_of_forward_alone_says_how_to_generate(model, tmp_path):
    hal.compile(model, backend="torch", inputs={**prompt(3), "use_cache": False}).save(tmp_path / "forward.hal")
    loaded = hal.load(tmp_path / "forward.hal")
    assert not hasattr(loaded, "generate")
    with pytest.raises(hal.HalError, match="--generate"):
        loaded.generate(**prompt(3))


def test_a_backend_that_saves_the_model_itself_compiles_nothing_to_save(model, backend, tmp_path):
    fast = hal.compile(model, backend=backend(OnDevice, needs_model=True))
    fast.save(tmp_path / "pickled.hal")
    assert fast.report.compilations == 0
    assert type(hal.load(tmp_path / "pickled.hal", trust=True).original) is type(model)


def test_bad_prompts_get_clear_errors(fast):
    with pytest.raises(hal.InputError, match="no tokens"):
        fast.generate(torch.zeros(1, 0, dtype=torch.long), max_new_tokens=1)
    with pytest.raises(hal.InputError, match=r"mask is \[1, 3\], and there are 1 rows of 2 tokens"):
        fast.generate(torch.ones(1, 2).long(), attention_mask=torch.tensor([[0, 1, 1]]), max_new_tokens=1)


@pytest.mark.slow
def test_an_encoder_decoder_model_compiles_its_encoder_too(device, tmp_path):
    model = bart()
    fast = hal.compile(model, backend=device)
    assert_generates_alike(fast, model, **prompt(9, side="right"), min_new_tokens=6)
    compiled = fast.report.compilations
    assert_generates_alike(fast, model, inputs=prompt(40)["input_ids"])
    assert fast.report.compilations == compiled == 3
    actual, expected = assert_generates_alike(fast, model, **prompt(12, 5, side="right"), num_beams=2)
    assert_close(*(each.cache.cross_attention_cache.layers[0].keys for each in (actual, expected)), atol=1e-4, rtol=0)
    fast.save(tmp_path / "bart.hal")
    # A padded chunk would reach past the table of 100 positions.
    long = {"decoder_input_ids": prompt(90)["input_ids"], **prompt(70)}
    assert_generates_alike(hal.load(tmp_path / "bart.hal"), model, **long)


@pytest.mark.slow
def test_embeddings_as_a_prompt_and_states_and_attentions_as_results(backend):
    model = llama(num_hidden_layers=1, attn_implementation="eager")
    fast, embeddings = hal.compile(model, backend=backend(OnDevice)), torch.randn(1, 70, 16)
    flags = {"output_hidden_states": True, "output_attentions": True}
    actual, expected = assert_generates_alike(fast, model, inputs_embeds=embeddings, max_new_tokens=2, **flags)
    assert_close(*((each.hidden_states, each.attentions) for each in (actual, expected)), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_guidance_and_a_penalty_on_padded_embeddings(model):
    fast, given = hal.compile(model, backend="torch"), prompt(5, 9, 3)
    embeddings = model.get_input_embeddings()(given["input_ids"]).detach()
    penalized = {"inputs_embeds": embeddings, "attention_mask": given["attention_mask"], "repetition_penalty": 3.0}
    for arguments in ({**prompt(6), "guidance_scale": 2.0}, penalized):
        assert torch.equal(*(each.generate(**arguments, max_new_tokens=14) for each in (fast, model)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=["under autocast", "in float64"])
def test_logits_are_verified_in_the_type_that_they_have(device, dtype):
    model = llama(num_hidden_layers=1).to(torch.promote_types(dtype, torch.float32))
    fast = hal.compile(model, backend=device)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        assert new_tokens(fast, text(6), max_new_tokens=2) == new_tokens(model, text(6), max_new_tokens=2)
    assert fast.report.verified


@given(
    st.integers(1, 40),
    st.booleans(),
    st.integers(0, 3000),
    st.integers(1, 700),
    st.integers(1, 5),
    st.integers(8, 4000),
)
def test_runs_cover_the_tokens_and_their_padding_fits(rows, symbolic, length, count, kept, most):
    kept, end, ends = min(kept, count), length + count, []
    for sizes, real in Planner(rows, symbolic, 2**14, most).runs(length, count, kept):
        assert rows <= sizes.batch <= 1.5 * rows and real <= sizes.tokens
        assert length + sizes.tokens <= sizes.capacity <= max(1024, 2 * end)
        assert sizes.capacity <= most or end > most
        ends.append(length := length + real)
    assert ends[-kept:] == list(range(end - kept + 1, end + 1))
