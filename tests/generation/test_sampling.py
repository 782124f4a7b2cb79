"""Picking a token, against transformers' processors and `torch.multinomial`."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hal.integrations.transformers.rules import rows_for
from hal.jobs.generate.picker import Row
from hal.jobs.generate.sampling import Sampling, pick, settings_matrix

SIZE = 200


def penalties(rows):
    history, bias = torch.zeros(len(rows), SIZE, dtype=torch.int32), torch.zeros(len(rows), SIZE)
    for row, *own in zip(rows, history, bias):
        row.fill(*own)
    return history, bias


@given(
    st.integers(0, 10**6),
    st.sampled_from([1, 3]),
    st.booleans(),
    st.floats(0.2, 3),
    st.sampled_from([1, 5, 50, 1000]),
    st.sampled_from([0.0, 0.3, 0.9, 1.0]),
    st.sampled_from([0.0, 0.1, 1.0]),
    st.floats(0.5, 2),
)
def test_it_draws_the_tokens_of_transformers(seed, batch, has_ties, temperature, top_k, top_p, min_p, penalty):
    torch.manual_seed(seed)
    ids, logits = torch.randint(SIZE, (batch, 30)), torch.randn(batch, SIZE) * 2
    logits = logits.round() if has_ties else logits
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.MinLengthLogitsProcessor(31, [3, 4]),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k),
            *[transformers.TopPLogitsWarper(min(top_p + 1e-4, 1.0))]
            * (top_p < 1),  # No sum of equal shares is exactly that.
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    rows, on_host = rows_for(processors, ids, do_sample=True)
    matrix = settings_matrix([row.sampling for row in rows], SIZE)
    # A batch is picked as on a GPU, where PyTorch's sort is stable.
    with mock.patch.object(torch, "sort", functools.partial(torch.sort, stable=batch > 1)):
        probabilities = processors(ids, logits).softmax(1)
    for draw in range(8):
        torch.manual_seed(draw)
        expected = torch.multinomial(probabilities, 1)
        torch.manual_seed(draw)
        assert torch.equal(pick(logits, matrix, torch.empty(batch, SIZE).exponential_(), *penalties(rows))[0], expected)
    assert not on_host


@pytest.mark.parametrize("batch", [1, 500])
def test_a_uniform_number_draws_each_token_as_often_as_it_should(batch):
    logits, sampling = torch.randn(1, SIZE) * 2, Sampling(True, top_k=20, top_p=0.9)
    warpers = transformers.LogitsProcessorList([transformers.TopKLogitsWarper(20), transformers.TopPLogitsWarper(0.9)])
    numbers, matrix = torch.arange(500)[:, None] / 500, settings_matrix([sampling] * batch, SIZE)
    tokens = torch.cat([pick(logits.expand(batch, -1), matrix, part, None, None)[0] for part in numbers.split(batch)])
    shares, expected = tokens[:, 0].bincount(minlength=SIZE) / 500, warpers(None, logits).softmax(1)[0]
    assert (shares - expected).abs().max() <= 0.0021 and not shares[expected == 0].any()


def test_the_penalties_that_a_pick_leaves_are_those_of_its_tokens():
    sampling = Sampling(repetition_penalty=1.1, presence_penalty=0.5, frequency_penalty=0.25)
    row, logits = Row(sampling, [1, 2], 2), torch.zeros(1, SIZE)
    logits[0, :3] = torch.tensor([3.0, 2.9, 2.0])
    state = penalties([row])
    for _ in range(9):
        _, token, *state = pick(logits, settings_matrix([sampling], SIZE), None, *state)
        row.ids.append(int(token))
    assert row.ids[2:6] == [0, 1, 0, 1] and 2 in row.ids[2:]
    torch.testing.assert_close(state, list(penalties([row])))


def test_processors_that_hal_lacks_or_that_come_in_another_order_stay_on_the_host():
    warmer, top = transformers.TemperatureLogitsWarper(2.0), transformers.TopPLogitsWarper(0.5)
    ngrams, ids = transformers.NoRepeatNGramLogitsProcessor(2), torch.ones(1, 3).long()
    for processors, on_host in (([ngrams, warmer], [ngrams]), ([top, warmer], [top])):
        (row,), left = rows_for(processors, ids, do_sample=True)
        assert (left, replace(row.sampling, temperature=1.0)) == (on_host, Sampling(True))
