import json
import re
from pathlib import Path

import pytest
import torch

import hal
from support.commands import run_hal
from support.generation import llama, tokenizer

TEMPLATE = "{% for message in messages %}w3 {{ message.content }} {% endfor %}w4"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder, model, words = tmp_path_factory.mktemp("checkpoint"), llama(num_hidden_layers=1), tokenizer(TEMPLATE)
    model.save_pretrained(folder)
    words.save_pretrained(folder)

    def answer(text):
        ids = words(text, return_tensors="pt")["input_ids"]
        return words.decode(model.generate(ids, max_new_tokens=8)[0, ids.shape[1] :], skip_special_tokens=True)

    return folder, answer


@pytest.mark.slow
def test_an_artifact_from_mhlo_streams_an_answer_with_no_compilation(checkpoint, tmp_path, capfd):
    folder, answer = checkpoint
    made = run_hal(capfd, "compile", folder, "--generate", "-o", tmp_path / "chat.hal", "--json")
    assert made.json["verified"] and made.json["route"] == "stablehlo-xla"
    result = run_hal(capfd, "generate", tmp_path / "chat.hal", "w10 w20", "--max-new-tokens", 8)
    assert (result.code, result.out) == (0, answer("w3 w10 w20 w4") + "\n")
    assert re.search(r"8 tokens, [\d.]+ tokens/s; time to first token [\d.]+ s\n$", result.err)
    plain = run_hal(capfd, "generate", tmp_path / "chat.hal", "w9 " * 200, "--max-new-tokens", 8, "--no-chat", "--json")
    assert (plain.json["text"], plain.json["compilations"]) == (answer("w9 " * 200), 0)
    assert run_hal(capfd, "generate", tmp_path / "chat.hal", " ", "--no-chat").code == 2


def test_a_model_that_cannot_take_text_is_refused(checkpoint, tmp_path, capfd):
    assert "does not generate" in run_hal(capfd, "generate", "hal.demo:transformer", "w3").err
    llama(num_hidden_layers=1).save_pretrained(tmp_path)
    result = run_hal(capfd, "generate", tmp_path, "w3", "--backend", "torch", "--json")
    assert result.code == 2 and "no tokenizer" in json.loads(result.out)["error"]["message"]


@pytest.mark.slow
def test_a_newly_generated_plugin_answers(checkpoint, tmp_path, site, monkeypatch, capfd):
    folder, answer = checkpoint
    monkeypatch.chdir(tmp_path)
    run_hal(capfd, "new-plugin", "sprout")
    monkeypatch.syspath_prepend(tmp_path / "hal-sprout")
    site.install("sprout", "from hal_sprout import *")
    result = run_hal(capfd, "generate", folder, "w10 w20", "--max-new-tokens", 8, "--backend", "sprout")
    assert (result.code, result.out) == (0, answer("w3 w10 w20 w4") + "\n")


def test_version_4_opens():
    """It has a decoder's step, for a Llama of one layer."""
    loaded = hal.load(Path(__file__).parents[1] / "deployment" / "version_4.hal")
    assert loaded.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=4).tolist() == [[3, 4, 5, 3, 4, 3, 4]]
