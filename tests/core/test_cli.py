import json
import sys

import numpy
import pytest
import torch
import transformers
from safetensors.torch import save_file

from support.commands import run_hal

MODELS = """
import torch
from torch import nn
print("noise on stdout")

class Sum(nn.Module):
    def forward(self, a, b):
        return a + b

bare = Sum().eval()
number = 3

def with_inputs():
    return bare, (torch.ones(2), torch.ones(2))

def broken():
    raise RuntimeError("[red]no weights[/]\\x1b[2J")
"""


@pytest.fixture
def hal(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models.py").write_text(MODELS)
    return lambda *arguments: run_hal(capfd, *arguments)


@pytest.fixture
def tiny_bert(tmp_path):
    config = transformers.BertConfig(
        vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path / "bert", safe_serialization=True)
    return tmp_path / "bert"


def test_devices(hal):
    assert {"backend": "torch", "name": "cpu", "status": "ready", "reason": None}.items() <= next(
        row for row in hal("devices", "--json").json if (row["backend"], row["name"]) == ("torch", "cpu")
    ).items()
    assert "ready" in hal("devices").out


@pytest.mark.parametrize("model", ["models.py:with_inputs", "hal.demo:transformer"])
def test_report_goes_to_stdout_and_progress_to_stderr(hal, model):
    result = hal("compile", model, "--backend", "torch", "--json")
    assert (result.code, result.json["backend"], result.json["verified"]) == (0, "torch", True)
    assert "hal: verify" in result.err


@pytest.mark.parametrize(
    "inputs",
    [
        ["float32[3]", "float32[3]"],
        ["b=float32[3]", "a.npy"],
        ["both.npz"],
        ["unnamed.npz"],
        ["both.safetensors"],
        ["a=both.safetensors", "b=a.npy"],
    ],
)
def test_inputs(hal, inputs):
    array = numpy.ones(3, ">f4")
    numpy.save("a.npy", array)
    numpy.savez("both.npz", b=array, a=array)
    numpy.savez("unnamed.npz", array, array)
    save_file({"a": torch.ones(3), "b": torch.ones(3)}, "both.safetensors")
    result = hal("compile", "models.py:bare", "-b", "torch", "--json", *(f"--input={text}" for text in inputs))
    assert result.json["inputs"] == {"a": "float32[3]", "b": "float32[3]"}


DEMO = ["hal.demo:transformer", "--backend", "torch"]
BARE = ["models.py:bare", "--backend", "torch"]


@pytest.mark.parametrize(
    ("arguments", "kind", "code", "said"),
    [
        (["hal.demo:transformer", "--backend", "mlho"], "BackendNotFoundError", 2, "did you mean 'mhlo'"),
        ([*DEMO, "--set", "compilr=eager"], "ConfigError", 2, "did you mean 'compiler'"),
        ([*DEMO, "--set", "compiler"], "ConfigError", 2, "KEY=VALUE"),
        ([*DEMO, "--device", "cup"], "ConfigError", 2, "cpu"),
        ([*DEMO, "--device", "cuda:99"], "UnavailableError", 3, "cpu"),
        ([*DEMO, "--config", "none.toml"], "ConfigError", 2, "does not exist"),
        ([*DEMO, "--emit", "linalg"], "ConfigError", 2, "no IR stage"),
        ([*DEMO, "--input", "float32[2,16]"], "InputError", 2, "eager"),
        ([*DEMO, "--input", "ids=int64[2,16]"], "InputError", 2, "input_ids"),
        ([*DEMO, "--input", "int46[2]"], "InputError", 2, "int64"),
        ([*BARE, "--input", "none.npy"], "InputError", 2, "does not exist"),
        ([*BARE, "--input", "objects.npy"], "InputError", 2, "never unpickles"),
        (BARE, "InputError", 2, "--input"),
        (["none.py:model", "-b", "torch"], "ModelLoadError", 2, "does not exist"),
        (["no.such.module:model", "-b", "torch"], "ModelLoadError", 2, "no module"),
        (["models.py", "-b", "torch"], "ModelLoadError", 2, "models.py:NAME"),
        (["models.py:baer", "-b", "torch"], "ModelLoadError", 2, "did you mean 'bare'"),
        (["models.py:number", "-b", "torch"], "ModelLoadError", 2, "not a torch.nn.Module"),
        (["models.py:broken", "-b", "torch"], "ModelLoadError", 2, "[red]no weights[/]\\x1b"),
        (["some/name", "-b", "torch"], "ModelLoadError", 2, "hf:some/name"),
        ([".", "-b", "torch"], "ModelLoadError", 2, "config.json"),
        (["objects.pt2", "-b", "torch"], "ModelLoadError", 2, "--trust"),
        (["hal.demo:transformer", "-b", "wrong"], "VerificationError", 5, "differs from eager"),
    ],
)
def test_mistakes(hal, site, tmp_path, arguments, kind, code, said):
    site.backend("wrong", "def alter(results, *rest): return [result + 1 for result in results]")
    numpy.save("objects.npy", numpy.array([{}]))
    (tmp_path / "objects.pt2").touch()
    result = hal("compile", *arguments, "--json")
    assert (result.code, result.json["error"]["type"]) == (code, kind)
    assert result.json["error"]["help"]
    assert said in result.err
    assert "Traceback" not in result.err


def test_usage_error_as_json(hal):
    result = hal("compile", "--json", "--no-such-flag")
    assert (result.code, result.json["error"]["code"]) == (2, "usage")


def test_debug_shows_the_traceback(hal):
    assert "Traceback" in hal("compile", "models.py:broken", "--debug").err


def test_check(hal):
    assert hal("check", *DEMO)[:2] == (0, "ok: no problem found\n")
    result = hal("check", *DEMO, "--set", "a=1", "--device", "cup", "--json")
    assert (result.code, result.json["ok"], len(result.json["problems"])) == (2, False, 2)


def test_hugging_face_folder_brings_inputs(hal, tiny_bert):
    report = hal("compile", tiny_bert, "-b", "torch", "--json").json
    assert (report["verified"], list(report["inputs"])) == (True, ["input_ids", "attention_mask"])


@pytest.mark.parametrize(
    ("architecture", "decoded"),
    [
        ("BartForSequenceClassification", False),
        ("T5ForSequenceClassification", False),
        ("T5Model", True),
        ("BartForConditionalGeneration", True),
    ],
)
def test_an_encoder_decoder_model_brings_inputs_that_its_head_takes(hal, architecture, decoded):
    if architecture == "T5ForSequenceClassification" and sys.version_info < (3, 11):
        pytest.skip("the transformers that goes with torch 2.0.1 has no such class")
    kind = getattr(transformers, architecture)
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "num_layers": 1, "d_ff": 8, "decoder_start_token_id": 0}
    model = kind(kind.config_class(vocab_size=30, d_model=16, use_cache=False, **sizes))
    model.save_pretrained("model", safe_serialization=True)
    report = hal("compile", "model", "-b", "torch", "--json").json
    assert (report["verified"], report["second_input"]) == (True, "checked")
    assert ("decoder_input_ids" in report["inputs"]) == decoded
    if not decoded:
        batch = hal("compile", "model", "-b", "torch", "-i", "input_ids=int64[5,40]", "--json").json
        assert (batch["verified"], batch["second_input"]) == (True, "checked")


def test_pickled_weights_need_trust(hal, tiny_bert):
    model = transformers.BertForSequenceClassification.from_pretrained(tiny_bert)
    torch.save(model.state_dict(), tiny_bert / "pytorch_model.bin")
    (tiny_bert / "model.safetensors").unlink()
    assert hal("compile", tiny_bert, "-b", "torch", "--json").json["error"]["code"] == "untrusted"
    assert hal("compile", tiny_bert, "-b", "torch", "--trust").code == 0


def test_remote_code_needs_trust(hal, tiny_bert, tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config", "AutoModel": "code.Model"}}
    (tiny_bert / "config.json").write_text(json.dumps(config))
    (tiny_bert / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert hal("compile", tiny_bert, "-b", "torch", "--json").json["error"]["code"] == "untrusted"
    assert not (tmp_path / "ran").exists()
