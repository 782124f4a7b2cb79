"""`hal check` and `hal compile`, as an IPU's user meets them."""

import json

import pytest
import torch
import transformers

from hal.integrations.transformers.inputs import with_labels
from support.commands import run_hal

pytestmark = pytest.mark.usefixtures("no_sdk")

PIPELINE = {"layers_per_ipu": [2, 2], "gradient_accumulation_steps": 3}


@pytest.fixture
def hal(capfd, tmp_path):
    def run(command, content, *flags, name="ipu_config.json"):
        (tmp_path / name).write_text(json.dumps(content))
        return run_hal(capfd, command, "hal.demo:transformer", "--config", tmp_path / name, "-d", "emulator", *flags)

    return run


def test_training_has_labels_and_a_choice_of_optimizer(hal):
    report = hal("compile", PIPELINE, "--training", "--optimizer", "AdamW,lr=1e-4,betas=[0.9,0.98]", "--json").json
    assert report["inputs"] == {"input_ids": "int64[6,16]", "labels": "int64[6]"}
    assert "default-optimizer" not in [warning["code"] for warning in report["warnings"]]
    sizes = [
        hal("check", PIPELINE, "--training", "--optimizer", name, "--json").json["tables"][0]["rows"][0][2]
        for name in ("sgd", "adam")
    ]
    assert sizes[1] == 2 * sizes[0]  # Two moments, beside each weight and its accumulator.


@pytest.mark.parametrize(
    ("optimizer", "said"),
    [("rmsprob", "mean 'rmsprop'"), ("adam,rate=1", "rate"), ("adam,lr=-1", "learning rate"), ("adagrad", "Adagrad")],
)
def test_an_optimizer_that_cannot_be(hal, optimizer, said):
    result = hal("check", PIPELINE, "--training", "--optimizer", optimizer)
    assert (result.code, said in result.out) == (2, True)


@pytest.mark.parametrize("name", ["ipu_config.json", "mine.json"])
def test_a_graphcore_file_may_have_hals_own_fields(hal, name):
    report = hal("check", {**PIPELINE, "Training": True, "optimizer": "adam"}, "--json", name=name).json
    assert (report["problems"], "pipelined" in report["tables"][0]["title"]) == ([], True)


def test_all_of_a_files_mistakes_show_at_once(hal):
    content = {
        "layers_per_ipu": [1, 2],
        "matmul_proportion": [0.1, 0.2, 0.3],
        "device_iteration": 2,
        "output_mode": "finl",
        "replication_factor": {"pod4": 1},
        "embedding_serialization_factor": 7,
        "verify": "perhaps",
        "training": True,
        "optimizer": "adma",
    }
    result = hal("check", content)
    said = ["places 3 layers", "3 entries", "'device_iteration'", "finl", "no entry for", "7 parts", "perhaps", "adma"]
    assert [text for text in said if text not in result.out] == []
    assert result.out.splitlines()[-1].startswith("8 problems found")


def test_a_mistake_does_not_bring_others_about(hal):
    content = {"layers_per_ipu": [2, "2"], "matmul_proportion": [0.1, 0.2]}
    assert hal("check", content, "--json").json["problems"][0]["message"].startswith("ipu option layers_per_ipu")
    assert hal("check", content).out.splitlines()[-1].startswith("1 problem found")


def test_the_last_line_counts_the_warnings_and_memory_has_one_unit(hal):
    content = {"layers_per_ipu": [2, 2], "replication_factor": 4, "inference_replication_factor": 4}
    out = hal("check", content).out
    assert out.splitlines()[-1] == "ok: no problem found, 1 warning"
    assert ("4 replicas" in out, "replication_factor" in out, "0.3 MiB" in out, "897 MiB" in out) == (
        True,
        False,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("options", "applies"), [({}, True), ({"execution": "sharded"}, False), ({"layers_per_ipu": [4]}, False)], ids=str
)
def test_recomputation_is_for_pipelines(hal, options, applies):
    content = {**PIPELINE, **options, "recompute_checkpoint_every_layer": True}
    warnings = hal("check", content, "--training", "--device", "offline", "--json").json["warnings"]
    assert any("recompute_checkpoint_every_layer" in each["message"] for each in warnings) != applies


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("BertForPreTraining", {}),
        ("BertForQuestionAnswering", {}),
        ("BertForSequenceClassification", {"num_labels": 1}),
        ("BertForSequenceClassification", {"problem_type": "multi_label_classification"}),
        ("BertForTokenClassification", {}),
    ],
)
def test_labels_fit_the_head(architecture, settings):
    kind = getattr(transformers, architecture)
    sizes = {"vocab_size": 12, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = kind(kind.config_class(**sizes, **settings))
    assert torch.isfinite(model(**with_labels(model, {"input_ids": "int64[2,5]"})).loss)


@pytest.mark.parametrize(("table", "code"), [("{name: adam, lr: 1e-4}", 0), ("{lr: 0.1}", 2)])
def test_an_optimizer_in_yaml(capfd, tmp_path, table, code):
    (tmp_path / "hal.yaml").write_text(f"{{backend: ipu, training: true, optimizer: {table}}}")
    assert run_hal(capfd, "check", "hal.demo:transformer", "--config", tmp_path / "hal.yaml").code == code
