"""layers_per_ipu resolves as in optimum-graphcore; the cases are those of its tests, and its edges."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hal
from hal_ipu import IncompatibleIPUConfigError, IpuOptions
from hal_ipu.config.settings import settings_for
from hal_ipu.planning import counts
from support.ipu import chain, plan_for


def options(layers_per_ipu=None, ipus=None, **more):
    return {
        key: value for key, value in dict(layers_per_ipu=layers_per_ipu, ipus_per_replica=ipus, **more).items() if value
    }


def compile(layers, **given):
    return hal.compile(chain(layers), backend="ipu", device="emulator", options=given)


@pytest.mark.parametrize(
    ("given", "ipus", "layers", "expected"),
    [
        ([1, 2], None, 3, [1, 2]),
        (None, None, 9, [9]),
        (None, 2, 6, [3, 3]),
        (None, 2, 7, [3, 4]),
        ([-1], 4, 8, [2, 2, 2, 2]),
        ([2, -1], None, 6, [2, 4]),
        ([-1, 2], None, 6, [4, 2]),
        ([-1, 2, -1, 2], None, 7, [1, 2, 2, 2]),
        ([-1], 4, 3, [0, 0, 0, 3]),
        ([-1], 4, 6, [1, 1, 1, 3]),
        ([-1], 4, 11, [2, 2, 2, 5]),
    ],
)
def test_resolves(given, ipus, layers, expected):
    plan = plan_for(chain(layers), **options(given, ipus))
    assert (plan.counts, plan.findings) == (expected, [])
    assert [unit.ipu for unit in plan.units] == [ipu for ipu, count in enumerate(expected) for _ in range(count)]


@pytest.mark.parametrize(
    ("given", "layers", "said"),
    [
        (options([1, 2]), 2, r"places 3 layers, but the model has 2(?s:.*)\[1, 1\]"),
        (options([1, 2]), 4, r"places 3 layers, but the model has 4(?s:.*)\[2, 2\]"),
        (options([0, 1, 1]), 4, r"use layers_per_ipu=\[0, 2, 2\]"),
        (options([8, -1]), 6, "at least 8 layers"),
        (options([1, -1], 4), 3, "2 entries, but a replica has 4"),
        (options(None, 4, matmul_proportion=[0.2] * 5), 4, "matmul_proportion.* 5 entries"),
        (options([1] * 5, 4), 5, "5 entries"),
        (options([1, 1], serialized_embedding_splits_per_ipu=[1]), 2, "1 entries"),
    ],
)
def test_refuses(given, layers, said):
    with pytest.raises(IncompatibleIPUConfigError, match=said):
        compile(layers, **given)


def test_list_that_upstream_ignores_gets_a_warning():
    with pytest.warns(hal.HalWarning, match="places 5 layers, but the model has 12"):
        compile(12, layers_per_ipu=[5])
    assert plan_for(chain(12), layers_per_ipu=[5]).counts == [12]


@pytest.mark.parametrize("splits", [[0, 2, 2, -1], [0, 0], [0, 3, 0, 2]])
@pytest.mark.parametrize("layer", ["embedding", "projection"])
def test_bad_splits(layer, splits):
    with pytest.raises(ValueError, match=r"splits_per_ipu.* is invalid"):
        compile(4, **{f"serialized_{layer}_splits_per_ipu": splits})


def test_inference_twins():
    def inference(**given):
        return settings_for(IpuOptions(**given), training=False)

    assert inference(ipus_per_replica=10).ipus == 10
    assert inference(ipus_per_replica=10, inference_layers_per_ipu=[1, 2, 3]).ipus == 3
    four = {"layers_per_ipu": [1, 2, 3, 4], "matmul_proportion": [0.1, 0.2, 0.3, 0.4]}
    assert inference(**four).matmul_proportion == four["matmul_proportion"]
    assert inference(**four, inference_layers_per_ipu=[3, 7]).matmul_proportion == 0.2


def halves(given, encoder, decoder, **more):
    parts = [("encoder", encoder, decoder), ("decoder", decoder, encoder)]
    return [
        plan_for(chain(own), layers_per_ipu=given, part=part, other_part_layers=other, **more)
        for part, own, other in parts
    ]


@pytest.mark.parametrize(
    ("given", "encoder", "decoder", "expected"),
    [
        ([1, 2], 1, 2, [[1], [2]]),
        ([-1, -1], 2, 3, [[2], [3]]),
        ([1, 2, 3, 0, 5, 6, 7, 8], 6, 26, [[1, 2, 3, 0], [5, 6, 7, 8]]),
        ([0, 6, 0, 6], 6, 6, [[0, 6], [0, 6]]),
        ([3, 0, 3, 0, 0, 7], 6, 7, [[3, 0, 3, 0], [0, 7]]),
        ([6, 2, 2, 2], 6, 6, [[6], [2, 2, 2]]),
    ],
)
def test_split_into_encoder_and_decoder(given, encoder, decoder, expected):
    assert [plan.counts for plan in halves(given, encoder, decoder)] == expected


def test_split_cuts_matmul_proportion():
    plans = halves([2, 2, 2, 2], 4, 4, matmul_proportion=[0.1, 0.2, 0.3, 0.4])
    assert [plan.settings.matmul_proportion for plan in plans] == [[0.1, 0.2], [0.3, 0.4]]


@pytest.mark.parametrize(
    ("given", "encoder", "decoder"),
    [
        (options([1, 2]), 2, 2),
        (options([4, 3]), 3, 4),
        (options([4]), 2, 2),
        (options([2, 2, 2, 6]), 6, 6),
        (options([0, 2, 2, 0], serialized_embedding_splits_per_ipu=[0, 2, 2, 0]), 2, 2),
        (options([0, 2, 2, 0], serialized_projection_splits_per_ipu=[0, 2, 2, 0]), 2, 2),
    ],
)
def test_impossible_split(given, encoder, decoder):
    with pytest.raises(IncompatibleIPUConfigError):
        compile(encoder, part="encoder", other_part_layers=decoder, **given)


@given(st.lists(st.integers(-1, 6), min_size=2, max_size=6), st.integers(0, 30))
def test_a_list_resolves_exactly_or_the_suggested_one_does(given, layers):
    resolved = counts.expand(given, len(given), layers)
    if resolved is None:
        resolved = counts.expand(counts.nearest_fit(given, layers), len(given), layers)
    else:
        assert all(want in (-1, got) for want, got in zip(given, resolved))
    assert (sum(resolved), min(resolved) >= 0) == (layers, True)


@given(st.lists(st.integers(1, 20), max_size=6), st.lists(st.integers(0, 30), min_size=1, max_size=3))
def test_balance_is_optimal(sizes, fixed):
    def fullest(split):
        ends = itertools.accumulate(split)
        return max(held + sum(sizes[end - count : end]) for held, end, count in zip(fixed, ends, split))

    splits = [split for split in itertools.product(range(7), repeat=len(fixed)) if sum(split) == len(sizes)]
    assert fullest(counts.balance(sizes, fixed)) == min(map(fullest, splits))
