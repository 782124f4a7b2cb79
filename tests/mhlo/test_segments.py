"""A repeated layer is compiled once, and the cuts between layers do not show."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hal
from hal_mhlo import compiling
from hal_mhlo.lowering.control import result
from hal_mhlo.mlir import importing, segmenting
from support.generation import assert_generates_alike, llama, prompt
from support.models import Parts

DEPTH = 20


@pytest.fixture
def light_layers_too(monkeypatch):
    monkeypatch.setattr(segmenting, "SEGMENT_BYTES", 1)
    monkeypatch.setattr(segmenting, "SELDOM_SEGMENT_BYTES", 1)


def code_of(fast):
    return fast._own.variants.latest().executable._code


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("seen", torch.zeros(3, 4))

    def forward(self, x, rows):
        self.seen[rows] += x[:2]
        return x + self.linear(self.seen + x).tanh().cumprod(0)


def deep(odd_one=None):
    def forward(self, x, rows):
        first, states = x, []
        for number, layer in enumerate(self.layers):
            x = layer(x, rows) * (0.5 if number == odd_one else 0.25)
            states.append(x)
        return x + states[1], states[4].T, states[5], states[5] * 1, first * 1, torch.ones(2)

    return Parts(forward, layers=nn.ModuleList(Layer() for _ in range(DEPTH)))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["stablehlo-xla", "linalg-iree"])
def test_segments_keep_state_results_and_checks(route, light_layers_too, tmp_path):
    model, rows = deep(odd_one=8), torch.tensor([2, 0])
    eager, fast = copy.deepcopy(model), hal.compile(model, route=route, cache=False)
    with torch.no_grad():
        for x in torch.randn(3, 3, 4):
            assert_close(fast(x, rows), eager(x, rows))
        assert len(code_of(fast).parts) < DEPTH / 2 < len(code_of(fast).schedule.calls)
        fast.save(tmp_path / "deep.hal")
        loaded = hal.load(tmp_path / "deep.hal")
        assert_close(loaded(x, rows), eager(x, rows))
    assert loaded.report.compilations == 0
    with pytest.raises(hal.InputError, match="index"):
        loaded(x, torch.tensor([3, 0]))


def test_light_layers_stay_in_one_program():
    model = Parts(lambda self, x: self.layers(x), layers=nn.Sequential(*(nn.Linear(4, 4) for _ in range(DEPTH))))
    assert not code_of(hal.compile(model, inputs=torch.randn(3, 4))).schedule.calls


@pytest.mark.slow
def test_a_prompt_is_read_in_segments_and_the_step_stays_whole(monkeypatch):
    monkeypatch.setattr(segmenting, "SELDOM_SEGMENT_BYTES", 1)
    cut, start = {}, compiling._start

    def record(request, interface, code):
        cut[request.inputs[0].shape[1]] = bool(code.schedule.calls)
        return start(request, interface, code)

    monkeypatch.setattr(compiling, "_start", record)
    hal.compile(llama(num_hidden_layers=DEPTH), cache=False).generate(**prompt(5), max_new_tokens=2)
    assert cut == {1: False, 64: True}


@pytest.mark.slow
def test_a_deep_decoder_updates_its_cache_in_place_in_each_segment(light_layers_too):
    model = llama(num_hidden_layers=DEPTH)
    fast = hal.compile(model, cache=False)
    assert_generates_alike(fast, model, **prompt(70, 9), max_new_tokens=4, num_beams=2)
    runtime = fast._own.variants.latest().executable._runtime
    texts = [program.executable.hlo_modules()[0].to_string() for program in runtime.programs]
    assert len(texts) <= 4
    in_place = sum(texts[code].count("-alias)") for code, _ in code_of(fast).schedule.calls)
    assert in_place == 2 * DEPTH + len(("input_ids", "position_ids", "mask", "start"))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["stablehlo-xla", "stablehlo-iree"])
@pytest.mark.parametrize("seed", range(2))
def test_any_cuts_give_the_same_results(route, seed, monkeypatch):
    def anywhere(flow, least_bytes):
        order = flow._order()
        cuts = sorted(random.Random(seed).sample([i for i, n in enumerate(order) if i and n.target is not result], 5))
        return [order[start:end] for start, end in zip([0, *cuts], [*cuts, None])]

    def forward(self, x, rows):
        y = self.rnn(self.layer(x, rows))[0]
        y = torch.cond(y.sum() > 0, lambda y: y.exp(), lambda y: y + x, (y,))
        return y, y.sort(1).values.T, x.to(torch.uint8), self.layer(y, rows)

    monkeypatch.setattr(segmenting._Flow, "parts", anywhere)
    monkeypatch.setattr(importing, "_LARGEST_SHARE", 2)
    model, inputs = Parts(forward, layer=Layer(), rnn=nn.GRU(4, 4)), (torch.rand(3, 4), torch.tensor([2, 0]))
    eager, fast = copy.deepcopy(model), hal.compile(model, route=route, cache=False)
    with torch.no_grad():
        for _ in range(2):
            assert_close(fast(*inputs), eager(*inputs))
    assert len(code_of(fast).schedule.calls) == 6
