import pytest
import torch
from torch import nn

from hal.conformance.case import Function
from support.commands import run_hal
from support.ipu import Block, LanguageModel, chain, plan_for, tokens, weightless
from support.ipu import check_for_ipu as check

SIX = {"num_hidden_layers": 6}
T5 = {"num_layers": 3, "num_decoder_layers": 3}
BART = {"encoder_layers": 3, "decoder_layers": 3}
# Under [0, 3, 3, 0], so that the final layer's IPU, 2, is not the last.
PLACES = [
    ("BertForMaskedLM", SIX, {"bert.embeddings": 0, "bert.encoder.layer.2": 1, "bert.encoder.layer.3": 2, "cls": 0}),
    ("BertForPreTraining", SIX, {"bert.pooler": 0, "cls": 0}),
    ("BertModel", SIX, {"pooler": 0}),
    ("BertForSequenceClassification", SIX, {"bert.pooler": 2, "classifier": 3}),
    ("BertForQuestionAnswering", SIX, {"qa_outputs": 3}),
    ("RobertaForMaskedLM", SIX, {"roberta.embeddings": 0, "roberta.encoder.layer.0": 1, "lm_head": 0}),
    ("RobertaForSequenceClassification", SIX, {"classifier": 3}),
    ("DistilBertForMaskedLM", {}, {"vocab_transform": 0, "vocab_layer_norm": 0, "vocab_projector": 0}),
    ("DistilBertForSequenceClassification", {}, {"distilbert.embeddings": 0, "pre_classifier": 3, "classifier": 3}),
    ("GPT2LMHeadModel", SIX, {"transformer.wte": 0, "transformer.wpe": 0, "transformer.ln_f": 2, "lm_head": 0}),
    ("GPT2ForSequenceClassification", SIX, {"transformer.h.5": 2, "score": 3}),
    ("ViTForImageClassification", SIX, {"vit.embeddings": 0, "vit.layernorm": 3, "classifier": 3}),
    (
        "T5ForConditionalGeneration",
        T5,
        {"shared": 0, "encoder.final_layer_norm": 1, "decoder.block.0": 2, "decoder.final_layer_norm": 2, "lm_head": 0},
    ),
    (
        "BartForConditionalGeneration",
        BART,
        {"model.shared": 0, "model.decoder.embed_positions": 0, "model.decoder.layernorm_embedding": 0, "lm_head": 0},
    ),
    ("BartForSequenceClassification", BART, {"model.decoder.layers.0": 2, "classification_head": 2}),
    ("RobertaForMultipleChoice", SIX, {"roberta.pooler": 2, "classifier": 3}),
    ("MPNetModel", SIX, {"encoder.relative_attention_bias": 0, "pooler": 0}),
    ("DebertaForSequenceClassification", SIX, {"pooler": 2, "classifier": 3}),
    ("DebertaForMaskedLM", SIX, {"cls.predictions.transform": 2, "cls.predictions.decoder": 0}),
    (
        "ConvNextForImageClassification",
        {"depths": [1, 1, 3, 1]},
        {"convnext.encoder.stages.2.layers.0": 1, "convnext.encoder.stages.2.layers.1": 2, "convnext.layernorm": 3},
    ),
    (
        "LxmertForQuestionAnswering",
        {"l_layers": 2, "r_layers": 1, "x_layers": 3},
        {"lxmert.encoder.r_layers.0": 1, "lxmert.encoder.x_layers.0": 2, "lxmert.encoder.visn_fc": 0},
    ),
    (
        "WhisperForConditionalGeneration",
        BART,
        {"model.encoder.conv1": 0, "model.decoder.embed_tokens": 2, "proj_out": 2},
    ),
]


def places(plan):
    assert plan.findings == []
    return {unit.name: unit.ipu for unit in plan.units}


@pytest.mark.parametrize(("architecture", "sizes", "expected"), PLACES, ids=[case[0] for case in PLACES])
def test_places_as_optimum_graphcore_does(architecture, sizes, expected):
    found = places(plan_for(weightless(architecture, **sizes), layers_per_ipu=[0, 3, 3, 0]))
    assert {name: found[name] for name in expected} == expected


def holder(**modules):
    model = nn.Module()
    for name, module in modules.items():
        model.add_module(name, module)
    return model


def head():
    return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))


@pytest.mark.parametrize(
    ("build", "layers"),
    [
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)), "0 2"),
        (lambda: nn.Sequential(nn.Embedding(9, 8), Block(), Block(), nn.LayerNorm(8), nn.Linear(8, 2)), "1 2"),
        (lambda: nn.Sequential(nn.Conv2d(1, 2, 1), nn.Flatten(), nn.Linear(2, 2)), "0 2"),
        (lambda: holder(body=nn.ModuleList([Block(), Block()]), head=head()), "body.0 body.1"),
        (lambda: holder(first=Block(), second=Block(), head=head()), "first second"),
        (lambda: holder(a=nn.Sequential(Block(), Block()), b=nn.Sequential(Block(), Block())), "a.0 a.1 b.0 b.1"),
        (lambda: holder(pairs=nn.ModuleList(nn.ModuleList([Block(), Block()]) for _ in "ab")), "pairs.0 pairs.1"),
        (lambda: holder(net=chain(3)), "net.0 net.1 net.2"),
        (lambda: nn.Transformer(4, 2, 1, 2, 4), "encoder.layers.0 decoder.layers.0 decoder.layers.1"),
        (lambda: nn.Linear(2, 2), ""),
    ],
)
def test_finds_layers_from_structure(build, layers):
    assert [layer for stack in plan_for(build()).stacks for layer in stack.layers] == layers.split()


def test_stacks_count_as_they_run():
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.late, self.early = (nn.Sequential(Block(), Block()) for _ in range(2))

        def forward(self, x):
            return self.late(self.early(x))

    (table,) = check(Backwards().eval(), "float32[1,8]", {"layers_per_ipu": [2, 2]}).tables
    assert [row[1] for row in table.rows] == ["early.0-1", "late.0-1"]


def test_a_wrapper_has_its_models_hints():
    wrapped = holder(net=weightless("Wav2Vec2ForCTC"))
    assert sum(plan_for(wrapped).counts) == 21


def test_naming_layers_and_placing_by_name():
    named = plan_for(LanguageModel(2, tied=False), layers=["table", "tower", "out"], layers_per_ipu=[2, 2])
    assert places(named) == {"table": 0, "tower.0": 0, "tower.1": 1, "spare": 1, "out": 1}
    assert places(plan_for(LanguageModel(1), placement={"out": 1}))["table"] == 1


def test_auto_balances_memory_and_picks_the_ipus():
    model = weightless(
        "BertForMaskedLM", hidden_size=2048, intermediate_size=8192, num_attention_heads=16, vocab_size=50_000
    )
    plan = plan_for(model, layers_per_ipu="auto", ipus_per_replica=4)
    assert max(plan.loads()) < max(plan_for(model, layers_per_ipu=[-1] * 4).loads())
    assert len(plan_for(model, layers_per_ipu="auto").counts) == 8
    assert plan_for(chain(4), layers_per_ipu="auto").counts == [4]


@pytest.mark.parametrize(
    ("options", "config", "code", "said"),
    [
        ({"layers_per_ipu": [2, 2], "replication_factor": 33}, {}, "ipu-count", "66, past the limit of 64"),
        ({"layers_per_ipu": [2, 2], "execution": "pipelined", "device_iterations": 2}, {}, "pipeline-depth", "least 3"),
        ({"layers_per_ipu": [2, 2], "gradient_accumulation_steps": 4}, {"training": True}, "pipeline-depth", "least 5"),
        ({"device_iterations": 3}, {"inputs": "int64[4,5]"}, "batch-size", "use a batch of 6"),
        ({"embedding_serialization_factor": 5}, {}, "serialization", "2, 3, 4, 6, 12"),
        ({"layers_per_ipu": [2, 2], "serialized_projection_splits_per_ipu": [1, 1]}, {}, "serialization", "tied"),
        ({"layers_per_ipu": [2, 2], "placement": {"table": 0, "out": 1}}, {}, "tied-weights", "share weights"),
        ({"layers_per_ipu": [2, 2], "placement": {"out": 2}}, {}, "placement", "has 2 IPUs"),
        ({"layers": "towre"}, {}, "placement", "did you mean 'tower'"),
        ({}, {"fallback": True}, "not-supported", "fallback"),
        ({}, {"precision": "bfloat16"}, "not-supported", "float16"),
    ],
)
def test_problem(options, config, code, said):
    (problem,) = check(LanguageModel(), options=options, **config).problems
    assert problem.code == code
    assert said in str(problem)


def test_lists_every_problem_at_once():
    options = {"layers_per_ipu": [1, 1], "matmul_proportion": [0.1] * 3, "replication_factor": 64}
    report = check(LanguageModel().double(), options={**options, "embedding_serialization_factor": 5})
    expected = ["ipu-count", "ipu-dtype", "layers-per-ipu", "list-length", "serialization"]
    assert sorted(problem.code for problem in report.problems) == expected


def test_integer_range():
    (problem,) = check(Function(lambda x: x + 1), torch.tensor([1, 2**31])).problems
    assert "2147483648" in problem.message


def test_memory_counts_optimizer_state_and_says_what_an_estimate_proves():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(8000, 8000), nn.Linear(8000, 8000))
    training = {"training": True, "optimizer": torch.optim.Adam(model.parameters())}
    assert check(model).ok
    (problem,) = check(model, **training).problems
    assert "1,465 MiB" in problem.message
    assert "never a 'yes'" in problem.notes[0]
    assert "optimizer_state_offchip" in problem.help
    assert check(model, options={"optimizer_state_offchip": True}, **training).ok
    assert check(model, options={"replicated_tensor_sharding": True, "replication_factor": 4}, **training).ok
    assert not check(model, options={"ipu_version": 1}).ok
    assert check(model, options={"ipu_version": 1}, precision="float16").ok


def test_operator_without_a_handler_is_a_warning_with_its_module():
    model = nn.Sequential(nn.Linear(4, 4), Function(torch.tril)).eval()
    report = check(model, "float32[4,4]")
    assert report.ok
    assert [warning.message for warning in report.warnings] == ["PopTorch has no handler for aten::tril, used in 1"]
    assert check(LanguageModel(), tokens(2)).warnings == []


DEMO = ["hal.demo:transformer", "--backend", "ipu", "--set"]


def test_command_line_without_the_sdk(capfd, no_sdk):
    wrong = run_hal(capfd, "compile", *DEMO, "layers_per_ipu=[1,2]")
    assert wrong.code == 2
    assert "places 3 layers, but layers has 4" in wrong.err
    missing = run_hal(capfd, "compile", *DEMO, "layers_per_ipu=[2,2]")
    assert (missing.code, "Poplar SDK" in missing.err) == (3, True)
    plan = run_hal(capfd, "check", *DEMO, "layers_per_ipu=[2,2]")
    assert plan.code == 0
    assert all(
        text in plan.out for text in ("tokens, positions, layers.0-1", "layers.2-3, classifier", "897 MiB", "....")
    )
    scaled = run_hal(capfd, "compile", *DEMO, "device_iterations=3", "--device", "emulator", "--json").json
    assert (scaled["verified"], scaled["inputs"]) == (True, {"input_ids": "int64[6,16]"})


@pytest.mark.slow
def test_roberta(capfd, no_sdk):
    command = ["compile", "hf:FacebookAI/roberta-base", "--backend", "ipu", "--json", "--set"]
    wrong = run_hal(capfd, *command, "layers_per_ipu=[2,4]")
    assert (wrong.code, wrong.json["error"]["type"]) == (2, "IncompatibleIPUConfigError")
    assert "places 6 layers, but roberta.encoder.layer has 12" in wrong.err
    assert run_hal(capfd, *command, "layers_per_ipu=[6,6]").code == 3
    assert run_hal(capfd, *command, "layers_per_ipu=[6,6]", "--device", "emulator").json["verified"]
