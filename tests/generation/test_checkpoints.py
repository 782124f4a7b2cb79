"""Revisions and refusals of the hub, against a cache and a server that the tests set up; and transformers' releases."""

import http.server
import json
import os
import subprocess
import sys
import threading

import huggingface_hub
import pytest
import torch
import transformers

import hal
from hal.cli.models import load_model
from hal.integrations.transformers.loading import load_pretrained
from support.generation import assert_generates_alike, llama, prompt, tokenizer

OLD, NEW = "1" * 40, "2" * 40
CODE = """
import transformers

class Own(transformers.LlamaForCausalLM):
    made_at = {commit!r}
"""


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """owner/model, in the hub's cache with no network. Its main is NEW, and its tag v1 is OLD."""
    folder = tmp_path / "hub" / "models--owner--model"
    (folder / "refs").mkdir(parents=True)
    for commit, name, layers in ((OLD, "v1", 1), (NEW, "main", 2)):
        snapshot, model = folder / "snapshots" / commit, llama(num_hidden_layers=layers)
        model.save_pretrained(snapshot)
        tokenizer(chat_template=commit).save_pretrained(snapshot)
        (snapshot / "own.py").write_text(CODE.format(commit=commit))
        (folder / "refs" / name).write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(folder.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    return folder


def name_code(repository, reference):
    for file in repository.glob("snapshots/*/config.json"):
        remote = {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": reference}}
        file.write_text(json.dumps({**json.loads(file.read_text()), **remote}))


@pytest.mark.parametrize(("pin", "commit", "layers"), [("", NEW, 2), ("@v1", OLD, 1), (f"@{OLD}", OLD, 1)])
def test_a_revision_pins_the_weights_the_config_the_tokenizer_and_the_code(repository, pin, commit, layers):
    loaded = load_model(f"hf:owner/model{pin}", trust=False, generating=True)
    assert len(loaded.model.model.layers) == layers and loaded.processor.chat_template == commit
    assert torch.equal(loaded.model.lm_head.weight, llama(num_hidden_layers=layers).lm_head.weight)
    name_code(repository, "own.Own")
    loaded = load_model(f"hf:owner/model{pin}", trust=True, generating=True)
    assert loaded.model.made_at == loaded.processor.chat_template == commit


def test_code_that_a_revision_cannot_pin_is_refused(repository):
    name_code(repository, "someone/else--own.Own")
    with pytest.raises(hal.ModelLoadError, match="code from someone/else, which the revision 'v1' does not pin"):
        load_model("hf:owner/model@v1", trust=True)


def test_an_at_sign_needs_a_revision_unless_it_is_in_a_folder_s_name(tmp_path):
    llama(num_hidden_layers=1).save_pretrained(tmp_path / "run@3")
    assert len(load_pretrained(str(tmp_path / "run@3"), False).model.layers) == 1
    with pytest.raises(hal.ModelLoadError, match="no revision after"):
        load_pretrained("owner/model@", False)
    with pytest.raises(hal.ModelLoadError, match="a folder has no revisions"):
        load_pretrained(f"{tmp_path}@v1", False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "code", "told"), [(403, "GatedRepo", "is gated"), (404, "RevisionNotFound", "has no revision 'v9'")]
)
def test_the_hub_s_refusal_comes_with_the_model_s_page(tmp_path, status, code, told):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = f"http://127.0.0.1:{server.server_port}"
        settings = {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        command = [sys.executable, "-m", "hal", "compile", "hf:owner/model@v9"]
        result = subprocess.run(command, env={**os.environ, **settings}, capture_output=True, text=True)
        server.shutdown()
    assert result.returncode == 2 and told in result.stderr and f"{hub}/owner/model" in result.stderr


def test_an_unknown_release_is_refused_by_name_and_fallback_generates_with_it(monkeypatch):
    model = llama(num_hidden_layers=1)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "6.0.0")
    with pytest.raises(hal.CompileError, match=r"transformers 6\.0\.0 is installed.* 4\.29 to 5\.x"):
        hal.compile(model, backend="torch").generate(**prompt(3), max_new_tokens=2)
    with pytest.warns(hal.HalWarning, match="its own cache"):
        assert_generates_alike(hal.compile(model, backend="torch", fallback=True), model, **prompt(3), max_new_tokens=2)
