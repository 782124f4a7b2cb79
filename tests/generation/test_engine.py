"""`hal.Engine`: many requests at once."""

import copy
import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import torch
import transformers

import hal
from hal import plugin
from hal.errors import IndexRangeError
from hal.jobs.generate import programs
from support.generation import VOCABULARY, OnDevice, bart, llama, new_tokens, text
from support.plugins import register

pytestmark = pytest.mark.filterwarnings("error::hal.HalWarning")

CRASHES, GIVES_NAN = VOCABULARY - 1, 2
"""Tokens that no answer has: a run that takes the first fails, and the second's embedding is NaN."""
USUAL = {"suppress_tokens": [CRASHES, GIVES_NAN]}


class Watched(OnDevice):
    """`runs` gets the shape of each step's tokens. A step waits for `may_run`."""

    runs, may_run, is_armed = [], threading.Event(), False

    def run(self, inputs):
        if self.is_armed and not inputs[0].tensor.is_floating_point():
            self.may_run.wait()
            self.runs.append(tuple(inputs[0].shape))
            if (inputs[0].tensor == CRASHES).any():
                inputs[5].tensor = None
                raise OSError("the device has crashed")
        return super().run(inputs)

    def peek(self, handle):
        return handle.tensor


@pytest.fixture(scope="module")
def model():
    return llama(num_hidden_layers=1)


@pytest.fixture(scope="module", params=["one cache", pytest.param("a cache for each batch", marks=pytest.mark.slow)])
def fast(model, request):
    name = register(Watched, "watched", in_place_cache=request.param == "one cache")
    fast = hal.compile(model, backend=name)
    with mock.patch.object(programs, "LARGE_CHUNK", 64):
        hal.Engine(fast, slots=3, max_length=300).close()
        yield fast
    plugin.unregister(name)


@pytest.fixture
def engine(fast, monkeypatch):
    compiled = fast.report.compilations, len(fast._own.helpers)
    with hal.Engine(fast, slots=3, max_length=300, max_queue=40) as engine:
        monkeypatch.setattr(Watched, "is_armed", True)
        Watched.runs.clear(), Watched.may_run.set()
        yield engine
        Watched.may_run.set()
    assert (fast.report.compilations, len(fast._own.helpers)) == compiled


def answer(engine, ids, **settings):
    return list(engine.submit(ids, **{**USUAL, "max_new_tokens": 6, **settings}))


def expected(model, ids, **settings):
    return new_tokens(model, ids, **{**USUAL, "max_new_tokens": 6, **settings})


def at_once(engine, requests):
    """The streams of requests that are all waiting before any of them has run a step."""
    Watched.may_run.clear()
    streams = [engine.submit(ids, **{**USUAL, **settings}) for ids, settings in requests]
    Watched.may_run.set()
    return streams


def test_requests_from_many_threads_get_eager_s_tokens(engine, model):
    prompts = [text(length, seed=length) for length in (1, 2, 64, 65, 66, 130, 250, 290)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda ids: answer(engine, ids, max_new_tokens=10), prompts))
    assert answers == [expected(model, ids, max_new_tokens=10) for ids in prompts]
    assert answer(engine, torch.tensor([prompts[2]])) == answers[2][:6] and type(answers[0][0]) is int


def raises_at(length):
    def process(ids, scores):
        if ids.shape[1] == length:
            raise KeyError("the caller's own")
        return scores

    return [process]


def random_request(draw, earlier):
    """A prompt that may go on from an earlier one, its settings, and what is to become of it."""
    start = draw.choice(earlier)[: draw.randrange(150)] if earlier and draw.random() < 0.5 else []
    ids = start + text(draw.choice([1, 3, 20, 70]), seed=draw.randrange(1000))
    choices = {"temperature": 1.5, "top_k": 8, "top_p": 0.8, "min_p": 0.05}
    sampling = {name: value for name, value in choices.items() if draw.random() < 0.5}
    choices = {"repetition_penalty": 1.5, "presence_penalty": 1.0, "min_new_tokens": 3, "no_repeat_ngram_size": 1}
    settings = {name: value for name, value in choices.items() if draw.random() < 0.2}
    settings.update({**sampling, "do_sample": True, "seed": draw.randrange(100)} if draw.random() < 0.5 else {})
    settings.update(max_new_tokens=draw.randrange(4, 20), eos_token_id=[5, 6, 7])
    fate = draw.choice(["ends"] * 5 + ["cancelled", "cancelled", "crashes", "raises"])
    if fate == "crashes":
        ids.insert(draw.choice([0, len(ids)]), CRASHES)
    return ids, {**settings, **({"logits_processor": raises_at(len(ids))} if fate == "raises" else {})}, fate


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_each_request_that_ends_has_the_tokens_that_it_would_have_had_alone(engine, seed):
    draw, prompts, running, ended = random.Random(seed), [], [], []
    while len(prompts) < 50 or running:
        if len(prompts) < 50 and (not running or (len(running) < 8 and draw.random() < 0.3)):
            ids, settings, fate = random_request(draw, [each for each in prompts if CRASHES not in each])
            prompts.append(ids)
            running.append((engine.submit(ids, **USUAL, **settings), ids, settings, fate, []))
            continue
        stream, ids, settings, fate, tokens = request = draw.choice(running)
        if fate in ("crashes", "raises"):
            with pytest.raises(KeyError if fate == "raises" else hal.ExecutionError, match=r"own|crashed"):
                next(stream)
        elif fate == "cancelled" and draw.random() < 0.3:
            stream.cancel()
        if (token := next(stream, None)) is not None:
            tokens.append(token)
        else:
            running.remove(request), ended.append(request)
    assert {fate for *_, fate, _ in ended} == {"ends", "cancelled", "crashes", "raises"} and (3, 1) in Watched.runs
    for _, ids, settings, fate, tokens in ended:
        if fate in ("ends", "cancelled"):
            alone = answer(engine, ids, **settings)
            assert tokens == (alone if fate == "ends" else alone[: len(tokens)])


def test_settings_have_the_meaning_that_they_have_in_generate(engine, model):
    class StopsAtNine(transformers.StoppingCriteria):
        def __call__(self, input_ids, scores, **kwargs):
            return torch.tensor([input_ids.shape[1] == 9])

    ids, ends = text(6), list(range(3, 50))
    cases = [
        ({"repetition_penalty": 3.0}, "length"),
        ({"eos_token_id": ends, "min_new_tokens": 3}, "stop"),
        ({"no_repeat_ngram_size": 1, "bad_words_ids": [[token] for token in expected(model, ids)]}, "length"),
        ({"stopping_criteria": [StopsAtNine()]}, "stop"),
        ({"do_sample": True, "top_k": 1}, "length"),
        ({"max_new_tokens": None, "max_length": 8}, "length"),
        ({"max_new_tokens": 2.5}, "length"),
        ({"max_new_tokens": None, "stopping_criteria": [transformers.MaxLengthCriteria(3)]}, "length"),
        ({"prefill_chunk_size": 2}, "length"),
    ]
    streams = at_once(engine, [(ids, {"max_new_tokens": 6, **settings}) for settings, _ in cases])
    for stream, (settings, reason) in zip(streams, cases):
        assert (list(stream), stream.finish_reason) == (expected(model, ids, **settings), reason)


def test_each_request_has_its_own_seed(engine):
    def sampled(**seed):
        return answer(engine, text(4), do_sample=True, temperature=3.0, max_new_tokens=12, **seed)

    assert sampled(seed=1) == sampled(seed=1) != sampled(seed=-1)
    unseeded = [(torch.manual_seed(5), sampled(), sampled())[1:] for _ in range(2)]
    assert unseeded[0] == unseeded[1] and unseeded[0][0] != unseeded[0][1]


def test_a_step_has_the_rows_in_use_and_a_long_prompt_is_read_between_steps(engine):
    answer(engine, text(1))
    assert Watched.runs == [(1, 1)] * 6
    Watched.runs.clear()
    streams = at_once(engine, [(text(1, 1), {"max_new_tokens": 20}), (text(257, 2), {"max_new_tokens": 2})])
    assert [len(list(stream)) for stream in streams] == [20, 2]
    start = Watched.runs.index((1, 64))
    assert Watched.runs[start : start + 10] == [(1, 64), (1, 1)] * 3 + [(1, 64), (2, 1), (2, 1), (1, 1)]


def test_a_request_takes_the_slot_with_the_longest_prefix_and_does_not_read_that_again(engine, model):
    chats = [[1, *text(length, seed=length)] for length in (200, 90, 150)]
    answers = [answer(engine, ids) for ids in chats]
    for ids in (chats[0] + answers[0] + text(9), chats[2][:140] + text(9), chats[1] + text(9)):
        Watched.runs.clear()
        assert answer(engine, ids) == expected(model, ids) and Watched.runs.count((1, 64)) == 1


def test_the_end_of_a_prompt_that_nearly_fills_its_slot_is_one_chunk(engine, model):
    assert answer(engine, ids := text(290, seed=4)) == expected(model, ids)
    assert Watched.runs == [(1, 64)] * 5 + [(1, 1)] * 6


def test_a_prefix_is_read_again_once_the_weights_have_changed(engine, model):
    ids, original = text(80), copy.deepcopy(model.state_dict())
    before = answer(engine, ids)
    try:
        model.model.layers[0].self_attn.v_proj.weight.data.neg_()
        assert answer(engine, ids) == expected(model, ids) != before
    finally:
        model.load_state_dict(original)


def test_a_request_with_a_nan_fails_and_leaves_none_in_its_slot(engine, model):
    original = copy.deepcopy(model.state_dict())
    model.model.embed_tokens.weight.data[GIVES_NAN] = torch.nan
    try:
        bad = [[*text(30), GIVES_NAN], [*text(30, 1), GIVES_NAN, 3]]
        streams = at_once(engine, [(ids, {"max_new_tokens": 6}) for ids in (*bad, text(7))])
        for stream in streams[:2]:
            with pytest.raises(hal.InputError, match="NaN"):
                list(stream)
        later = at_once(engine, [(text(4, seed), {"max_new_tokens": 6}) for seed in (5, 6, 7)])
        assert [*map(list, [streams[2], *later])] == [
            expected(model, text(*each)) for each in [(7,), (4, 5), (4, 6), (4, 7)]
        ]
    finally:
        model.load_state_dict(original)


def test_a_full_queue_refuses_and_a_cancelled_or_dropped_request_makes_room(engine, model):
    Watched.may_run.clear()
    streams = [engine.submit(text(3), max_new_tokens=290, **USUAL) for _ in range(43)]
    with pytest.raises(hal.ExecutionError, match="40 requests are waiting") as refusal:
        engine.submit(text(3), max_new_tokens=1)
    streams[-1].cancel()
    del streams[-2]
    streams.insert(0, engine.submit(text(3), max_new_tokens=290, **USUAL))
    last = engine.submit(text(3), max_new_tokens=6, **USUAL)
    assert (refusal.value.code, list(streams[-1]), streams[-1].finish_reason) == ("queue-full", [], "cancelled")
    streams.clear()
    Watched.may_run.set()
    assert list(last) == expected(model, text(3)) and len(Watched.runs) < 20


def test_closing_ends_every_request_and_the_thread(fast, engine):
    Watched.may_run.clear()
    stream = engine.submit(text(3), max_new_tokens=290, **USUAL)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(engine.close)
        while not engine._worker._closed:
            pass
        Watched.may_run.set()
    for action in (lambda: list(stream), lambda: engine.submit(text(3), max_new_tokens=1)):
        with pytest.raises(hal.ExecutionError, match="the engine was closed"):
            action()
    assert len(list(hal.Engine(fast, slots=3, max_length=300).submit(text(3), max_new_tokens=4, **USUAL))) == 4
    gc.collect()
    assert "hal-engine" not in [thread.name for thread in threading.enumerate()]


BAD_REQUESTS = [
    ([], {}, "no tokens"),
    ("text", {}, "is not a prompt"),
    ([1.5], {}, "is not a prompt"),
    (torch.ones(2, 3).long(), {}, "is not a prompt"),
    ([3] * 300, {}, "has 300 tokens before its answer, and the engine takes 300"),
    ([3] * 200, {"max_new_tokens": 101}, "may come to 301 tokens"),
    ([3], {"generation_config": transformers.GenerationConfig(max_new_tokens=500)}, "may come to 501 tokens"),
    ([3], {"num_beams": 2}, "cannot honour num_beams=2"),
    ([3], {"streamer": print}, "takes no streamer"),
    ([3], {"temprature": 2.0}, "temprature"),
    ([3], {"do_sample": True, "temperature": 0.0}, "temperature"),
    ([3], {"max_new_tokens": 0}, "max_new_tokens"),
    ([3], {"seed": "one"}, "seed is 'one'"),
    ([3], {"presence_penalty": float("nan")}, "presence_penalty is nan"),
]


def test_a_bad_request_is_refused_at_once(engine):
    for ids, settings, message in BAD_REQUESTS:
        with pytest.raises(hal.InputError, match=message):
            engine.submit(ids, **settings)
    with pytest.raises(IndexRangeError, match="has the token 64, and the vocabulary has 64"):
        engine.submit([3, VOCABULARY])
    assert not Watched.runs


def test_an_engine_says_what_it_cannot_run(model):
    cases = [
        (model, {}, "takes a compiled model"),
        (hal.compile(torch.nn.ReLU(), backend="torch"), {}, "a ReLU does not generate"),
        (hal.compile(bart(), backend="torch"), {}, "decoder-only"),
        (hal.compile(model, backend="torch"), {"slots": 0}, "slots is 0"),
        (hal.compile(model, backend="torch"), {"max_length": 2**20}, "from 2 to 131072"),
    ]
    for given, settings, message in cases:
        with pytest.raises(hal.ConfigError, match=message):
            hal.Engine(given, **settings)


@pytest.mark.slow
def test_a_change_that_needs_another_cache_asks_for_a_new_engine():
    model = llama(num_hidden_layers=1)
    with hal.Engine(fast := hal.compile(model, backend="torch"), slots=1, max_length=50) as engine:
        model.resize_token_embeddings(80, mean_resizing=False)
        for _ in range(2):
            with pytest.raises(hal.ConfigError, match=r"vocabulary.* changed since the engine was made"):
                answer(engine, text(9))
    with hal.Engine(fast, slots=1, max_length=50) as engine:
        assert answer(engine, [*text(9), 79]) == expected(model, [*text(9), 79])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mhlo", "torch"])
def test_memory_is_level_over_2000_requests(model, backend):
    draw, sizes = random.Random(0), []
    with hal.Engine(fast := hal.compile(model, backend=backend), slots=4, max_length=128) as engine:
        compiled = fast.report.compilations
        for wave in range(100):
            prompts = [text(draw.randrange(1, 100), draw.randrange(50)) for _ in range(20)]
            streams = [engine.submit(ids, max_new_tokens=4, do_sample=len(ids) % 2 > 0) for ids in prompts]
            streams.pop(0).cancel()
            assert [len(list(stream)) for stream in streams] == [4] * 19
            if wave in (24, 99):
                gc.collect()
                sizes.append((len(gc.get_objects()), psutil.Process().memory_info().rss))
        assert answer(engine, prompts[0]) == expected(model, prompts[0]) and fast.report.compilations == compiled
    assert sizes[1][0] - sizes[0][0] < 1500 and sizes[1][1] - sizes[0][1] < 2**24


@pytest.mark.slow
def test_an_artifact_serves_with_no_compiler_once_an_engine_has_run(model, tmp_path):
    hal.Engine(fast := hal.compile(model), slots=2, max_length=128).close()
    fast.save(tmp_path / "chat.hal")
    loaded = hal.load(tmp_path / "chat.hal")
    for slots, compiled in ((2, 0), (3, 4)):
        with hal.Engine(loaded, slots=slots, max_length=128) as engine:
            assert answer(engine, text(70)) == expected(model, text(70)) and loaded.report.compilations == compiled
