import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import hal
from support.models import Function

BUCKETS = {"dims": {"ids": 1, "mask": 1}, "sizes": [4, 8]}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)
        self.eval()

    def forward(self, ids, mask):
        vectors = self.table(ids)
        return {"each": vectors, "mean": (vectors * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)}


def text(length):
    return torch.arange(length).view(1, -1), torch.ones(1, length)


@given(lengths=st.lists(st.integers(1, 8), min_size=1, max_size=4))
def test_results_are_cut_to_size_and_only_buckets_compile(lengths):
    model = Tagger()
    fast = hal.compile(model, backend="torch", buckets=BUCKETS)
    for length in lengths:
        assert_close(fast(*text(length)), model(*text(length)))
    assert fast.report.compilations == len({length > 4 for length in lengths})


def test_a_length_past_the_largest_is_refused():
    with pytest.raises(hal.InputError, match="largest bucket is 8"):
        hal.compile(Tagger(), backend="torch", buckets=BUCKETS)(*text(9))


def test_padding_that_changes_the_answer_is_refused_by_compile_and_check():
    config = {"backend": "torch", "inputs": text(3), "buckets": {**BUCKETS, "pad": {"mask": 1}}}
    with pytest.raises(hal.VerificationError, match="padding changes"):
        hal.compile(Tagger(), config)
    assert [problem.code for problem in hal.check(Tagger(), config).problems] == ["padding"]


def test_a_result_that_does_not_follow_the_length_is_refused():
    with pytest.raises(hal.IncompatibleConfigError, match="one for one"):
        buckets = {"dims": {"args[0]": 0}, "sizes": [8]}
        hal.compile(Function(lambda x: x.repeat(2)), backend="torch", buckets=buckets, inputs=torch.ones(5))


def test_a_misspelt_argument_gets_a_suggestion():
    with pytest.raises(hal.IncompatibleConfigError, match="did you mean 'mask'"):
        hal.compile(Tagger(), backend="torch", buckets={"dims": {"masks": 1}, "sizes": [4]})
