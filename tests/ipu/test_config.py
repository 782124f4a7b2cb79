import json

import pytest
import transformers

import hal
from hal.api.configuring import resolve_config
from hal_ipu import IpuOptions
from hal_ipu.config.settings import settings_for
from support.commands import run_hal
from support.ipu import chain, weightless

PODS = {"pod4": 1, "pod8": 2, "pod16": 4, "pod32": 8, "pod64": 16, "default": 1}
COMMON = {"enable_half_partials": True, "replicated_tensor_sharding": True, "executable_cache_dir": "./exe_cache"}
LEGACY = {"enable_half_first_order_momentum": True, "embedding_serialization_factor": 0}


def published(layers, proportion, accumulation, iterations, replicas, **more):
    counts = {"device_iterations": iterations[0], "inference_device_iterations": iterations[1]}
    counts.update(replication_factor=replicas, inference_replication_factor=replicas, ipus_per_replica=len(layers))
    return dict(
        layers_per_ipu=layers,
        matmul_proportion=proportion,
        gradient_accumulation_steps=accumulation,
        **counts,
        **COMMON,
        **more,
    )


LARGE = {"num_hidden_layers": 24, "hidden_size": 1024, "num_attention_heads": 16}
WHISPER = {"encoder_layers": 12, "decoder_layers": 12, "d_model": 768}
# The settings of configs that Graphcore published on the Hugging Face Hub, with the architecture of each.
PUBLISHED = {
    "vit-base": ("ViTForImageClassification", {}, published([3, 3, 3, 3], 0.3, 128, (1, 4), 1)),
    "hubert-base": ("HubertForSequenceClassification", {}, published([0, 4, 4, 4], [0.25] * 4, 512, (1, 4), 1)),
    "roberta-large": ("RobertaForMaskedLM", LARGE, published([3, 7, 7, 7], [0.1, 0.2, 0.25, 0.25], 32, (4, 4), 4)),
    "gpt2-medium": (
        "GPT2LMHeadModel",
        LARGE,
        published([3, 7, 7, 7], [0.15, 0.12, 0.15, 0.2], 16, (2, 4), 4, **LEGACY),
    ),
    "wav2vec2-base": ("Wav2Vec2ForPreTraining", {}, published([2, 1, 4, 3, 3, 3, 3, 0], [0.1] * 8, 16, (2, 4), 2)),
    "wav2vec2-ctc-base": ("Wav2Vec2ForCTC", {}, published([9, 4, 4, 4], [0.1] * 4, 32, (1, 4), PODS, **LEGACY)),
    "roberta-base-squad2": (
        "RobertaForQuestionAnswering",
        {},
        published(
            [0, 4, 4, 4], [0.25], 16, (1, 5), 4, optimum_version="0.1.2", output_mode="final", profile_dir="", seed=1984
        ),
    ),
    "whisper-small": (
        "WhisperForConditionalGeneration",
        {**WHISPER, "encoder_attention_heads": 12, "decoder_attention_heads": 12},
        {
            "layers_per_ipu": [1, 2, 3, 3, 3, 0, 6, 6],
            "gradient_accumulation_steps": 32,
            "serialized_projection_splits_per_ipu": [0, 0, 0, 0, 0, 4, 0, 0],
            **COMMON,
        },
    ),
}


def write(folder, content, name="ipu_config.json"):
    (folder / name).write_text(json.dumps(content))
    return folder / name


def settings(source, training=False, **options):
    return settings_for(IpuOptions(**resolve_config(source, {"options": options}).options), training)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_config_plans_for_its_architecture(tmp_path, name):
    architecture, sizes, content = PUBLISHED[name]
    model = weightless(architecture, **sizes)
    for training in (False, True):
        report = hal.check(model, write(tmp_path, content, f"{name}.json"), training=training)
        if name == "wav2vec2-base":  # This one predates optimum-graphcore's present count, and it refuses it too.
            assert "places 19 layers" in report.problems[0].message
        else:
            assert report.ok, str(report)
            assert str(content["layers_per_ipu"]) in report.tables[0].title


NARROW = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 16}
SPEECH = {**NARROW, "conv_dim": [4] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
SPEECH.update(layerdrop=0.0, mask_time_prob=0.0)
NARROWED = {
    "vit-base": {**NARROW, "image_size": 16},
    "hubert-base": SPEECH,
    "wav2vec2-ctc-base": SPEECH,
    "whisper-small": {
        **{f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("attention_heads", "ffn_dim")},
        "d_model": 8,
        "vocab_size": 17,
        "max_source_positions": 4,
        "pad_token_id": 0,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PUBLISHED if name != "wav2vec2-base"])
def test_published_config_rehearses_at_a_small_width(capfd, tmp_path, name):
    architecture, sizes, content = PUBLISHED[name]
    kind = getattr(transformers, architecture)
    kind(kind.config_class(**{**sizes, **NARROWED.get(name, NARROW)})).save_pretrained(tmp_path)
    # The transformers of PopTorch's time saves a pickle, which needs trust.
    command = ["compile", tmp_path, "--trust", "--config", write(tmp_path, content), "--device", "emulator", "--json"]
    few = ["--set", "execution=sharded", "--set", "gradient_accumulation_steps=2", "--set", "device_iterations=1"]
    assert run_hal(capfd, *command, "--set", "inference_replication_factor=1").json["verified"]
    trained = run_hal(capfd, *command, *few, "--set", "replication_factor=1", "--training").json
    assert trained["verified"] or "dropout" in trained["reason"]


def test_file_folder_and_hub_read_alike(tmp_path, monkeypatch):
    path = write(tmp_path, {"Layers_Per_IPU": [1.0, 2.0]}, "IPU_Config.JSON")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repository, name: str(path))
    for source in (path, tmp_path, "hf:some/config"):
        config = resolve_config(source, {})
        assert (config.backend, settings(config).layers_per_ipu) == ("ipu", [1, 2])


def test_plain_keys_of_a_graphcore_file_are_for_training_but_options_serve_both(tmp_path):
    content = {"device_iterations": 3, "replication_factor": 2, "gradient_accumulation_steps": 4}
    path = write(tmp_path, content)
    assert (settings(path).batch_factor, settings(path, training=True).batch_factor) == (1, 24)
    assert settings({"options": content}).batch_factor == 6


def test_pod_dictionaries(tmp_path):
    path = write(tmp_path, {"inference_replication_factor": PODS, "layers_per_ipu": {"pod16": [1, 2], "default": [3]}})
    assert (settings(path).replicas, settings(path, pod_type="POD16").replicas) == (1, 4)
    assert settings(path, pod_type="pod16").layers_per_ipu == [1, 2]
    with pytest.raises(hal.ConfigError, match="no entry for 'pod8'"):
        hal.compile(chain(3), path, options={"pod_type": "pod8"})


def test_every_key_without_effect_is_reported(tmp_path):
    unused = {"use_popdist": False, "parallelize_kwargs": {"a": 1}, "torch_dtype": None, "optimum_version": "1"}
    unused.update(gradient_accumulation_steps=8, device_iterations=2, enable_half_partials=True)
    path = write(tmp_path, {**unused, "layers_per_ipu": [1, 2], "matmul_proportion": 0.3})
    (warning,) = [warning for warning in hal.check(chain(3), path).warnings if warning.code == "not-applied"]
    assert [key for key in unused if key not in warning.message] == []
    assert "layers_per_ipu" not in warning.message
    assert "matmul_proportion" not in warning.message


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ({"layers_per_ipus": [3]}, "did you mean 'layers_per_ipu'"),
        ({"layers_per_ipu": [1.5, 1.5]}, "integer"),
        ({"layers_per_ipu": [-2]}, "-1"),
        ({"layers_per_ipu": []}, "at least 1"),
        ({"replication_factor": True}, "integer"),
        ({"device_iterations": 0}, "1"),
        ({"matmul_proportion": -0.1}, "0"),
        ({"output_mode": "finl"}, "did you mean 'final'"),
        (
            {
                "layers_per_ipu": [1, 2],
                "embedding_serialization_factor": 2,
                "serialized_embedding_splits_per_ipu": [1, 1],
            },
            "both set",
        ),
    ],
)
def test_bad_content_names_the_file(tmp_path, content, said):
    with pytest.raises(hal.ConfigError, match=said) as caught:
        hal.compile(chain(3), write(tmp_path, content))
    assert "ipu_config.json" in str(caught.value)
