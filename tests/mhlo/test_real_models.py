import pytest
import torch
import transformers
from PIL import Image

import hal
from hal.conformance.case import expect
from hal.huggingface.loading import load_pretrained
from support.commands import run_hal
from support.hub import IMAGE_MODELS, MORE_MODELS, TEXT_MODELS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("runtime", ["xla", "iree"])
@pytest.mark.parametrize("name", TEXT_MODELS + IMAGE_MODELS)
def test_command_line(capfd, name, runtime):
    report = run_hal(capfd, "compile", f"hf:{name}", "--set", f"runtime={runtime}", "--json").json
    assert (report["verified"], report["second_input"], report["fallback_ops"]) == (True, "checked", [])


@pytest.mark.parametrize("name", MORE_MODELS)
def test_more_architectures(capfd, name):
    report = run_hal(capfd, "compile", f"hf:{name}", "--json").json
    assert (report["verified"], report["route"], report["fallback_ops"]) == (True, "stablehlo-xla", [])


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_tokenizer_output_of_two_lengths(name):
    model, tokenizer = load_pretrained(name, trust=False), transformers.AutoTokenizer.from_pretrained(name)
    compiled = hal.compile(model)
    for text in ("I love you", "A longer sentence gives a second signature."):
        batch = tokenizer(text, return_tensors="pt")
        with torch.no_grad():
            expect(compiled(**batch), model(**batch))


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_processor_output(name):
    model, processor = (
        load_pretrained(name, trust=False),
        transformers.AutoImageProcessor.from_pretrained(name),
    )
    batch = processor(Image.radial_gradient("L").convert("RGB"), return_tensors="pt")
    with torch.no_grad():
        expect(hal.compile(model, inputs=batch)(**batch), model(**batch))
