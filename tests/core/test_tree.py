import collections
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hal
from hal.frontend.tree import Builder, Flattener

Point = collections.namedtuple("Point", "x y")

LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(max_size=3),
    st.builds(torch.ones, st.just(1)),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner),
        st.builds(Point, inner, inner),
        st.builds(collections.deque, st.lists(inner, max_size=2), st.just(5)),
        st.dictionaries(st.text(max_size=2), inner, max_size=3),
        st.dictionaries(st.integers(), inner, max_size=2).map(lambda d: collections.defaultdict(list, d)),
        st.dictionaries(st.integers(), inner, max_size=2).map(collections.UserDict),
        st.builds(types.SimpleNamespace, field=inner),
    ),
    max_leaves=8,
)


def rebuilt(value):
    flattener = Flattener()
    return Builder(flattener.tensors if (node := flattener.visit(value)) else ()).build(node)


@given(TREES)
def test_rebuilding_gives_the_same_value_and_signature(value):
    copy = rebuilt(value)
    assert repr(copy) == repr(value)
    assert {Flattener().visit(copy)} == {Flattener().visit(value)}


def test_equal_numbers_of_other_kinds_differ():
    assert len({Flattener().visit(number) for number in (0, 0.0, -0.0, False)}) == 4


def test_shared_and_cyclic_containers_keep_their_identity():
    shared = [torch.ones(1)]
    shared.append(shared)
    first, second = rebuilt((shared, shared))
    assert first is second is first[1] is not shared


def test_torchs_own_tuples():
    result = torch.ones(2, 2).max(0)
    assert rebuilt((result, result.values.shape))[0].indices is result.indices


def test_nesting_limit():
    value = []
    for _ in range(100):
        value = [value]
    with pytest.raises(hal.InputError, match="limit of 64"):
        Flattener().visit(value)
