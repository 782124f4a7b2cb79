"""Small models, with random weights, whose routing or checks depend on values."""

import pytest
import torch
import transformers

import hal
from hal.conformance.case import expect

pytestmark = pytest.mark.slow

TEXT = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "use_cache": False}


def tokens(marked=(), mark=None):
    ids = torch.randint(3, 90, (2, 9))
    return ids.index_fill(1, torch.tensor(marked), mark) if marked else ids


def mixtral():
    config = transformers.MixtralConfig(**TEXT, num_hidden_layers=2, num_key_value_heads=2, num_local_experts=4)
    return transformers.MixtralForCausalLM(config), [(tokens(),), (torch.full((2, 9), 5),)]


def llava():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 16, "patch_size": 8}
    vision = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    text = transformers.LlamaConfig(**TEXT, num_hidden_layers=1)
    model = transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=98)
    )
    return model, [(tokens(places, 98), torch.randn(2, 3, 16, 16)) for places in ([1, 2, 3, 4], [4, 5, 6, 8], [1])]


def bart():
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    model = transformers.BartForSequenceClassification(transformers.BartConfig(vocab_size=99, d_model=16, **sizes))
    return model, [(tokens(ends, model.config.eos_token_id),) for ends in ([8], [2, 3, 6], [])]


@pytest.mark.parametrize("make", [mixtral, llava, bart])
def test_it_compiles_whole_and_refuses_what_eager_refuses(make, tmp_path):
    model, (example, other, *refused) = make()
    compiled = hal.compile(model.eval(), inputs=example)
    assert (compiled.report.verified, compiled.report.route) == (True, "stablehlo-xla")
    compiled.save(tmp_path / "model.hal")
    loaded = hal.load(tmp_path / "model.hal")
    with torch.no_grad():
        expect(loaded(*other)["logits"], model(*other).logits)
    for inputs in refused:
        with pytest.raises((ValueError, RuntimeError)):
            model(*inputs)
        with pytest.raises(hal.InputError):
            compiled(*inputs)
