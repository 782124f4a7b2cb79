"""A tiny model of every causal-LM architecture in transformers, on the default backend."""

import re
from pathlib import Path

import pytest
import torch

import hal
from support.architectures import KINDS, tiny
from support.generation import prompt

NOT_IN_EAGER = {
    "blt": "its generate() fails on its own config",
    "gemma3n": "it needs timm; gemma3n_text is its decoder",
    "gemma4_assistant": "it drafts from another model's cache",
    "gemma4_unified_assistant": "it drafts from another model's cache",
    "musicgen": "it generates audio codes, and takes a decoder's config",
    "musicgen_melody": "it generates audio codes, and takes a decoder's config",
}
_PAGE = (Path(__file__).parents[2] / "docs" / "generation.md").read_text()
_TABLE = _PAGE.partition("| Refused |")[2].partition("\n\n")[0]
REFUSED = {kind for row in _TABLE.splitlines()[2:] for kind in re.findall(r"`([\w-]+)`", row.split("|")[1])}


def test_the_docs_refuse_at_most_a_tenth_of_what_eager_runs():
    runs = set(KINDS) - NOT_IN_EAGER.keys()
    assert runs > REFUSED and 0 < len(REFUSED) <= len(runs) / 10


@pytest.mark.slow
@pytest.mark.architectures
@pytest.mark.filterwarnings("error::hal.HalWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_eager_s_tokens_or_is_listed_as_refused(kind):
    """The prompts differ in length, and the longer is past one chunk and past any sliding window."""
    arguments = {**prompt(70, 13), "max_new_tokens": 6}
    if kind in NOT_IN_EAGER:
        with pytest.raises(Exception, match=r"."):
            tiny(kind).generate(**arguments)
        return
    model = tiny(kind)
    expected, fast = model.generate(**arguments), hal.compile(model, cache_length=128, route="stablehlo-xla")
    if kind in REFUSED:
        with pytest.raises(hal.CompileError):
            fast.generate(**arguments)
    else:
        assert torch.equal(fast.generate(**arguments), expected) and fast.report.verified
