"""What differs among the releases of transformers. CI runs this on the oldest and the newest."""

import pytest
import torch
import transformers

import hal
from hal.integrations.transformers.caches import cache_name
from hal.integrations.transformers.loading import load_pretrained
from support.generation import causal, llama, prompt


def test_a_checkpoint_loads_in_the_dtype_that_is_asked_for(tmp_path):
    llama(num_hidden_layers=1).bfloat16().save_pretrained(tmp_path, safe_serialization=True)
    assert load_pretrained(str(tmp_path), False, torch.float64).dtype == torch.float64


@pytest.mark.slow
def test_a_model_that_returned_tuples_until_4_55_generates():
    model = causal("gpt2", num_hidden_layers=1)
    tokens = [each.generate(**prompt(5), max_new_tokens=4) for each in (hal.compile(model, backend="torch"), model)]
    assert torch.equal(*tokens)


def test_a_chat_goes_on_from_a_cache_that_is_passed():
    if not hasattr(transformers, "DynamicCache"):
        pytest.skip("this release has only tuples, which generate() cannot fill")
    model, found = llama(num_hidden_layers=1), []
    for each in (hal.compile(model, backend="torch"), model):
        cache, tokens = transformers.DynamicCache(), prompt(9)["input_ids"]
        for _ in range(3):
            tokens = each.generate(
                torch.cat([tokens, tokens[:, :3]], 1), max_new_tokens=3, **{cache_name(model): cache}
            )
        found.append((tokens.tolist(), cache.get_seq_length()))
    assert found[0] == found[1]
