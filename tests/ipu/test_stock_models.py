"""Models as transformers and torch ship them."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from hal.conformance.case import Function
from support.ipu import check_for_ipu, on_ipu, tokens

pytestmark = pytest.mark.filterwarnings("ignore::hal.HalWarning")

SIZES = {"vocab_size": 12, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 8}
SIZES.update(initializer_range=0.5, init_std=0.2, pad_token_id=0, bos_token_id=1, eos_token_id=2)
OWN_SIZES = {
    "T5": {"d_kv": 4, "d_ff": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0},
    "Ba": {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
}


def small(architecture, **sizes):
    kind = getattr(transformers, architecture)
    return kind(kind.config_class(**{**SIZES, **sizes}, **OWN_SIZES.get(architecture[:2], {}))).eval()


def padded(rows):
    return {"input_ids": tokens(rows).clamp(min=3), "attention_mask": torch.ones(rows, 5).long().triu()}


@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize(
    "architecture", ["BertForMaskedLM", "GPT2LMHeadModel", "T5ForConditionalGeneration", "BartModel"]
)
def test_they_pass_as_they_are(poptorch, architecture, precision):
    model, inputs = small(architecture), padded(4)
    inputs.update({"decoder_input_ids": tokens(4)} if model.config.is_encoder_decoder else {})
    options = {"layers_per_ipu": [-1, -1], "device_iterations": 2, "embedding_serialization_factor": 2}
    before = model.config.to_dict()
    compiled = on_ipu(model, inputs, options, precision=precision)
    assert compiled.report.verified
    assert {warning.code for warning in compiled.report.warnings} <= {"rewritten"}
    assert (compiled(**inputs)[0].dtype, model.config.to_dict()) == (torch.float32, before)


@pytest.mark.parametrize("mask", [None, "causal", "bool", "float"])
def test_fused_attention_is_spelt_out_and_said_to_be(poptorch, mask):
    seen = torch.ones(5, 5).bool().tril()
    masks = {"bool": seen, "float": torch.randn(5, 5).masked_fill(~seen, -torch.inf)}
    model = Function(
        lambda x: F.scaled_dot_product_attention(x, x * 2, x + 1, masks.get(mask), is_causal=mask == "causal")
    )
    report = on_ipu(model, "float32[2,3,5,4]").report
    assert report.verified
    assert ["eager attention" in warning.message for warning in report.warnings] == [True]


def test_so_is_that_inside_torchs_own_layers(poptorch):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    inputs = {"src": torch.randn(2, 5, 8), "src_key_padding_mask": torch.ones(2, 5).bool().triu(3)}
    assert on_ipu(layer, inputs, precision="float16").report.verified


class Attending(nn.Linear):
    def __init__(self, ends):
        super().__init__(4, 4)
        self.ends = ends

    def forward(self, x, mask):
        return self.ends(super().forward(x) - 30 + (1 - mask) * torch.finfo(x.dtype).min)


def test_masks_are_finite_in_float16(device):
    """Past the type's lowest value, the row that is all masked would be NaN."""
    model, mask = Attending(lambda scores: scores.softmax(-1)).eval(), torch.ones(3, 4).triu(2)
    compiled = on_ipu(model, (x := torch.randn(3, 4), mask), device=device, precision="float16", verify=False)
    assert "finite" in compiled.report.warnings[0].message
    torch.testing.assert_close(compiled(x, mask), model(x, mask), rtol=0, atol=0.01)


@pytest.mark.parametrize("add", [torch.add, lambda scores, mask: mask + scores, torch.Tensor.add_])
def test_a_stored_infinite_mask_adds_to_a_finite_one(device, add):
    class Causal(nn.Linear):
        def forward(self, x, mask):
            scores = super().forward(x) + self.later
            return add(scores, (1 - mask) * torch.finfo(x.dtype).min).softmax(-1)

    model, inputs = Causal(4, 4).eval(), (torch.randn(4, 4), torch.tensor([[1.0, 1, 0, 0]] * 4))
    model.register_buffer("later", torch.full((4, 4), -torch.inf).triu(1))
    compiled = on_ipu(model, inputs, device=device, precision="float16", verify=False)
    torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=0, atol=0.01)


@pytest.mark.parametrize(
    "ends",
    [
        lambda scores: (scores.softmax(-1), scores + 30),
        lambda scores: (scores / 5000).softmax(-1),
        lambda scores: (each := scores.masked_fill(scores < 0, -torch.inf).softmax(-1)).masked_fill(each.isnan(), 0),
    ],
    ids=["returned", "scaled", "NaN"],
)
def test_a_low_number_that_would_show_in_the_results_stays(ends):
    model = Attending(ends).eval()
    assert check_for_ipu(model, (torch.randn(3, 4), torch.ones(3, 4)), precision="float16").warnings == []


def generates_alike(compiled, model, **arguments):
    arguments = {"max_new_tokens": 4, "min_new_tokens": 4, **arguments}
    return torch.equal(compiled.generate(**arguments), model.generate(**arguments))


def test_generation_is_one_program_whose_cache_stays_on_the_ipus(machine):
    model = small("GPT2LMHeadModel")
    options = {"layers_per_ipu": [1, 1], "device_iterations": 4, "replication_factor": 2}
    compiled = on_ipu(model, None, options, cache_length=12)
    assert generates_alike(compiled, model, **padded(2))
    machine.transfers.clear()
    assert generates_alike(compiled, model, **padded(2))
    steps, inputs = 5 + 3, 2 * (1 + 1 + 12) + 2
    assert machine.transfers == {"buffers to device": 1, "run": steps, "input elements": steps * inputs}
    assert generates_alike(compiled, model, **{name: each[:1] for name, each in padded(2).items()}, num_beams=2)
    assert (compiled.report.compilations, compiled.report.verified) == (1, True)
    assert any("generation takes one token at a time" in each.message for each in compiled.report.warnings)


def test_a_generation_goes_on_past_its_cache_and_after_losing_its_ipus(poptorch, monkeypatch):
    class Interrupting(transformers.LogitsProcessor):
        def __call__(self, ids, scores):
            other(torch.ones(1, 4))
            return scores

    monkeypatch.setenv("FAKE_IPUS", "1")
    model, other = small("GPT2LMHeadModel", num_hidden_layers=6), on_ipu(nn.Linear(4, 4).eval())
    compiled = on_ipu(model, cache_length=6)
    assert generates_alike(
        compiled, model, **padded(2), logits_processor=transformers.LogitsProcessorList([Interrupting()])
    )
    assert compiled.report.compilations == 2


def test_a_prompt_may_begin_with_padding(poptorch):
    model, prompt = (
        small("LlamaForCausalLM", num_hidden_layers=1),
        {name: each.flip(0) for name, each in padded(2).items()},
    )
    assert generates_alike(on_ipu(model, cache_length=8), model, **prompt)


def test_an_encoder_decoder_generates(device):
    model = small("BartForConditionalGeneration")
    assert generates_alike(on_ipu(model, device=device, cache_length=8), model, **padded(2))


def test_train_evaluate_checkpoint_resume_and_generate(poptorch, tmp_path):
    def start():
        torch.manual_seed(0)
        model = small("GPT2LMHeadModel")
        options = {"layers_per_ipu": [1, 1], "gradient_accumulation_steps": 5}
        step = on_ipu(model, None, options, training=True, optimizer={"name": "AdamW", "lr": 0.02}, cache_length=12)
        return model, step

    batch = padded(5)
    batch["labels"] = batch["input_ids"]
    (model, step), (resumed_model, resumed) = start(), start()
    before = step.eval()(**batch).loss
    for dropping in (each for each in (*model.modules(), *resumed_model.modules()) if isinstance(each, nn.Dropout)):
        dropping.p = 0.0
    for _ in range(3):
        step.train()(**batch)
    torch.save({"model": step.state_dict(), "optimizer": step.optimizer.state_dict()}, tmp_path / "saved.pt")
    saved = torch.load(tmp_path / "saved.pt")
    resumed.load_state_dict(saved["model"])
    resumed.optimizer.load_state_dict(saved["optimizer"])
    for _ in range(2):
        torch.testing.assert_close(resumed.train()(**batch).loss, step(**batch).loss)
    torch.testing.assert_close(resumed_model.state_dict(), model.state_dict())
    assert resumed.eval()(**batch).loss < before
    assert generates_alike(resumed, resumed_model, **padded(2))
